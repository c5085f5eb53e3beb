"""Running a captured or a replayed model so as to see the tensors that its cuts would send."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from dag.bundle.calls import check_shapes, unbind
from dag.bundle.manifest import Manifest, ModuleCall
from dag.bundle.reader import Bundle
from dag.engines.walker import WalkerBackend
from dag.engines.walker.walk import is_dense
from dag.graph.nodes import Graph, Value
from dag.graph.structure import flatten, tensors_in
from dag.privacy.pictures import as_input
from dag.replay.trace import ARGUMENTS, run_units
from shared.errors import BadInput, LayerFailed
from shared.media.preprocess import Preprocess

Leaves = Sequence[torch.Tensor]
Watcher = Callable[[Value, list[torch.Tensor]], None]
# Shows the watcher each value's tensors as they are made. If the model refuses the inputs, it stops there.
Run = Callable[[Leaves, Watcher], None]
Readers = Mapping[Value, Callable[[torch.Tensor], Any]]
# Runs the model on a picture. Each reader gets its value as it is made, if that is one tensor. Returns what they find.
Show = Callable[[torch.Tensor, Readers], dict[Value, Any]]


def showing(run: Run, leaves: Leaves, index: int, preprocess: Preprocess | None) -> Show:
    """Returns a function that runs the model with a picture in place of one input. `preprocess` is the first input's."""

    def show(picture: torch.Tensor, readers: Readers) -> dict[Value, Any]:
        results = {}

        def watch(value: Value, tensors: list[torch.Tensor]) -> None:
            if value in readers and len(tensors) == 1 and _holds_features(tensors[0]):
                results[value] = readers[value](tensors[0])

        given = as_input(picture, leaves[index], None if index else preprocess)
        run([*leaves[:index], given, *leaves[index + 1 :]], watch)
        return {value: result for value, result in results.items() if result is not None}

    return show


def _holds_features(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() > 0 and not (tensor.is_complex() or tensor.is_quantized)


def captured_run(bundle: Bundle) -> Run:
    """Loads a bundle's layers, and returns a function that runs them one by one."""
    walker = WalkerBackend(bundle).walker(bundle.inputs, bundle.graph.outputs)

    def run(leaves: Leaves, watcher: Watcher) -> None:
        def observe(node: str, results: Sequence[Any]) -> None:
            for index, result in enumerate(results):
                watcher((node, index), list(tensors_in(result)))

        shapes = [leaf.shape for leaf in leaves]
        with suppress(BadInput, LayerFailed):
            check_shapes(bundle.manifest, shapes)
            walker(leaves, shapes, observe)

    return run


def replayed_run(model: nn.Module, manifest: Manifest, graph: Graph) -> Run:
    """Returns a function that runs a replayed model. It has one value for each cut, which stands for all that it sends."""
    replay, signature = manifest.replay, manifest.signature
    assert replay is not None
    cuts = {cut.call: (name, cut.blank) for name, cut in replay.cuts.items()}

    def run(leaves: Leaves, watcher: Watcher) -> None:
        made = {ARGUMENTS: list(leaves)}

        def watch(call: ModuleCall, value: Any) -> None:
            made[call] = [tensor.clone() for tensor in flatten(value)[0]]
            if call in cuts:
                name, blank = cuts[call]
                watcher((name, 0), [tensor for one in made if one not in blank for tensor in made[one]])

        arguments = unbind(signature, [leaf.clone() for leaf in leaves])
        with suppress(Exception):  # the model's own code may refuse an input in any way
            result = run_units(model, replay.units, signature, arguments, watch)
            watcher(graph.outputs[0], flatten(result)[0])

    return run
