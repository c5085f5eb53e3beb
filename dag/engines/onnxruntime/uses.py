"""Which nodes of an ONNX graph read which values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import onnx


def inputs_of(node: onnx.NodeProto) -> Iterator[str]:
    """Those that its branches and loops read are included."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inputs_of(inner)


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
        """The node of one of these types that alone reads the value, unless the graph also returns it."""
        nodes = self._nodes[name]
        is_alone = len(nodes) == 1 and name not in self._outputs
        return nodes[0] if is_alone and nodes[0].op_type in op_types else None
