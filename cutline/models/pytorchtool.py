"""Builds one model from pytorchtool's layer files and hand-written DAG, for `--layers DIR --dag FILE`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cutline.models.layer_files import read_layer
from cutline.models.preparing import first_weighted
from cutline.models.request import Source
from dag.graph.dagfile import DagFile, escape, is_flatten, read_dag
from dag.graph.nodes import INPUT, OUTPUT
from shared.errors import BadInput, CutlineError, one_line

_PASS_THROUGH = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class _Unchanged(nn.Module):
    """Stands in for a Dropout. Capture would drop that but keeps a view, so the node stays a layer and a cut."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.view(x.shape)


class _Parent(nn.Module):
    """Holds a layer whose name also begins other layers' names, as `block` does `block.conv`."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._own_layer = layer

    def forward(self, x: Any) -> Any:
        return self._own_layer(x)


class DagModel(nn.Module):
    """Runs a DAG whose nodes are its submodules. A node with several inputs gets them as one list."""

    def __init__(self, dag: DagFile, layers: dict[str, nn.Module]) -> None:
        super().__init__()
        self._dag, self._graph = dag, dag.graph()
        parents = {name.rsplit(".", up)[0] for name in layers for up in range(1, name.count(".") + 1)}
        for name in sorted([*layers, *(parents - layers.keys())], key=lambda name: name.count(".")):
            module = layers.get(name, nn.Module())
            owner, _, own = name.rpartition(".")
            try:
                self.get_submodule(owner).add_module(own, _Parent(module) if name in parents else module)
            except KeyError as error:
                raise BadInput(
                    f"{dag.path}: torch does not allow a module named {name!r}. Rename the node and its file."
                ) from error

    def forward(self, x: torch.Tensor) -> Any:
        values = {INPUT: x}
        for node in self._graph.layers:
            given = [values[before] for before, _ in self._graph.args[node]]
            try:
                values[node] = self.get_submodule(node)(given[0] if len(given) == 1 else given)
            except Exception as error:
                # While tracing, the original error decides whether the model falls back to replay.
                if isinstance(error, CutlineError) or torch.compiler.is_compiling():
                    raise
                raise BadInput(self._missing_flatten(node, given) or _failure(node, given, error)) from error
        results = tuple(values[node] for node, _ in self._graph.outputs)
        return results[0] if len(results) == 1 else results

    def _missing_flatten(self, node: str, given: list[Any]) -> str | None:
        """Returns the lines to change in the DAG, if the node failed for want of a flatten before it."""
        first, x, dag = first_weighted(self.get_submodule(node)), given[0], self._dag
        is_map = len(given) == 1 and isinstance(x, torch.Tensor) and x.ndim > 2
        if not (is_map and isinstance(first, nn.Linear) and x.shape[1:].numel() == first.in_features):
            return None
        after, before = node, dag.predecessors[node][0]
        while before != INPUT and isinstance(self.get_submodule(before), _Unchanged):
            after, before = before, dag.predecessors[before][0]
        flatten = f"flatten{dag.line_of[before]}" if "flatten" in dag.line_of else "flatten"
        line = " ".join(
            escape(flatten if name == after else name) for name in (before, *dag.successors[before])
        )
        return (
            f"{dag.path} needs a flatten between {before!r} and {after!r}, since {node!r} takes "
            f"{first.in_features} features and got {tuple(x.shape)}. Change line {dag.line_of[before]} to "
            f"'{line}' and add the line '{flatten} {escape(after)}'."
        )


def _failure(node: str, given: list[Any], error: Exception) -> str:
    shapes = " and ".join(
        str(tuple(x.shape)) if isinstance(x, torch.Tensor) else type(x).__name__ for x in given
    )
    return (
        f"The layer {node!r} fails on {'the list of ' * (len(given) > 1)}{shapes}: "
        f"{one_line(error).rstrip('.')}. Check the lines that feed it in the DAG, and --input-shape."
    )


def load_layers(folder: Path, dag: Path, trust_code: bool) -> Source:
    """Joins the layer files into one model, in which each file stays one layer."""
    nodes = read_dag(dag)
    nodes.check_connected()
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder. Give --layers the one that holds the .pkl files.")
    files = {node: folder / f"{node}.pkl" for node in nodes.predecessors if node not in (INPUT, OUTPUT)}
    if missing := [file.name for node, file in files.items() if not file.is_file() and not is_flatten(node)]:
        more = f" and {len(missing) - 20} more" if len(missing) > 20 else ""
        raise BadInput(
            f"{folder} lacks {', '.join(missing[:20])}{more}, which {dag} names. "
            "Save each of those layers with torch.save(layer, FILE), or correct the DAG."
        )
    if trust_code:  # last, so that no file there replaces a package; left there for imports inside `forward`
        places = (Path.cwd(), folder.resolve(), folder.resolve().parent)
        sys.path += [str(place) for place in places if str(place) not in sys.path]
    layers = {
        node: read_layer(file, trust_code) if file.is_file() else nn.Flatten() for node, file in files.items()
    }
    layers = {node: _Unchanged() if type(layer) in _PASS_THROUGH else layer for node, layer in layers.items()}

    first = next(filter(None, map(first_weighted, layers.values())), None)
    shape: tuple[int, ...] | None = None
    if isinstance(first, nn.Conv2d):
        shape = (1, first.in_channels, 224, 224)
    elif isinstance(first, nn.Linear):
        shape = (1, first.in_features)
    return Source(DagModel(nodes, layers).eval(), input_shape=shape, closed=list(layers))
