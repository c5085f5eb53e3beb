"""Reads an ONNX graph: its nodes' attributes, and which nodes use which values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx

Reader = Callable[[onnx.TensorProto], np.ndarray]  # gives a weight's values
HEAVY = ("Conv", "ConvTranspose", "Gemm", "MatMul")  # the operators that take most of a model's time


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def constant_of(node: onnx.NodeProto) -> np.ndarray:
    """Returns the value of a Constant node."""
    (value,) = attributes_of(node).values()
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value)


def inputs_of(node: onnx.NodeProto) -> Iterator[str]:
    """Yields the values that a node reads, including those that its branches and loops read."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inputs_of(inner)


def needed_for(
    outputs: Iterable[str], nodes: Sequence[onnx.NodeProto], given: Collection[str] = ()
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Returns the nodes that make `outputs` from `given`, in order, and the names of all the values that this takes."""
    used, needed = set(outputs), []
    for node in reversed(nodes):
        if any(name and name in used and name not in given for name in node.output):
            used.update(inputs_of(node))
            needed.append(node)
    return needed[::-1], used


class Users:
    """The nodes that read each value."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._outputs = {value.name for value in graph.output}
        self._nodes = defaultdict[str, list[onnx.NodeProto]](list)
        for node in graph.node:
            for name in inputs_of(node):
                self._nodes[name].append(node)

    def __getitem__(self, name: str) -> list[onnx.NodeProto]:
        return self._nodes[name]

    def sole(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        """Returns a value's only reader, if that has one of these types and the graph does not return the value."""
        nodes = self._nodes[name]
        is_alone = len(nodes) == 1 and name not in self._outputs
        return nodes[0] if is_alone and nodes[0].op_type in op_types else None
