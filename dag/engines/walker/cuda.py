"""The CUDA path: a channels-last walker at a chosen precision, replayed as CUDA graphs."""

from __future__ import annotations

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from dag.engines.walker.lookups import CheckedLookups, refuse_strays
from dag.engines.walker.walk import Walker, is_dense
from dag.graph.sizes import Shapes
from dag.pytorch import private
from dag.pytorch.compare import leaf_difference
from dag.pytorch.devices import at_precision
from shared.errors import CutlineError, LayerFailed, one_line
from shared.messages import Engine

log = logging.getLogger("cutline")

_MAX_GRAPHS = 4  # per cut; each holds its own activations
_MAX_SHAPES = 256
_CAPTURE_AFTER = 3  # calls with one shape, which also let cuDNN settle before the capture
_COOL_OFF = 200  # calls before an evicted shape is captured again; batch sizes alone outnumber the graphs
_STREAMS = 32  # torch hands out this many in turn

Forward = Callable[[Sequence[Any]], list[Any]]


@dataclass
class _Captured:
    graph: Any
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        for slot, leaf in zip(self.inputs, inputs, strict=True):
            slot.copy_(leaf, non_blocking=True)
        self.graph.replay()
        return [output.clone() for output in self.outputs]


# Graphs captured on one stream share a cuBLAS workspace, and destroying one frees it under the others.
_streams: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def capture_graph(run: Forward, inputs: Sequence[Any]) -> Forward | None:
    """None while every stream has a graph."""
    taken = {stream.cuda_stream for stream in _streams.values()}
    offered = (torch.cuda.Stream() for _ in range(_STREAMS))
    if (stream := next((one for one in offered if one.cuda_stream not in taken), None)) is None:
        return None
    slots, graph, pool = (
        [leaf.clone() for leaf in inputs],
        torch.cuda.CUDAGraph(),
        torch.cuda.graph_pool_handle(),
    )
    try:
        with (
            torch.cuda.stream(
                torch.cuda.current_stream()
            ),  # a failed capture does not restore the stream itself
            torch.cuda.graph(
                graph, pool, stream, capture_error_mode="thread_local"
            ),  # others may load layers
        ):
            outputs = run(slots)
    except BaseException:
        private.abandon_capture(stream, pool)
        raise
    _streams[graph] = stream
    return _Captured(graph, slots, outputs)


class GpuTail:
    """Only one thread at a time may use the GPU through these."""

    def __init__(
        self,
        walker: Walker,
        device: torch.device | str,
        precision: str,
        capture: Callable[[Forward, Sequence[Any]], Forward | None] = capture_graph,
    ) -> None:
        self._walker, self._device, self._precision, self._capture = walker, device, precision, capture
        self._graphs: OrderedDict[Any, Forward] = OrderedDict()
        self._calls: dict[Any, float] = {}  # by shapes; minus infinity once a capture has failed
        for layer in walker.layers:
            for module in layer.modules():
                # Layers are shared between cuts, and a weight that a graph points to must never move again.
                if isinstance(module, torch.nn.Conv2d) and not module.weight.is_contiguous(
                    memory_format=torch.channels_last
                ):
                    module.to(memory_format=torch.channels_last)

    def engine_for(self, shapes: Shapes) -> Engine:
        return Engine("walker", self._precision)

    def _walk(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        """The results, and after them whether an index was out of range, if any was looked up."""
        with at_precision(self._precision, self._device), CheckedLookups() as lookups:
            results = self._walker(inputs, shapes)
        return [leaf.contiguous() if is_dense(leaf) else leaf for leaf in results] + lookups.verdict()

    def _place(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        is_map = leaf.ndim == 4 and leaf.is_floating_point() and is_dense(leaf)
        return leaf.to(self._device, memory_format=torch.channels_last if is_map else torch.preserve_format)

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        results, count = self._run(inputs, shapes), len(self._walker.wanted)
        refuse_strays(results[count:])
        return results[:count]

    def warm_up(self, inputs: Sequence[Any], shapes: Shapes) -> None:
        """Loads the kernels, and captures the graph for these shapes."""
        with suppress(LayerFailed):
            for _ in range(_CAPTURE_AFTER):
                self._run(inputs, shapes)

    def _run(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        inputs = [self._place(leaf) for leaf in inputs]
        key = (tuple(map(tuple, shapes)), tuple(getattr(leaf, "shape", leaf) for leaf in inputs))
        if key in self._graphs:
            self._graphs.move_to_end(key)
            return self._graphs[key](inputs)
        results = self._walk(inputs, shapes)
        if len(self._calls) >= _MAX_SHAPES:
            self._calls.clear()
        self._calls[key] = self._calls.get(key, 0) + 1
        if self._calls[key] >= _CAPTURE_AFTER:
            self._calls[key] = self._add_graph(key, inputs, shapes, results)
        return results

    def _add_graph(self, key: Any, inputs: list[Any], shapes: Shapes, expected: list[Any]) -> float:
        """Captured on zeros and checked on the request, so that a value baked into the graph shows.

        Returns where the count of these shapes' calls starts again.
        """
        if not all(isinstance(leaf, torch.Tensor) for leaf in (*inputs, *expected)):
            return -math.inf
        try:
            graph = self._capture(
                lambda slots: self._walk(slots, shapes),
                [torch.zeros_like(t) for t in inputs],
            )
            if graph is None:
                return -_COOL_OFF
            problem = leaf_difference(expected, graph(inputs))
        except (RuntimeError, CutlineError) as error:
            problem = one_line(error)
        if problem or graph is None:
            log.info("No CUDA graph for the shapes %s, so the walker runs them: %s", key[0], problem)
            return -math.inf
        self._graphs[key] = graph
        if len(self._graphs) > _MAX_GRAPHS:
            self._calls[self._graphs.popitem(last=False)[0]] = -_COOL_OFF
        return 0
