"""What a session may choose from: the caller's options, the device's memory, and the size that the server accepts."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from dag.bundle.reader import Bundle
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.graph.sizes import evaluate
from dag.planning.costs import Costs, Payload, bundle_costs
from dag.planning.passes import head_memory
from dag.planning.plan import Pass, Plan
from edge_client.adapt.estimates import ALIKE
from edge_client.adapt.records import Size
from shared.arrays import STORAGE
from shared.calibration import FLOAT32
from shared.codecs import SOURCE, Codec, Fitted
from shared.errors import NoPlan
from shared.options import Goal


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
        """Whether a plan fits. A draft's head counts at its float32 size, beside the layers for its redo or a fallback."""
        heads = {one.precisions.device: one.cut for one in plan.passes} | (
            {FLOAT32: OUTPUT} if with_tail else {}
        )
        return sum(self.need_mb(cut, size) for cut in heads.values()) <= self.max_memory_mb


class RequestLimit(NamedTuple):
    """The sizes of request that the server has refused. Its limit may be on the bytes as sent or as decoded."""

    sent_bytes: float = math.inf
    raw_bytes: float = math.inf
    why: str = ""
    takes_fits: bool = True  # not once the server has another calibration than the device

    def after(self, refused: Pass, size: Size, sent_bytes: int, why: str) -> RequestLimit:
        is_source = size.source and refused.codec is SOURCE
        raw_bytes = math.inf if is_source else refused.up.raw_bytes * size.factor
        sent_limit = min(self.sent_bytes, sent_bytes / ALIKE)
        return self._replace(sent_bytes=sent_limit, raw_bytes=min(self.raw_bytes, raw_bytes), why=why)

    def admits(self, plan: Plan, size: Size) -> bool:
        for one in (one for one in plan.passes if self.why and not one.local):
            if isinstance(one.codec, Fitted) and not self.takes_fits:
                return False
            is_source = size.source and one.codec is SOURCE
            sent_bytes = (
                size.source.size_bytes if size.source and is_source else one.up.size_bytes * size.factor
            )
            if sent_bytes >= self.sent_bytes or one.up.raw_bytes * size.factor >= self.raw_bytes:
                return False
        return True


class Setup(NamedTuple):
    """The caller's limits on plans. `cut` and `codec` each fix a part of the choice, and `fixed` fixes the whole plan."""

    goal: Goal
    cut: Cut | None = None
    codec: Codec | None = None
    can_finish: bool = True  # whether the device may run the whole model, on an input like the example
    memory: MemoryLimit | None = None
    fixed: Plan | None = None
    has_peers: bool = False  # other servers that it is compared with

    @property
    def adaptive(self) -> bool:
        has_choice = self.cut is None or (self.codec is None and not self.cut.local)
        return self.fixed is None and (has_choice or self.goal.min_agreement is not None)

    @property
    def watches_link(self) -> bool:
        return self.adaptive or self.has_peers

    def can_finish_for(self, size: Size) -> bool:
        return self.can_finish and (self.memory is None or self.memory.fits(OUTPUT, size))

    def fits(self, plan: Plan, size: Size) -> bool:
        return self.memory is None or self.memory.holds(plan, size, self.can_finish_for(size))
