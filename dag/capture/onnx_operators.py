"""Finds what in a trace keeps a model off ONNX Runtime, or limits the sizes that it may run there."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx

from dag.capture.export import Traced
from dag.engines.onnxruntime.operators import objection, operator_key
from dag.graph.sizes import Expression
from dag.graph.structure import tensors_in
from dag.pytorch import private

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


def untrusted(traced: Traced) -> str | None:
    """Returns why the first untrusted operator that the inputs reach is refused, or None if there is none."""
    keys = filter(None, map(node_key, _varying(traced)))
    return next(filter(None, map(objection, keys)), None)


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
