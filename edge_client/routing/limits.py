"""The limits that depend on a call's size: the device's memory, and what the server or a proxy will accept."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial

from dag.bundle.reader import Bundle
from dag.graph.nodes import INPUT, OUTPUT
from dag.graph.sizes import evaluate
from dag.planning.costs import Costs, Payload, bundle_costs
from dag.planning.passes import head_memory
from dag.planning.plan import Pass, Plan
from edge_client.routing.records import Size
from shared.arrays import STORAGE
from shared.calibration import FLOAT32
from shared.codecs import SOURCE
from shared.errors import NoPlan

_PREDICTION_ERROR = 1.2  # a request may be this much larger than predicted


def _costs_at(bundle: Bundle, size: Size) -> tuple[Costs, dict[str, float]]:
    """The bundle's costs with each value at this size, and the memory that each prefix then needs."""
    costs, payloads = bundle_costs(bundle), {}
    for value in costs.payloads:
        info = bundle.info(value)
        if size.shapes and info.dtype and None not in info.shape:
            count = math.prod(evaluate(axis, size.shapes) for axis in info.shape)
            payloads[value] = Payload(count * STORAGE[info.dtype].itemsize)
        else:
            payloads[value] = Payload(info.size_bytes * size.factor)
    costs, layers = replace(costs, payloads=payloads), bundle.graph.layers
    needs = list(head_memory(costs, layers))
    return costs, {**dict(zip([INPUT, *layers], needs, strict=True)), OUTPUT: needs[-1]}


class MemoryLimit:
    def __init__(self, bundle: Bundle, max_memory_mb: float) -> None:
        self._bundle, self.max_memory_mb = bundle, max_memory_mb
        self._at = lru_cache(32)(partial(_costs_at, bundle))

    def need_mb(self, cut: str, size: Size) -> float:
        costs, needs = self._at(Size(size.factor, size.shapes))
        if cut not in needs:
            head = self._bundle.cut(cut).device
            *_, needs[cut] = head_memory(costs, [layer for layer in costs.graph.layers if layer in head])
        return needs[cut] / 1e6

    def fits(self, cut: str, size: Size) -> bool:
        return self.need_mb(cut, size) <= self.max_memory_mb

    def refusal(self, cuts: Iterable[str], size: Size) -> NoPlan:
        need_mb, cut = min((self.need_mb(cut, size), cut) for cut in cuts)
        return NoPlan(
            f"No plan fits within max_memory_mb={self.max_memory_mb} for inputs of the shapes {list(size.shapes)}. "
            f"The nearest, the cut {cut!r}, needs {need_mb:.2f} MB on the device. Send a smaller batch."
        )

    def holds(self, plan: Plan, size: Size, with_tail: bool) -> bool:
        """A draft's head is counted at its float32 size, on top of the float32 layers for its redo or a fallback."""
        heads = {one.precisions.device: one.cut for one in plan.passes} | (
            {FLOAT32: OUTPUT} if with_tail else {}
        )
        return sum(self.need_mb(cut, size) for cut in heads.values()) <= self.max_memory_mb


class RequestLimit:
    """Learnt from refusals. A limit may be on a request's bytes as sent or as decoded, so both are avoided."""

    def __init__(self) -> None:
        self.why = ""
        self._sent_bytes = self._raw_bytes = math.inf

    def learn(self, refused: Pass, size: Size, sent_bytes: int, why: str) -> None:
        self._sent_bytes = min(self._sent_bytes, sent_bytes / _PREDICTION_ERROR)
        if not (size.source and refused.codec is SOURCE):
            self._raw_bytes = min(self._raw_bytes, refused.up.raw_bytes * size.factor)
        self.why = why

    def admits(self, one: Pass, size: Size) -> bool:
        sent_bytes, raw_bytes = one.up.size_bytes * size.factor, one.up.raw_bytes * size.factor
        if size.source and one.codec is SOURCE:
            sent_bytes = size.source.size_bytes
        return one.local or (sent_bytes < self._sent_bytes and raw_bytes < self._raw_bytes)
