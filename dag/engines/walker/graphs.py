"""Captures work on a GPU as a CUDA graph, which runs all of its kernels with one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakSet

import torch

from dag.pytorch import private

Forward = Callable[[Sequence[Any]], list[Any]]

# A graph keeps the memory of its run, so none is made while torch holds more than this share of the GPU's.
_MOST_MEMORY = 0.5


@dataclass(eq=False)
class CudaGraph:
    """A captured graph. All graphs of a GPU share their scratch memory, so one must finish before the next is called."""

    graph: Any
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        for slot, leaf in zip(self.inputs, inputs, strict=True):
            slot.copy_(leaf)
        self.graph.replay()
        return [output.clone() for output in self.outputs]


@cache
def _shared(device: int) -> tuple[torch.cuda.Stream, WeakSet[CudaGraph]]:
    """Returns a GPU's graphs and the one stream that they are captured on, which lets them share memory.

    torch hands the same few streams out in turn. The priority takes this one from a set that programs rarely use.
    """
    return torch.cuda.Stream(device, priority=-1), WeakSet()


def capture_graph(run: Forward, slots: list[torch.Tensor]) -> Forward | None:
    """Captures `run` on the current GPU, with `slots` for its inputs. Returns None while memory is short."""
    device = torch.cuda.current_device()
    torch.cuda.empty_cache()
    if torch.cuda.memory_reserved() > _MOST_MEMORY * torch.cuda.get_device_properties(device).total_memory:
        return None
    try:
        return _capture(run, slots, *_shared(device))
    except BaseException:
        _shared.cache_clear()  # torch may never finish with that pool, so later graphs get another
        with suppress(RuntimeError):  # until a capture ends well, older torch refuses to draw random numbers
            _capture(lambda ones: [-ones[0]], [torch.ones(1, device=device)], *_shared(device))
        raise


def _capture(
    run: Forward, slots: list[torch.Tensor], stream: torch.cuda.Stream, others: WeakSet[CudaGraph]
) -> CudaGraph:
    other, graph = next(iter(others), None), torch.cuda.CUDAGraph()
    pool = other.graph.pool() if other else torch.cuda.graph_pool_handle()
    try:
        with torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads may load layers
            try:
                outputs = run(slots)
            finally:
                graph.capture_end()
    except BaseException:
        private.abandon_capture(stream, pool)
        raise
    others.add(captured := CudaGraph(graph, slots, outputs))
    return captured
