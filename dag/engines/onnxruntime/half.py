"""Rewrites a slice of the ONNX graph so that its convolutions and matrix products compute in float16."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import TensorProto, helper

from dag.engines.onnxruntime.uses import HEAVY, Users, attributes_of, inputs_of

# These stay in float16 if their data is, which saves converting it twice.
_LIGHT = ("Add", "Clip", "Concat", "HardSwish", "LeakyRelu", "MaxPool", "Mul", "Relu", "Sigmoid", "Transpose")


def to_half(graph: onnx.GraphProto) -> bool:
    """Rewrites a graph in place, and returns whether any node changed. Inputs, outputs and weights stay float32."""
    weights, users = {weight.name: weight for weight in graph.initializer}, Users(graph)
    nodes: list[onnx.NodeProto] = []
    halves: dict[str, str] = {}  # by the name that the value has in float32
    only_half: set[str] = set()
    folded: set[str] = set()

    def add(op_type: str, *operands: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op_type, operands, [f"half{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def halved(name: str) -> str:
        if name and name not in halves:
            halves[name] = add("Cast", name, to=TensorProto.FLOAT16)
        return name and halves[name]

    def widen(names: set[str]) -> None:
        for name in sorted(names & only_half):
            only_half.remove(name)
            nodes.append(helper.make_node("Cast", [halves[name]], [name], to=TensorProto.FLOAT))

    def fold(conv: onnx.NodeProto, norm: onnx.NodeProto) -> None:
        """Folds a batch normalisation into its convolution. That is done in float32, where any variance fits."""
        (_, weight, *bias), (_, scale, shift, mean, variance) = conv.input, norm.input
        epsilon = attributes_of(norm).get("epsilon", 1e-5)
        gain = add("Div", scale, add("Sqrt", add("Add", variance, add("Constant", value_float=epsilon))))
        shape = add("Constant", value_ints=[-1] + [1] * (len(weights[weight].dims) - 1))
        centred = add("Sub", bias[0], mean) if any(bias) else add("Neg", mean)
        scaled = add("Mul", weight, add("Reshape", gain, shape))
        conv.input[1:] = scaled, add("Add", add("Mul", centred, gain), shift)
        conv.output[0] = norm.output[0]
        folded.add(norm.output[0])

    for node in graph.node:
        if node.output[0] in folded:
            continue
        data = set(filter(None, node.input)) - weights.keys()
        if node.op_type in HEAVY or (node.op_type in _LIGHT and data and data <= halves.keys()):
            norm = users.sole(node.output[0], "BatchNormalization")
            if norm and node.op_type == "Conv" and node.input[1] in weights:
                fold(node, norm)
            node.input[:] = map(halved, list(node.input))
            only_half.add(name := node.output[0])
            node.output[0] = halves[name] = f"{name}_half"
        else:
            widen(set(inputs_of(node)))
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    widen({value.name for value in graph.output})
    graph.ClearField("node")
    graph.node.extend(nodes)
    return bool(halves)
