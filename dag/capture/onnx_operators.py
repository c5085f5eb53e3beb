"""Finds what in a trace keeps a model off ONNX Runtime, or limits the sizes that it may run there."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx

from dag.bundle.reader import Bundle
from dag.capture.export import Traced
from dag.capture.recurrent import ATEN_NAMES
from dag.engines.onnxruntime.operators import objection, operator_key
from dag.graph.sizes import Expression
from dag.graph.structure import tensors_in
from dag.pytorch import private
from shared.errors import CaptureError

_DTYPES = ("float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
_EXACT_FRACTIONS = (0.125, 0.25, 0.5, 1.5)


def node_key(node: fx.Node) -> tuple[str, str] | None:
    """Returns a node's entry in the list of trusted operators, or None if it makes none of the model's tensors."""
    made = list(tensors_in(node.meta.get("val")))
    if not made or not private.is_operator(node.target) or str(node.target).startswith("cutline."):
        return None
    given = tensors_in([one.meta.get("val") for one in node.all_input_nodes])
    return operator_key(node.target, next(given, made[0]))


def _varying(traced: Traced) -> Iterator[fx.Node]:
    """Yields the nodes that depend on the inputs. The others never change, so one check of them is enough."""
    found = set(traced.inputs)
    for node in traced.program.graph.nodes:
        if found.intersection(node.all_input_nodes):
            found.add(node)
            yield node


def check_suitable(bundle: Bundle, traced: Traced) -> None:
    """Raises CaptureError with the reason if ONNX cannot hold the model, or the inputs reach an untrusted operator."""
    if any(str(node.target) in ATEN_NAMES for node in traced.program.graph.nodes):
        raise CaptureError("it has recurrent layers")
    if not bundle.graph.layers:
        raise CaptureError("it has no layers")
    for node, info in bundle.manifest.nodes.items():
        for value in info.outputs:
            if value.dtype not in _DTYPES:
                raise CaptureError(f"the layer {node!r} gives {value.dtype or 'a Python number'}")
            if None in value.shape:
                raise CaptureError(f"the size of the layer {node!r} depends on the data")
    for key in filter(None, map(node_key, _varying(traced))):
        if reason := objection(key):
            raise CaptureError(reason)


def resize_guards(traced: Traced) -> list[Expression]:
    """Returns guards that no resized image is empty, since torch refuses to shrink an image to nothing."""
    resized = (node.meta["val"] for node in _varying(traced) if "upsample" in str(node.target))
    sizes = (traced.symbols.of(size) for image in resized for size in image.shape[2:])
    return [[">", size, 0] for size in sizes if isinstance(size, list)]


def rounds_sizes(traced: Traced) -> bool:
    """Whether a size comes from a fraction, which torch computes in float64 and ONNX Runtime in float32."""
    for node in _varying(traced):
        given = [one.meta.get("val") for one in node.all_input_nodes]
        if any(isinstance(value, torch.SymFloat) for value in given) and (
            isinstance(node.meta.get("val"), torch.SymInt) or "arange" in str(node.target)
        ):
            return True
        factors = node.args[-1] if "upsample" in str(node.target) and node.args[1] is None else ()
        if any(factor % 1 and factor not in _EXACT_FRACTIONS for factor in factors):  # type: ignore[operator, union-attr]
            return True
    return False
