"""The reference engine, which calls a graph's layers one after another in torch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from dag.devices import device_kind
from dag.graph.nodes import Graph, Value
from dag.graph.sizes import Shapes
from dag.layers import OpLayer, knows_precision
from dag.pytorch.devices import at_precision, plain_arithmetic, precision
from dag.pytorch.tensors import moved
from dag.values import is_array, to_array, to_tensor
from shared.calibration import FLOAT32
from shared.errors import BadOption, LayerFailed, one_line, shortage
from shared.messages import Engine

Observer = Callable[[str, tuple[Any, ...]], None]

UNKNOWN_PRECISION = (
    "This bundle does not say which layers its model keeps in float32, so it runs in float32 only. "
    "Run cutline prepare again to use a lower precision."
)
_HALVES = (torch.float16, torch.bfloat16)


def is_dense(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided


def call_layer(layer: nn.Module, args: Sequence[Any], shapes: Shapes) -> tuple[Any, ...]:
    result = layer(*args, shapes=shapes) if isinstance(layer, OpLayer) else layer(*args)
    return result if isinstance(result, tuple) else (result,)


class Walker:
    """Computes `wanted` from `given`. Each value is freed after its last use."""

    def __init__(
        self,
        graph: Graph,
        given: Sequence[Value],
        wanted: Sequence[Value],
        layers: Mapping[str, nn.Module],
        device: torch.device | str,
        rounding: str = FLOAT32,
    ) -> None:
        """Orders the layers to run at the precision `rounding`. With float32, torch's settings stay as they are."""
        self._engine = Engine("walker", rounding)
        self._given, self.wanted, self._device = given, wanted, device
        self._constant = graph.constant
        nodes = graph.between(given, wanted)
        last_use = {value: node for node in nodes for value in graph.args[node]}
        self._live = {*last_use, *wanted}
        spent: dict[str, list[Value]] = {node: [] for node in nodes}
        for value in last_use.keys() - set(wanted):
            spent[last_use[value]].append(value)
        self.layers = [layers[node] for node in nodes]
        self._steps = [(node, layers[node], graph.args[node], spent[node]) for node in nodes]

    def engine_for(self, shapes: Shapes) -> Engine:
        return self._engine

    def __call__(self, inputs: Sequence[Any], shapes: Shapes, observe: Observer | None = None) -> list[Any]:
        if not self._steps:  # the head of the `input` cut, whose tensors should stay where they are
            return [inputs[self._given.index(value)] for value in self.wanted]
        rounding = self._engine.precision
        with torch.no_grad(), nullcontext() if rounding == FLOAT32 else at_precision(rounding, self._device):
            if any(map(is_array, inputs)):
                return list(map(to_array, self.walk(list(map(to_tensor, inputs)), shapes, observe)))
            return self.walk(inputs, shapes, observe)

    def _call(self, layer: Any, args: Sequence[Any], shapes: Shapes) -> tuple[Any, ...]:
        """Calls a layer at the current precision, or in float32 if the model keeps it there or it fails otherwise."""
        rounding = precision.get() != "float32"
        if rounding and not knows_precision(layer):
            raise BadOption(UNKNOWN_PRECISION)
        if not rounding or (wide := layer.float32_inputs) is None:
            try:
                return call_layer(layer, args, shapes)
            except RuntimeError as error:  # some operators take no mix of dtypes, or only the trace's strides
                dense = [arg.contiguous() if is_dense(arg) else arg for arg in args]
                if shortage(error) or (not rounding and all(map(operator.is_, args, dense))):
                    raise
            args = dense
            wide = [i for i, arg in enumerate(args) if rounding and getattr(arg, "dtype", None) in _HALVES]
        with plain_arithmetic(device_kind(self._device)):
            widened = [arg.float() if i in wide else arg for i, arg in enumerate(args)]
            return call_layer(layer, widened, shapes)

    def walk(self, inputs: Sequence[Any], shapes: Shapes, observe: Observer | None = None) -> list[Any]:
        """Runs the layers on tensors, with gradients and precision as the caller has set them."""
        values = dict(zip(self._given, moved(inputs, self._device), strict=True))
        for node, layer, args, spent in self._steps:
            try:
                results = self._call(layer, [values[value] for value in args], shapes)
            except (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError, MemoryError) as error:
                message = f"The layer {node!r} failed: {one_line(error).rstrip('.')}. Check the input."
                raise shortage(error) or LayerFailed(message) from error
            for value in spent:
                del values[value]
            values.update(((node, i), result) for i, result in enumerate(results) if (node, i) in self._live)
            if observe:
                observe(node, results)
            del results
        # A constant may be a layer's own weight, which the caller must not be able to write to.
        return [
            values[v].clone() if v[0] in self._constant and isinstance(values[v], torch.Tensor) else values[v]
            for v in self.wanted
        ]
