"""Rewrites a slice of the ONNX graph to compute in int8.

The weights are rounded here from the bundle's float32 ones, which a redo needs anyway. So a calibration holds only
the range of each value around a convolution. Matrix products find their inputs' ranges as they run, since a
transformer's vary too much to be fixed. A value's *levels* are the 8-bit integers that stand for its floats.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dag.engines.onnxruntime.rounding import channel_scales, rounded, rounded_filters, step_and_zero
from dag.engines.onnxruntime.uses import Reader, Users, attributes_of, inputs_of, needed_for
from shared.calibration import INT7, Range

Ranges = Mapping[str, Range]

_CONTRIB = "com.microsoft"
_CHANNELS = 4  # the quick kernel takes a multiple of this, so a photo gets an empty fourth
_BETWEEN_CONVOLUTIONS = ("BatchNormalization", "Relu", "Clip", "Add", "MaxPool")


def _has_float_weight(node: onnx.NodeProto, weights: Mapping[str, onnx.TensorProto]) -> bool:
    return node.input[1] in weights and weights[node.input[1]].data_type == onnx.TensorProto.FLOAT


def _averages_past_edge(node: onnx.NodeProto) -> bool:
    """Returns whether a node is an average pool whose last window ONNX Runtime's int8 kernel would miscount."""
    settings = attributes_of(node) if node.op_type == "AveragePool" else {}
    return bool(settings.get("ceil_mode") and settings.get("count_include_pad"))


def ranged_values(graph: onnx.GraphProto) -> list[str]:
    """Returns the values whose ranges `to_int8` can use. A convolution that cuts an image into patches is left out."""
    weights, names = {weight.name: weight for weight in graph.initializer}, dict[str, None]()
    for node in graph.node:
        if node.op_type == "Conv" and _has_float_weight(node, weights):
            strides, kernel = attributes_of(node).get("strides", [1]), list(weights[node.input[1]].dims[2:])
            if strides != kernel or max(strides) == 1:
                names |= dict.fromkeys([node.input[0], node.output[0]])
        elif node.op_type in _BETWEEN_CONVOLUTIONS and node.input[0] in names:
            names[node.output[0]] = None
    return list(names)


def to_int8(part: onnx.ModelProto, ranges: Ranges, read: Reader, precision: str) -> None:
    """Rewrites a slice in place to the precision int8 or int7. Its inputs and outputs stay float32."""
    graph = part.graph
    rewrite = _Rewrite(graph, ranges, read, top=63 if precision == INT7 else 127)
    # This drops the nodes that transposed a float32 weight.
    nodes, used = needed_for((value.name for value in graph.output), rewrite.run())
    kept = [weight for weight in graph.initializer if weight.name in used]
    graph.ClearField("node")
    graph.ClearField("initializer")
    graph.node.extend(nodes)
    graph.initializer.extend(kept)
    while rewrite.constants:
        name, values = rewrite.constants.popitem()
        graph.initializer.append(numpy_helper.from_array(values, name))
    part.opset_import.append(helper.make_opsetid(_CONTRIB, 1))


def uses_int8(part: onnx.ModelProto) -> bool:
    return mixes_rows(part) or any(node.op_type == "QLinearConv" for node in part.graph.node)


def mixes_rows(part: onnx.ModelProto) -> bool:
    """Returns whether a row's rounding depends on the other rows in its batch."""
    return any(node.op_type == "DynamicQuantizeMatMul" for node in part.graph.node)


