"""Spares a transformer the work on tokens that nothing reads.

A classifier takes one token from its last block. From that block's attention on, each token is computed alone,
so the others can be dropped there. That depends on what a cut hands over, so it is done to each slice.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dag.engines.onnxruntime.uses import attributes_of, constant_of, inputs_of

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Erf", "Tanh", "Sigmoid", "Relu", "Identity", "Cast")
_ENDS = {0: 1, -1: np.iinfo(np.int64).max}  # only the first and last token survive broadcasting unmoved


class _Facts:
    """What is known of a graph's values without running it."""

    def __init__(self, graph: onnx.GraphProto, sequences: Collection[str]) -> None:
        self.sequences = set(sequences)  # of the shape (batch, tokens, features)
        self.tokenwise: set[str] = set()  # made from one token of each sequence at a time
        self.integers: dict[str, int] = {}
        self._weight_ranks = {weight.name: len(weight.dims) for weight in graph.initializer}
        for node in graph.node:
            self._note_constant(node)
            if self._is_tokenwise(node):
                self.sequences.add(node.output[0])
                self.tokenwise.add(node.output[0])

    def _note_constant(self, node: onnx.NodeProto) -> None:
        name = node.output[0]
        if node.op_type == "Constant":
            array = constant_of(node)
            self._weight_ranks[name] = array.ndim
            if array.size == 1 and array.dtype.kind == "i":
                self.integers[name] = array.item()
        elif node.op_type in ("Cast", "Identity", "Reshape", "Transpose"):
            if node.input[0] in self.integers:
                self.integers[name] = self.integers[node.input[0]]
            if node.input[0] in self._weight_ranks and node.op_type != "Reshape":
                self._weight_ranks[name] = self._weight_ranks[node.input[0]]

    def _is_tokenwise(self, node: onnx.NodeProto) -> bool:
        others = [name for name in node.input if name not in self.sequences]
        if len(others) == len(node.input) or len(node.output) > 1:
            return False
        ranks = [self._weight_ranks.get(name, 3) for name in others]
        if node.op_type in _ELEMENTWISE:
            return all(rank <= 1 for rank in ranks)
        if others != node.input[1:]:
            return False
        if node.op_type == "LayerNormalization":
            return attributes_of(node).get("axis", -1) in (-1, 2) and all(rank <= 1 for rank in ranks)
        if node.op_type == "Slice":
            return len(node.input) > 3 and self.integers.get(node.input[3]) == 0
        return node.op_type == "MatMul" and ranks == [2]


def drop_unread_tokens(graph: onnx.GraphProto, sequences: Collection[str]) -> None:
    """Rewrites a graph in place to skip the tokens that nothing reads. `sequences` names the values with three axes."""
    picks = [node for node in graph.node if node.op_type == "Gather" and attributes_of(node).get("axis") == 1]
    if not picks:
        return
    facts = _Facts(graph, sequences)
    for pick in picks:
        token = facts.integers.get(pick.input[1])
        if token in _ENDS:
            feeding = _only_for(pick, graph, facts)
            if any(node.op_type == "MatMul" for node in feeding):
                _narrow(graph, feeding, facts, token)


def _only_for(pick: onnx.NodeProto, graph: onnx.GraphProto, facts: _Facts) -> list[onnx.NodeProto]:
    """Returns the tokenwise nodes whose results reach nothing but `pick`."""
    users: dict[str, set[str]] = defaultdict(set, {output.name: {""} for output in graph.output})
    inside, found = {pick.output[0]}, []
    for node in reversed(graph.node):
        name = node.output[0]
        if name in facts.tokenwise and users[name] <= inside:
            inside.add(name)
            found.append(node)
        for operand in inputs_of(node):
            users[operand].add(name)
    return found


def _narrow(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto], facts: _Facts, token: int) -> None:
    """Slices each sequence that enters `nodes` down to one token."""
    made = {node.output[0] for node in nodes}
    for node in nodes:
        for index, operand in enumerate(node.input):
            if operand in facts.sequences and operand not in made:
                node.input[index] = name = f"{node.name}_token{index}"
                bounds = {f"{name}_start": token, f"{name}_end": _ENDS[token], f"{name}_axis": 1}
                for key, value in bounds.items():
                    graph.initializer.append(numpy_helper.from_array(np.array([value], np.int64), key))
                place = next(at for at, other in enumerate(graph.node) if other.name == node.name)
                graph.node.insert(place, helper.make_node("Slice", [operand, *bounds], [name], name))
