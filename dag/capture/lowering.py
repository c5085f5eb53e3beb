"""Turns groups of traced operators into layers, a graph, and the manifest's account of each value."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from dag.bundle.manifest import NodeInfo, ValueInfo
from dag.capture.export import Traced
from dag.capture.grouping import Group, Grouping, op_name
from dag.capture.recurrent import ATEN_NAMES
from dag.graph.nodes import INPUT, OUTPUT, Graph, Value
from dag.graph.sizes import dims_in
from dag.layers import OpLayer, find_operator
from dag.privacy.linear import MIXING
from dag.pytorch import private
from dag.pytorch.tensors import dense_copy
from shared.arrays import dtype_name
from shared.errors import CaptureError

# `view` holds only for the example's strides; `reshape` gives the same values for any.
_RENAMED = {
    "aten.view.default": "aten.reshape.default",
    "aten._unsafe_view.default": "aten.reshape.default",
    **ATEN_NAMES,
}
_COMBINING = ("add", "sub", "mul", "div")
_READS_STORAGE = ("as_strided", "as_strided_copy", "as_strided_scatter")
_NEEDS_CONTIGUOUS = ("aten.view.dtype", "aten.view_as_complex.default")


@dataclass
class Lowered:
    graph: Graph
    nodes: dict[str, NodeInfo]
    layers: dict[str, OpLayer]
    groups: list[Group]
    traced_nodes: dict[str, list[fx.Node]]  # per layer, the traced node behind each output
    keeps_batch: bool  # no operation reduces over the first axis of the first input


def lower(traced: Traced, model: nn.Module, depth: int = -1, closed: Collection[str] = ()) -> Lowered:
    """Makes layers of a trace. It opens `depth` levels of the model's modules, or all for -1, except the `closed`."""
    grouping = Grouping(traced, model, depth, closed)
    outputs = [grouping.source(node) for node in traced.outputs]
    escaping, group_of = set(outputs), grouping.group_of
    for node, group in group_of.items():
        escaping.update(one for one in grouping.operands(node) if group_of.get(one) is not group)
    results = {INPUT: traced.inputs}
    results |= {group.name: [node for node in group.nodes if node in escaping] for group in grouping.groups}
    value_of = {node: (name, index) for name, nodes in results.items() for index, node in enumerate(nodes)}

    args: dict[str, list[Value]] = {INPUT: []}
    layers = {}
    for group in grouping.groups:
        program = _Program(grouping, group)
        args[group.name] = [value_of[node] for node in program.inputs]
        layers[group.name] = program.layer(results[group.name])
    args[OUTPUT] = [value_of[node] for node in outputs]

    exposing = _exposing_nodes(grouping)
    infos = {node: _describe(grouping, node, node in exposing) for node in value_of}
    nodes = {name: NodeInfo(outputs=[infos[node] for node in results.get(name, ())]) for name in args}
    graph = Graph(args, grouping.aliases)
    return Lowered(graph, nodes, layers, grouping.groups, results, _keeps_batch(grouping))


def _describe(grouping: Grouping, node: fx.Node, exposes_input: bool) -> ValueInfo:
    fake = node.meta["val"]
    if not isinstance(fake, torch.Tensor):
        return ValueInfo()
    shape = [grouping.traced.symbols.of(size) for size in fake.shape]
    site = grouping.sites.get(node)
    return ValueInfo(dtype=dtype_name(fake.dtype), shape=shape, site=site, exposes_input=exposes_input)


def _exposing_nodes(grouping: Grouping) -> set[fx.Node]:
    """Returns the nodes whose values are still the input in another form, which `keep_input` never sends."""
    exposing = set(grouping.traced.inputs)
    for node in grouping.group_of:
        operands, name = list(grouping.operands(node)), op_name(node)
        others = [operand for operand in operands if operand not in exposing]
        if len(others) == len(operands):
            continue
        mixed = others and MIXING.fullmatch(name)
        # Subtracting a mean leaves the picture; adding a feature map of its size does not.
        is_map = any(one in grouping.varying and _shape(one) == _shape(node) for one in others)
        if not mixed and not (name in _COMBINING and is_map):
            exposing.add(node)
    return exposing


