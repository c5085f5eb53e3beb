"""Gives a slice one more output, which says whether a run met values on which ONNX Runtime differs from torch.

Those are NaN and infinity, which many of its kernels lose, and negative indices, which it wraps around where torch
refuses them. A value is checked only where it may be one of these, and is about to enter such a kernel.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper

from dag.engines.onnxruntime.session import UNUSUAL
from dag.engines.onnxruntime.uses import Reader, attributes_of, constant_of, inputs_of

# These can make a NaN or an infinity of finite values.
_UNBOUNDED = "Acos Acosh Asin Atanh Cosh Div Exp Log Mod Pow Reciprocal ReduceLogSum ReduceProd Sinh Sqrt"
# These pass a NaN or an infinity on as torch does.
_FAITHFUL = """Abs Add Ceil Concat Div Expand Flatten Floor Gather GatherElements GatherND Identity Log Mul Neg Pad Pow
Reciprocal ReduceSum Reshape Round SequenceAt Slice Softmax Split SplitToSequence Sqrt Squeeze Sub Tile Transpose Trilu
Unsqueeze Where"""
# These are right on infinity, which masks and padding use, but for a MaxPool whose window holds nothing else.
_ORDERING = "ArgMax ArgMin Exp LogSoftmax Max MaxPool Min ReduceMax ReduceMin Relu Sigmoid Tanh TopK"
_COMPARING = "Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual"
_INDEXING = "Gather GatherElements GatherND ScatterElements ScatterND"
_FLOORS = {"negative": 0.0, "lowest": -3.4e38}
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)


def _is(node: onnx.NodeProto, kinds: str) -> bool:
    return node.op_type in kinds.split()


def _constants(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    """Returns the small constants that the graph itself holds, by name, also under the names of their casts."""
    inline = (weight for weight in graph.initializer if weight.ByteSize() < 1024 and not weight.external_data)
    found = {weight.name: onnx.numpy_helper.to_array(weight) for weight in inline}
    for node in graph.node:
        if node.op_type == "Constant":
            found[node.output[0]] = constant_of(node)
        elif _is(node, "Cast CastLike Identity") and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    return found


def _leaves_finite(node: onnx.NodeProto, varying: Collection[str], constants: dict[str, np.ndarray]) -> bool:
    if not _is(node, _UNBOUNDED) or not any(name in varying for name in node.input):
        return False
    if node.op_type == "Pow" and node.input[1] in constants:
        return not np.isin(constants[node.input[1]], (1, 2, 3, 4)).all()
    return not _is(node, "Div Mod") or node.input[1] in varying


def add_checks(graph: onnx.GraphProto, sizes: Collection[str], read: Reader, bounds: bool = False) -> bool:
    """Adds the checks that a graph needs, and returns whether it needed any. `sizes` names the inputs that are shapes.

    A weight that is not finite is watched as an input is. With `bounds`, so is an index that is too large.
    """
    constants = _constants(graph)
    floats = (weight for weight in graph.initializer if weight.data_type in _FLOATS)
    suspect = {weight.name for weight in floats if not np.isfinite(read(weight)).all()}
    varying = suspect | {value.name for value in graph.input if value.name not in sizes}
    suspect |= {value.name for value in graph.input if value.type.tensor_type.elem_type in _FLOATS}
    suspect |= {name for name, value in constants.items() if not np.isfinite(value).all()}
    checks: dict[tuple[str, str], None] = {}
    indexing: list[onnx.NodeProto] = []
    for node in graph.node:
        operands = list(inputs_of(node))
        if _is(node, "Shape Size"):
            continue
        if _is(node, _INDEXING) and node.input[1] in varying:
            checks["negative", node.input[1]] = None
            indexing += [node] * bounds
        doubted = [name for name in operands if name in suspect]
        keeps = _is(node, _FAITHFUL) or (node.op_type == "Cast" and attributes_of(node)["to"] in _FLOATS)
        if not keeps and not _is(node, _COMPARING):
            kind = "nan" if _is(node, _ORDERING) else "infinite"
            checks |= {(kind, name): None for name in doubted if name in varying}
            checks |= {("lowest", node.output[0]): None} if doubted and node.op_type == "MaxPool" else {}
            suspect -= set(doubted) if kind == "infinite" else set()
        if (doubted and (keeps or _is(node, _ORDERING))) or _leaves_finite(node, varying, constants):
            suspect.update(node.output[: 1 if _is(node, "MaxPool TopK") else None])
        if any(name in varying for name in operands):
            varying.update(node.output)
    if checks:
        _append(graph, list(checks), indexing)
    return bool(checks)


def _append(graph: onnx.GraphProto, checks: list[tuple[str, str]], indexing: list[onnx.NodeProto]) -> None:
    def add(op_type: str, *operands: str, **attributes: object) -> str:
        name = f"check{len(graph.node)}"
        graph.node.append(helper.make_node(op_type, operands, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    for node in indexing:
        (data, indices, *_), given = node.input, attributes_of(node)
        if node.op_type.endswith("ND"):  # each of the last axis' numbers indexes one axis
            sizes = add("Shape", data, start=given.get("batch_dims", 0))
            limit = add("Slice", sizes, add("Constant", value_ints=[0]), add("Shape", indices, start=-1))
        else:
            limit = add("Gather", add("Shape", data), add("Constant", value_int=given.get("axis", 0)))
        last = add("Sub", limit, add("Constant", value_int=1))
        checks.append(("negative", add("Sub", last, add("Cast", indices, to=TensorProto.INT64))))
    any_failed = None
    for kind, name in checks:
        values = add("Cast", name, to=TensorProto.FLOAT)
        if kind in _FLOORS:
            lowest = add("ReduceMin", values, keepdims=0)
            failed = add("Less", lowest, add("Constant", value_float=_FLOORS[kind]))
        elif kind == "nan":
            failed = add("IsNaN", add("ReduceSum", add("Abs", values), keepdims=0))
        else:
            total = add("ReduceSum", values, keepdims=0)
            failed = add("IsNaN", add("Sub", total, total))
        any_failed = add("Or", any_failed, failed) if any_failed else failed
    graph.node[-1].output[0] = UNUSUAL
    graph.output.append(helper.make_tensor_value_info(UNUSUAL, TensorProto.BOOL, []))
