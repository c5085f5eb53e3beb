"""Finds what a walk over a graph allocates, by running it on tensors that have shapes but no data."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dag.engines.walker.walk import Walker
from dag.graph.nodes import INPUT, Graph, Value
from dag.pytorch import private
from dag.pytorch.modules import weights_of
from dag.pytorch.private import FakeTensorMode, TorchDispatchMode, tree_leaves


@dataclass
class Block:
    """One tensor's storage. Step 0 is the input, and step i is the i-th layer with the constants made before it."""

    size_bytes: int
    born: int
    last: int  # the last step during which it is held


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _hollow(layer: nn.Module) -> nn.Module:
    for module in layer.modules():
        for store in (private.own_parameters(module), private.own_buffers(module)):
            empty = {name: torch.empty(w.shape, dtype=w.dtype) for name, w in store.items() if w is not None}
            store.update(empty)
    return layer


class Allocations(TorchDispatchMode):
    """What one walk allocates. It follows storages, so views are free and a layer's temporaries count.

    The tensors are fake CPU ones, because the meta device would pick an attention kernel that stores the
    whole score matrix. The walk keeps the model's own float type, and `dtype` only changes what an
    element of it counts for, since a layer's program may name that type.
    """

    def __init__(
        self,
        graph: Graph,
        layers: Iterable[tuple[str, nn.Module]],
        inputs: Sequence[torch.Tensor],
        dtype: torch.dtype | None,
    ) -> None:
        """Empties `layers` of their weights one by one, so a lazy iterable never holds more than one's."""
        super().__init__()
        self._graph, self._fake = graph, FakeTensorMode(allow_non_fake_inputs=True)
        hollow: dict[str, nn.Module] = {}
        for name, layer in layers:
            with self._fake:
                hollow[name] = _hollow(layer)
        with self._fake:
            self._inputs = [torch.empty(x.shape, dtype=x.dtype) for x in inputs]
        self._walker = Walker(graph, [(INPUT, i) for i in range(len(inputs))], graph.outputs, hollow, "cpu")
        self._shapes = [x.shape for x in inputs]
        weights = {name: list(weights_of(layer).values()) for name, layer in hollow.items()}
        self._weights = _tensors(weights)
        floats = (x.dtype for x in (*self._weights, *inputs) if x.is_floating_point() and x.numel())
        self._native = next(floats, torch.float32)
        self.dtype = dtype or self._native
        self.weight_bytes = {name: sum(map(self._dense_bytes, own)) for name, own in weights.items()}
        self.value_bytes: dict[Value, int] = {}
        self.blocks: list[Block] = []
        self.peaks = [0]  # by step
        self._live_bytes = 0
        self._known = {id(weight.untyped_storage()) for weight in self._weights}
        self._walk()

    def _scaled(self, size_bytes: int, dtype: torch.dtype) -> int:
        return size_bytes // dtype.itemsize * self.dtype.itemsize if dtype == self._native else size_bytes

    def _dense_bytes(self, leaf: Any) -> int:
        return self._scaled(leaf.nbytes, leaf.dtype) if isinstance(leaf, torch.Tensor) else 0

    def _walk(self) -> None:
        def end_step(node: str, results: Sequence[Any]) -> None:
            self.value_bytes.update({(node, i): self._dense_bytes(leaf) for i, leaf in enumerate(results)})
            if node not in self._graph.constant:
                self.peaks.append(self._live_bytes)

        self._track(self._inputs)
        end_step(INPUT, self._inputs)
        with self._fake, self:
            self._walker(self._inputs, self._shapes, end_step)
        self.peaks.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._track(_tensors(result))
        return result

    def _track(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if id(storage) not in self._known:
                size_bytes = self._scaled(storage.nbytes(), tensor.dtype)
                self.blocks.append(Block(size_bytes, len(self.peaks) - 1, len(self._graph.layers)))
                self._known.add(id(storage))
                self._live_bytes += size_bytes
                self.peaks[-1] = max(self.peaks[-1], self._live_bytes)
                weakref.finalize(storage, self._free, id(storage), self.blocks[-1]).atexit = False

    def _free(self, key: int, block: Block) -> None:
        self._known.discard(key)
        self._live_bytes -= block.size_bytes
        block.last = len(self.peaks) - 1

    def saved_bytes(self) -> int:
        """Returns the size of the activations that autograd keeps for the backward pass."""
        saved: dict[int, torch.Tensor] = {}

        def keep(tensor: torch.Tensor) -> None:
            saved[id(tensor.untyped_storage())] = tensor

        for weight in self._weights:  # batch norm refuses gradients for its statistics, which are vectors
            weight.requires_grad_(weight.is_floating_point() and weight.ndim > 1)
        with self._fake, torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            self._walker.walk(self._inputs, self._shapes)
        for weight in self._weights:
            saved.pop(id(weight.untyped_storage()), None)
        return sum(self._scaled(x.untyped_storage().nbytes(), x.dtype) for x in saved.values())
