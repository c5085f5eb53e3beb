"""Brings the manifest of an older bundle up to date as it is opened. The folder is never changed.

Format 1 has `aspect` and `labels` at its top and no `meaning`. Early format 2 took every YOLO head for a grid.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable
from functools import reduce
from typing import Any, Protocol

import numpy as np

from dag.bundle.grids import anchors_in, grid_meaning
from dag.bundle.labels import published
from dag.bundle.manifest import FORMAT_VERSION, ONNX, Grid, Manifest, Meaning
from dag.bundle.tasks import Ending, Evidence, decide
from dag.devices import has_torch
from dag.graph.nodes import Graph, Value
from dag.graph.sizes import evaluate
from dag.graph.structure import leaf_names
from dag.values import is_array
from shared.arrays import FLOATS, Tagged, to_float32
from shared.errors import BadOption, require

_LAST_OPERATORS = 16


class StoredBundle(Protocol):
    """What a migration reads of a bundle that is being opened."""

    name: str
    manifest: Manifest
    graph: Graph

    def has(self, file: str) -> bool: ...
    def read(self, file: str) -> bytes: ...
    def layer_files(self, layers: Iterable[str]) -> list[str]: ...
    def info(self, value: Value) -> Any: ...
    def example_inputs(self) -> list[Any]: ...
    def example_outputs(self) -> Any: ...


def upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    """Moves the fields of a format 1 manifest to their places in today's. `migrate` then fills in the meaning."""
    preprocess = fields.get("preprocess") and {"aspect": fields.get("aspect")} | fields["preprocess"]
    return fields | {
        "format_version": FORMAT_VERSION,
        "preprocess": preprocess,
        "meaning": {"labels": fields.get("labels")},
    }


def migrate(bundle: StoredBundle, is_format_1: bool) -> bool:
    """Brings an open bundle's manifest up to date in memory, and returns whether it needed that."""
    manifest, grid = bundle.manifest, bundle.manifest.meaning.grid
    if is_format_1:
        manifest.meaning = _stored_meaning(bundle)
        # A manifest with no outline is older than the list of trusted operators.
        is_unchecked = "outline" not in manifest.model_fields_set and not manifest.no_onnx
        if is_unchecked and has_torch() and all(map(bundle.has, bundle.layer_files(bundle.graph.args))):
            manifest.no_onnx = require("dag.engines.onnxruntime.operators", "torch").vet(bundle)
    elif grid and "end_to_end" not in grid.model_fields_set:  # every YOLO head was then taken for a grid
        try:
            manifest.meaning = _head_meaning(bundle)
        except BadOption as error:
            logging.getLogger("cutline").warning("%s gives no boxes. %s", bundle.name, error)
            manifest.meaning = Meaning(labels=manifest.labels)
    else:
        return False
    return True


def _stored_meaning(bundle: StoredBundle) -> Meaning:
    labels, config = bundle.manifest.labels, bundle.manifest.outline.config or {}
    shapes = [leaf.shape for leaf in bundle.example_inputs()]
    seen = Evidence(_outputs(bundle, shapes), _endings(bundle), shapes[0], config)
    names = {int(index): name for index, name in (config.get("id2label") or {}).items()}
    if labels == [names[index] for index in sorted(names)]:  # they were stored without their indices
        labels = published(config, len(labels or ())) or labels
    try:
        return decide(seen, None, labels)
    except BadOption as error:
        logging.getLogger("cutline").warning("%s goes without its labels. %s", bundle.name, error)
        return decide(seen, None, [])


def _head_meaning(bundle: StoredBundle) -> Meaning:
    stored = bundle.manifest.meaning
    assert stored.grid is not None
    shapes = [leaf.shape for leaf in bundle.example_inputs()]
    outputs = _outputs(bundle, shapes)
    _, rows, width, *_ = outputs[stored.output or ""].shape
    anchors = anchors_in(rows, shapes[0][2:])
    if bundle.example_outputs() is not None:
        stated = (
            stored.classes if anchors == 1 and width != 6 else None
        )  # the values cannot settle that layout
        return grid_meaning(outputs, shapes[0], stored.labels, True, stated) or stored
    # The result was too large to keep, so only its shape tells, and of a replayed model not even that.
    if width == 6 and not anchors:
        grid = Grid(objectness=False, cells_last=False, end_to_end=True)
        return stored.model_copy(update={"grid": grid, "classes": None, "scored": True})
    may_be_list = stored.classes == 1 and not anchors
    if not stored.scored or (stored.grid.objectness and (stored.grid.cells_last or may_be_list)):
        raise BadOption("Its head or its labels may have been misread. Run cutline prepare again.")
    return stored


def _outputs(bundle: StoredBundle, shapes: list[Any]) -> dict[str, np.ndarray]:
    """Returns the stored example's outputs by name. Zeros stand in for a result that was too large to store."""
    names, stored = leaf_names(bundle.manifest.signature.result), bundle.example_outputs()
    if not bundle.manifest.replay:
        infos = {name: bundle.info(bundle.graph.outputs[index]) for index, name in names.items()}
        names = dict(enumerate(name for name, info in infos.items() if info.dtype))
    if stored is not None:
        return {name: _plain(stored[index]) for index, name in names.items() if is_array(stored[index])}
    if bundle.manifest.replay:
        classes = len(bundle.manifest.labels or ()) or 2
        shape = (1, classes, 2, 2) if len(shapes[0]) == 4 else (1, 2, 2)
        return {name: np.zeros(shape) for name in names.values()}
    return {
        name: np.broadcast_to(
            0.0 if infos[name].dtype in FLOATS else 0,
            [2 if size is None else evaluate(size, shapes) for size in infos[name].shape],
        )
        for name in names.values()
    }


def _plain(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, Tagged):
        return leaf
    return to_float32(leaf.array, leaf.dtype) if leaf.dtype in FLOATS else leaf.array


def _endings(bundle: StoredBundle) -> dict[str, Ending]:
    """Finds each output's last operators in the ONNX graph, or without that graph, from the last layer's name."""
    names, graph = leaf_names(bundle.manifest.signature.result), bundle.graph
    if not bundle.has(ONNX):
        last = graph.layers[-1] if graph.layers else ""
        ending = Ending(layer=last).then(last.rpartition(".")[2].partition("@")[0])
        is_known = "softmax" in ending.operator or ending.operator == "sigmoid"
        return dict.fromkeys(list(names.values())[-1:], ending if is_known else Ending(layer=last))
    import onnx

    model = onnx.load_model_from_string(bundle.read(ONNX))
    values = json.loads(model.doc_string)["values"]
    makers = {name: node for node in model.graph.node if node.op_type != "Constant" for name in node.output}
    endings = {}
    for index, name in names.items():
        layer, which = graph.outputs[index]
        node, operators = makers.get(values[layer][which]), list[str]()
        while node and len(operators) < _LAST_OPERATORS:
            operators.append(node.op_type)
            node = next((makers[one] for one in node.input if one in makers), None)
        while not bundle.manifest.nodes[layer].weight_bytes and graph.args[layer]:
            layer = graph.args[layer][0][0]
        endings[name] = reduce(Ending.then, reversed(operators), Ending(layer=layer))
    return endings
