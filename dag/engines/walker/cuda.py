"""Runs a part on CUDA: its layers are fused, its batches are padded to a few sizes, and it is replayed as graphs."""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import nn

from dag.bundle.calls import check_shapes
from dag.bundle.reader import Bundle
from dag.devices import device_kind, settle
from dag.engines.walker.fusion import fused
from dag.engines.walker.graphs import Forward, capture_graph
from dag.engines.walker.lookups import CheckedLookups, refuse_strays
from dag.engines.walker.walk import Walker, is_dense
from dag.graph.nodes import Value
from dag.graph.sizes import Shapes
from dag.pytorch.compare import leaf_difference
from dag.pytorch.devices import at_precision
from dag.pytorch.tensors import DTYPES, moved, to_array, to_tensors
from dag.values import is_array
from shared.errors import BadInput, CutlineError, one_line, shortage
from shared.messages import Engine

log = logging.getLogger("cutline")

_MAX_SHAPES = 256  # for each part, both of graphs and of shapes that were seen once
_turn = threading.Lock()  # graphs share their memory, and torch's TF32 setting is the whole process's


def padded_size(rows: int) -> int:
    """Rounds up to the next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, so under a third of a batch is padding."""
    step = 1 << max(rows.bit_length() - 2, 0)
    return -(-rows // step) * step


class GpuPart:
    """A part on CUDA. It captures a graph in the first call of the example's shape, and in the second of any other."""

    def __init__(
        self,
        bundle: Bundle,
        given: Sequence[Value],
        wanted: Sequence[Value],
        layers: Mapping[str, nn.Module],
        shared: MutableMapping[Any, nn.Module],
        device: str,
        precision: str,
        capture: Callable[[Forward, list[torch.Tensor]], Forward | None] = capture_graph,
    ) -> None:
        """Fuses the layers from `given` to `wanted`. `shared` holds the fused layers of the bundle's other parts."""
        graph, layers = fused(bundle.graph, wanted, layers, precision, shared)
        self._walker = Walker(graph, given, wanted, layers, device)
        self._dtypes = [DTYPES.get(bundle.info(value).dtype or "") for value in wanted]
        self._manifest, self._by_row = bundle.manifest, bundle.by_row([*given, *wanted])
        self._name, self._example = bundle.name, tuple(leaf.shape for leaf in bundle.example_inputs())
        self._device, self._precision, self._capture = device, precision, capture
        self._graphs: OrderedDict[Any, Forward] = OrderedDict()
        self._can_capture = True  # layers that read a value on the host cannot be captured at any shape
        self._seen: set[Any] = set()
        self.calls = self.replays = 0

    def engine_for(self, shapes: Shapes) -> Engine:
        return Engine("walker", self._precision)

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        if any(map(is_array, inputs)):
            return list(map(to_array, self(to_tensors(inputs), shapes)))
        padded, count = self._padded(shapes), len(self._walker.wanted)
        inputs = moved(inputs, self._device)
        if padded:
            rows = torch.arange(padded[0][0], device=self._device).clamp(max=shapes[0][0] - 1)
            inputs = [leaf[rows] for leaf in inputs]
        with _turn, torch.cuda.device(self._device) if device_kind(self._device) == "cuda" else nullcontext():
            results = self._run(inputs, padded or shapes)
            settle(self._device)
        refuse_strays(results[count:])
        return [leaf[: shapes[0][0]] if padded else leaf for leaf in results[:count]]

    def _padded(self, shapes: Shapes) -> Shapes | None:
        """Returns the inputs' shapes with a larger batch, if the batch needs padding and the model allows it."""
        if self._by_row and (rows := padded_size(shapes[0][0])) != shapes[0][0]:
            with suppress(BadInput):
                check_shapes(self._manifest, padded := [(rows, *shape[1:]) for shape in shapes])
                return padded
        return None

    def _walk(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        """Runs the layers one by one. After the results come the verdicts on the indices, if any was looked up."""
        with at_precision(self._precision, self._device), CheckedLookups() as lookups:
            results = self._walker(inputs, shapes)
        return [
            leaf.to(dtype).contiguous() if is_dense(leaf) else leaf
            for leaf, dtype in zip(results, self._dtypes, strict=True)
        ] + lookups.verdict()

    def _run(self, inputs: list[Any], shapes: Shapes) -> list[Any]:
        key = (tuple(map(tuple, shapes)), tuple(getattr(leaf, "shape", leaf) for leaf in inputs))
        self.calls += 1
        if graph := self._graphs.get(key):
            self._graphs.move_to_end(key)
            self.replays += 1
            return graph(inputs)
        results = self._walk(inputs, shapes)
        if key not in self._seen and key[0] != self._example:
            self._seen = {key, *self._seen} if len(self._seen) < _MAX_SHAPES else {key}
        elif self._can_capture and all(map(is_dense, (*inputs, *results))):
            self._seen.discard(key)
            self._add_graph(key, inputs, shapes, results)
        return results

    def _add_graph(self, key: Any, inputs: list[Any], shapes: Shapes, expected: list[Any]) -> None:
        """Captures a graph on zeros and checks it on the request, which shows up any value that was baked into it."""
        try:
            # A program may call under inference mode at one time and not at another, and a graph is written to in both.
            with torch.inference_mode(False):
                blanks = [torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device) for leaf in inputs]
                graph = self._capture(lambda slots: self._walk(slots, shapes), blanks)
            if graph is None:
                return
            problem = leaf_difference(expected, graph(inputs))
        except (RuntimeError, CutlineError) as error:
            if shortage(error):  # a later call may find more memory
                return
            problem = one_line(error)
        if problem or graph is None:
            log.info("%s gets no more CUDA graphs, so its layers run one by one: %s", self._name, problem)
            self._can_capture = False
            return
        self._graphs[key] = graph
        if len(self._graphs) > _MAX_SHAPES:
            self._graphs.popitem(last=False)
