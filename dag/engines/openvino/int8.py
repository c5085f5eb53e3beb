"""Rewrites ONNX Runtime's int8 operators as float ones between conversions, which is the form that OpenVINO fuses."""

from __future__ import annotations

import onnx
from onnx import helper, numpy_helper


def spell_out_int8(graph: onnx.GraphProto) -> None:
    weights, nodes = {weight.name: weight for weight in graph.initializer}, []
    for node in graph.node:
        if node.op_type not in ("QLinearConv", "QLinearAdd"):
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
            continue
        given, name, is_sum = list(node.input), node.output[0], node.op_type == "QLinearAdd"
        operands = [f"{name}_left", f"{name}_right"]
        nodes.append(helper.make_node("DequantizeLinear", given[:3], operands[:1]))
        nodes.append(helper.make_node("DequantizeLinear", given[3:6], operands[1:], axis=0))
        if not is_sum:
            step, weight_steps, sums = (numpy_helper.to_array(weights[given[at]]) for at in (1, 4, 8))
            shift = (sums * weight_steps * step).astype("float32")
            graph.initializer.append(numpy_helper.from_array(shift, f"{name}_shift"))
            operands.append(f"{name}_shift")
        nodes.append(helper.make_node("Add" if is_sum else "Conv", operands, [f"{name}_floats"], node.name))
        nodes[-1].attribute.extend(node.attribute)
        nodes.append(helper.make_node("QuantizeLinear", [f"{name}_floats", *given[6:8]], [name]))
    graph.ClearField("node")
    graph.node.extend(nodes)
