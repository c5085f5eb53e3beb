"""Rewrites patterns in the exporter's ONNX that are wrong, cannot be sliced, or keep ONNX Runtime from fusing."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir


def rewrite(graph: ir.Graph) -> None:
    rules = {
        "CastLike": _plain_cast,
        "Conv": _drop_made_up_bias,
        "MatMul": _rows_of_minus_infinity,
        "Mul": _fusable_gelu,
        "ReduceSum": _exact_integer_sum,
        "Softmax": _masked_rows,
    }
    for node in list(graph):
        if node.op_type in rules:
            rules[node.op_type](node)


def become(node: ir.Node, op_type: str, *operands: ir.Value | None, **attributes: Any) -> None:
    """Turns a node into another operator in place, so that its output keeps its name and its users."""
    node.op_type = op_type
    node.attributes.clear()
    node.attributes.update({one.name: one for one in ir.convenience.convert_attributes(attributes)})
    node.resize_inputs(len(operands))
    for position, operand in enumerate(operands):
        node.replace_input_with(position, operand)


def _insert(before: Any, op_type: str, *operands: ir.Value | None, **attributes: Any) -> ir.Value:
    before.graph.insert_before(before, node := ir.node(op_type, operands, attributes))
    return node.outputs[0]


def _source(node: ir.Node | None, position: int, op_type: str) -> ir.Node | None:
    """Returns the node that makes one of `node`'s operands, if that is an `op_type`."""
    operand = node.inputs[position] if node is not None and position < len(node.inputs) else None
    maker = operand.producer() if operand is not None else None
    return maker if maker is not None and maker.op_type == op_type else None


def _operator_of(node: ir.Node | None) -> str:
    """Returns the exporter's note of the torch call that `node` is a part of."""
    return node.metadata_props.get("pkg.torch.onnx.fx_node", "") if node is not None else ""


def _plain_cast(node: ir.Node) -> None:
    """Turns CastLike into Cast. It ties a constant to an activation, which spoils slices and batch norm's fusing."""
    like = node.inputs[1]
    if like is not None and like.dtype is not None:
        become(node, "Cast", node.inputs[0], to=int(like.dtype))


def _drop_made_up_bias(node: ir.Node) -> None:
    """Removes the bias of zeros that the exporter gives a convolution with none. In 3D its shape is wrong."""
    if _source(node, 2, "Expand") is not None:
        node.resize_inputs(2)


def _exact_integer_sum(node: ir.Node) -> None:
    """Adds up the high and the low bits of int64 values apart, since ONNX Runtime sums them as float64."""
    values, *axes = node.inputs
    if values is None or ir.DataType.INT64 not in (values.dtype, node.outputs[0].dtype):
        return
    add = partial(_insert, node)
    unit = add("Constant", value_int=2**32)
    high = add("Div", values, unit)
    parts = high, add("Sub", values, add("Mul", high, unit))
    high_sum, low_sum = (add("ReduceSum", part, *axes, **node.attributes) for part in parts)
    become(node, "Add", add("Mul", high_sum, unit), low_sum)


def _fusable_gelu(node: ir.Node) -> None:
    """Reorders the exporter's GELU, x * (0.5 * (erf + 1)), into (x * (erf + 1)) * 0.5, which ONNX Runtime fuses."""
    halving = _source(node, 1, "Mul")
    division = _source(_source(_source(halving, 1, "Add"), 0, "Erf"), 0, "Div")
    if halving is None or division is None or division.inputs[0] is not node.inputs[0]:
        return
    if len(halving.outputs[0].uses()) == 1 and not halving.outputs[0].is_graph_output():
        half = halving.inputs[0]
        halving.replace_input_with(0, node.inputs[0])
        become(node, "Mul", halving.outputs[0], half)


def _masked_rows(softmax: ir.Node) -> None:
    """Makes attention give zeros for a query that a boolean mask hides everything from, as under left padding.

    The exporter masks with a finite number and then replaces NaNs, which costs a tenth of the attention,
    gives such a query the mean of all values, and hides real NaNs. A factor per row replaces that.
    """
    bias = _source(_source(softmax, 0, "Add"), 1, "Where")
    (weights,) = softmax.outputs
    guard = next((user for user in weights.consumers() if _source(user, 0, "IsNaN") is not None), None)
    if bias is None or guard is None or guard.op_type != "Where" or guard.inputs[2] is not weights:
        return
    if weights.is_graph_output() or bias.outputs[0].is_graph_output() or guard.outputs[0].is_graph_output():
        return  # the model's own operators, not the inside of one
    fill = ir.convenience.get_const_tensor(bias.inputs[2])  # type: ignore[arg-type]
    if fill is None or not np.isfinite(fill.numpy()).all():
        return
    add = partial(_insert, guard)
    highest = add("ReduceMax", *bias.outputs, add("Constant", value_ints=[-1]))
    become(guard, "Mul", weights, add("Cast", add("Greater", highest, bias.inputs[2]), to=int(fill.dtype)))


def _rows_of_minus_infinity(product: ir.Node) -> None:
    """Makes attention give zeros for a query whose mask of floats is all minus infinity. The exporter gives NaNs."""
    softmax = _source(product, 0, "Softmax")
    biased = _source(softmax, 0, "Add")
    if softmax is None or biased is None:
        return
    if "aten.scaled_dot_product_attention" not in _operator_of(softmax):
        return  # a softmax of the model's own gives NaNs in torch too
    mask = biased.inputs[1]
    if mask is None or mask.dtype is None or _operator_of(mask.producer()) == _operator_of(softmax):
        return  # the exporter's own causal mask, which hides no whole row
    add = partial(_insert, product)
    last = add("Constant", value_ints=[-1])
    lowest, zero = (add("Constant", value=ir.tensor(number, mask.dtype)) for number in (-np.inf, 0.0))
    is_blind = add("Equal", add("ReduceMax", mask, last), lowest)
    product.replace_input_with(0, add("Where", is_blind, zero, *softmax.outputs))