class _Rewrite:
    """One pass over a graph. It holds a value as floats, levels or both, and converts where a node needs the other.

    Each rule in `run` adds the int8 form of one node, or returns False to leave that node in float32.
    """

    def __init__(self, graph: onnx.GraphProto, ranges: Ranges, read: Reader, top: int) -> None:
        """Indexes the graph's weights and nodes for the rewrite. `top` is the highest level of a weight."""
        self._graph, self._read, self._top = graph, read, top
        unranged = {node.output[0] for node in graph.node if _averages_past_edge(node)}
        self._ranges = {name: one for name, one in ranges.items() if name not in unranged}
        self._weights = {weight.name: weight for weight in graph.initializer}
        self._makers = {node.output[0]: node for node in graph.node}
        self._users = Users(graph)
        self.constants: dict[str, np.ndarray] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._levels: dict[str, list[str]] = {}  # the names of a value's levels, step and zero
        self._only_levels: set[str] = set()
        self._absorbed: set[str] = set()

    def run(self) -> list[onnx.NodeProto]:
        rules = {
            "Conv": self._convolution,
            "Add": self._sum,
            "MaxPool": self._pooling,
            "MatMul": self._product,
            "Gemm": self._linear,
        }
        for node in self._graph.node:
            rule = rules.get(node.op_type)
            if node.output[0] not in self._absorbed and not (rule and rule(node)):
                for name in inputs_of(node):
                    self._as_floats(name)
                self._nodes.append(node)
        for value in self._graph.output:
            self._as_floats(value.name)
        return self._nodes

    def _add(self, op_type: str, inputs: Sequence[str], output: str, name: str = "", **settings: Any) -> None:
        self._nodes.append(helper.make_node(op_type, inputs, [output], name or f"{output}_made", **settings))

    def _constant(self, name: str, values: np.ndarray) -> str:
        self.constants[name] = values
        return name

    def _new_levels(self, name: str) -> list[str]:
        step, zero = step_and_zero(self._ranges[name])
        scale = self._constant(f"{name}_step", step), self._constant(f"{name}_zero", zero)
        self._levels[name] = [f"{name}_levels", *scale]
        return self._levels[name]

    def _as_levels(self, name: str) -> list[str]:
        if name not in self._levels:
            (levels, *scale), even = self._new_levels(name), name
            if self._ranges[name].scales:
                even, gains = f"{name}_even", 1 / channel_scales(self._ranges[name]).reshape(-1, 1, 1)
                self._add("Mul", [name, self._constant(f"{name}_gains", gains)], even)
            self._add("QuantizeLinear", [even, *scale], levels)
        return self._levels[name]

    def _as_floats(self, name: str) -> str:
        if name in self._only_levels:
            self._only_levels.remove(name)
            even = f"{name}_even" if self._ranges[name].scales else name
            self._add("DequantizeLinear", self._levels[name], even)
            if even != name:
                scales = channel_scales(self._ranges[name]).reshape(-1, 1, 1)
                self._add("Mul", [even, self._constant(f"{name}_scales", scales)], name)
        return name

    def _result(self, name: str) -> str:
        """Records that a node's output is in int8, and returns its name. It absorbs a following ReLU where it can."""
        user = self._users.sole(name, "Relu", "Clip")
        after = self._ranges.get(user.output[0]) if user and user.input[0] == name else None
        # Levels always include zero, which a Clip may not.
        if user and after and after.low <= 0 <= after.high:
            name = user.output[0]
            self._absorbed.add(name)
        self._only_levels.add(name)
        self._new_levels(name)
        return name

    def _convolution(self, node: onnx.NodeProto) -> bool:
        source, *operands = filter(None, node.input)
        if not ({source, node.output[0]} <= self._ranges.keys() and self._weights.keys() >= set(operands)):
            return False
        weight, bias, name = self._with_normalisation(node.output[0], operands)
        inputs, made = self._as_levels(source), self._result(name)
        groups, source_step = attributes_of(node).get("group", 1), self.constants[inputs[1]]
        levels, step, sums = rounded_filters(
            weight, bias, groups, self._ranges[source], source_step, self._ranges[made], self._top
        )
        if groups == 1 and (missing := -levels.shape[1] % _CHANNELS):
            pads = np.zeros((2, levels.ndim), np.int64)
            pads[1, 1] = missing
            levels = np.pad(levels, pads.T)
            self._add("Pad", [inputs[0], self._constant(f"{name}_pads", pads.ravel())], f"{name}_padded")
            inputs = [f"{name}_padded", *inputs[1:]]
        parts = {"weight": levels, "weight_step": step, "weight_zero": np.zeros(len(step), np.int8)}
        names = [self._constant(f"{name}_{key}", values) for key, values in parts.items()]
        result, *scale = self._levels[made]
        operands = [*inputs, *names, *scale, self._constant(f"{name}_bias", sums)]
        self._add("QLinearConv", operands, result, node.name, **attributes_of(node))
        return True

    def _with_normalisation(self, name: str, operands: Sequence[str]) -> tuple[np.ndarray, np.ndarray, str]:
        """Returns a convolution's weight, bias and result, with the batch normalisation that follows it folded in."""
        weight, *given = (self._read(self._weights[operand]) for operand in operands)
        bias = given[0] if given else np.zeros(len(weight), np.float32)
        norm = self._users.sole(name, "BatchNormalization")
        if not (norm and self._weights.keys() >= set(norm.input[1:]) and norm.output[0] in self._ranges):
            return weight, bias, name
        gain, shift, mean, variance = (self._read(self._weights[operand]) for operand in norm.input[1:])
        gain = gain / np.sqrt(variance + attributes_of(norm).get("epsilon", 1e-5))
        self._absorbed.add(norm.output[0])
        scaled = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
        return scaled, (bias - mean) * gain + shift, norm.output[0]

    def _sum(self, node: onnx.NodeProto) -> bool:
        if not (self._ranges.keys() >= {*node.input, *node.output} and self._only_levels & set(node.input)):
            return False
        inputs = [name for operand in node.input for name in self._as_levels(operand)]
        result, *scale = self._levels[self._result(node.output[0])]
        self._add("QLinearAdd", [*inputs, *scale], result, node.name, domain=_CONTRIB)
        return True

    def _pooling(self, node: onnx.NodeProto) -> bool:
        if node.input[0] not in self._only_levels or any(self._users[name] for name in node.output[1:]):
            return False
        (levels, *scale), name = self._levels[node.input[0]], node.output[0]
        self._levels[name] = [f"{name}_levels", *scale]
        self._only_levels.add(name)
        self._add("MaxPool", [levels], f"{name}_levels", node.name, **attributes_of(node))
        return True

    def _product(self, node: onnx.NodeProto) -> bool:
        maker = self._makers.get(node.input[1])
        turned = maker and maker.op_type == "Transpose" and attributes_of(maker).get("perm") == [1, 0]
        weight = self._weights.get(maker.input[0] if maker and turned else node.input[1])
        if weight is None or weight.data_type != onnx.TensorProto.FLOAT or len(weight.dims) != 2:
            return False
        name, bias, user = node.output[0], [], self._users.sole(node.output[0], "Add")
        added = self._weights.get(user.input[1]) if user else None
        if user and added and list(added.dims) == [weight.dims[0 if turned else 1]]:
            name, bias = user.output[0], [added.name]
            self._absorbed.add(name)
        self._multiply(node, self._read(weight) if turned else self._read(weight).T, bias, name)
        return True

    def _linear(self, node: onnx.NodeProto) -> bool:
        """Rewrites a Gemm. The one that gives the scores is left alone, since nothing would average its errors out."""
        settings = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0} | attributes_of(node)
        weight, bias = self._weights.get(node.input[1]), node.input[2:]
        plain = (settings["alpha"], settings["beta"], settings["transA"]) == (1, 1, 0)
        if not (plain and weight and _has_float_weight(node, self._weights) and self._users[node.output[0]]):
            return False
        rows = self._read(weight) if settings["transB"] else self._read(weight).T
        if any(name not in self._weights or list(self._weights[name].dims) != [len(rows)] for name in bias):
            return False
        self._multiply(node, rows, bias, node.output[0])
        return True

    def _multiply(self, node: onnx.NodeProto, rows: np.ndarray, bias: Sequence[str], name: str) -> None:
        levels, step = rounded(rows, self._top)
        weight = [self._constant(f"{name}_weight", levels.T), self._constant(f"{name}_weight_step", step)]
        source = self._as_floats(node.input[0])
        if rows.shape[1] <= len(rows):
            self._add("DynamicQuantizeMatMul", [source, *weight, "", *bias], name, node.name, domain=_CONTRIB)
            return
        # A product that narrows follows an activation, where a few tokens are far larger than the others. So each token
        # gets a range of its own, which halves ViT's error. After a normalisation that gains less than it costs.
        size, most, peak, even, product = (f"{name}_{one}" for one in ("abs", "max", "peak", "even", "dot"))
        self._add("Abs", [source], size)
        self._add("ReduceMax", [size, self._constant("last_axis", np.array([-1], np.int64))], most)
        self._add("Add", [most, self._constant("least_peak", np.array(1e-20, np.float32))], peak)
        self._add("Div", [source, peak], even)
        self._add("DynamicQuantizeMatMul", [even, *weight], product, node.name, domain=_CONTRIB)
        self._add("Mul", [product, peak], f"{name}_sums" if bias else name)
        if bias:
            self._add("Add", [f"{name}_sums", *bias], name)