def _shape(node: fx.Node) -> str:
    """Returns a node's shape as text, because comparing symbolic sizes would add guards."""
    return str(getattr(node.meta["val"], "shape", None))


def _keeps_batch(grouping: Grouping) -> bool:
    """Whether every tensor that is computed from the values of the input has its batch in one of its sizes."""
    computed = set(grouping.traced.inputs)
    for node in grouping.traced.program.graph.nodes:
        name = op_name(node)  # `x.type_as(y)` and `y.new_zeros(size)` take only the dtype of y
        read = (
            node.args[:1] if name == "type_as" else () if name.startswith("new_") else grouping.operands(node)
        )
        if node in grouping.varying and not computed.isdisjoint(map(grouping.source, read)):
            computed.add(node)
    return all(
        any((0, 0) in dims_in(grouping.traced.symbols.of(size)) for size in fake.shape)
        for fake in (node.meta["val"] for node in computed)
        if isinstance(fake, torch.Tensor)
    )


class _Program:
    """Builds the JSON program of one group."""

    def __init__(self, grouping: Grouping, group: Group) -> None:
        self._grouping, self._group = grouping, group
        stored = grouping.traced.weights
        inside = set(group.nodes)
        used = dict.fromkeys(operand for node in group.nodes for operand in (*grouping.operands(node), node))
        self.inputs = [node for node in used if node not in inside and node not in stored]
        self._weights = [node for node in used if node in stored]
        self._slot = {node: slot for slot, node in enumerate([*self.inputs, *self._weights])}
        self._first_step = len(self._slot)
        self._steps: list[Any] = []

    def layer(self, results: list[fx.Node]) -> OpLayer:
        for node in self._group.nodes:
            if node.op == "call_function":
                self._slot[node] = self._call(node)
        program = json.dumps({"steps": self._steps, "results": [self._slot[node] for node in results]})
        return OpLayer(program, [dense_copy(self._grouping.traced.weights[node]) for node in self._weights])

    def _step(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> int:
        self._steps.append([name, args, kwargs])
        return self._first_step + len(self._steps) - 1

    def _call(self, node: fx.Node) -> int:
        if self._grouping.is_size(node):  # a size that the model returns
            return self._step("getitem", [[self._argument(node)], 0], {})
        name = str(node.target) if private.is_operator(node.target) else op_name(node)
        name = _RENAMED.get(name, name)
        try:
            find_operator(name)
        except (ValueError, AttributeError):
            raise CaptureError(
                f"the layer {self._group.name!r} uses {name}, which a layer file cannot hold"
            ) from None
        args = self._argument(node.args)
        if op_name(node) in _READS_STORAGE:
            base = node.args[0].meta["val"]  # type: ignore[union-attr]
            if not base.is_contiguous() or base.storage_offset() != 0:
                raise CaptureError(f"the layer {self._group.name!r} reads a tensor's storage with as_strided")
        if op_name(node) in _READS_STORAGE or name in _NEEDS_CONTIGUOUS:
            dense = {"memory_format": self._argument(torch.contiguous_format)}
            args[0] = {"slot": self._step("aten.clone.default", args[:1], dense)}
        return self._step(name, args, {key: self._argument(value) for key, value in node.kwargs.items()})

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            if self._grouping.is_size(value):
                return self._size(self._grouping.traced.symbols.of(value.meta["val"]))
            return {"slot": self._slot[self._grouping.source(value)]}
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, torch.device):
            return {"device": True}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise CaptureError(f"the layer {self._group.name!r} has an argument of type {type(value).__name__}")

    def _size(self, expression: Any) -> Any:
        """Encodes a size. It is read from the layer's own inputs if they show it, so most layers can be called alone."""
        if not isinstance(expression, list):
            return expression
        for slot, node in enumerate(self.inputs):
            for axis, size in enumerate(getattr(node.meta["val"], "shape", ())):
                if self._grouping.traced.symbols.of(size) == expression:
                    return {"dim": [slot, axis]}
        return {"size": expression}
