"""Watching how well real inputs compress, which may be far better or worse than the bundle's example did."""

from __future__ import annotations

import threading
import time
from typing import Any

from dag.bundle.reader import Bundle
from dag.planning.costs import Payload, input_payloads
from dag.values import to_array
from edge_client.heads.base import Call
from edge_client.routing.router import Router

_EVERY_S, _SHARE = 3.0, 0.005  # or less often, to stay within this share of the device's time


class InputSampler:
    """The first call is measured at once, since its plan depends on it. Later ones are left for the upkeep."""

    def __init__(self, router: Router, bundle: Bundle | None) -> None:
        self._router, self._bundle = router, bundle if router.setup.adaptive else None
        self._first = threading.Lock()  # taken once, and never released
        self._due_at = float("inf")
        self._sample: list[Any] | None = None

    def notice(self, call: Call, at_once: bool = True) -> None:
        is_first = self._first.acquire(blocking=False)
        if is_first and at_once:
            self._learn(list(map(to_array, call.leaves)), weight=0)
        elif is_first or time.monotonic() > self._due_at:
            self._sample, self._due_at = list(map(to_array, call.leaves)), float("inf")

    def catch_up(self) -> None:
        leaves, self._sample = self._sample, None
        if leaves is not None:
            self._learn(leaves, weight=0.3)

    def _learn(self, leaves: list[Any], weight: float) -> None:
        """Move each input's packed sizes `weight` of the way to these. A change of kind is taken whole."""
        if self._bundle is None:
            return
        costs, changed, started = self._router.costs, {}, time.monotonic()
        self._due_at = started + _EVERY_S
        for value, seen in input_payloads(costs, self._bundle, [leaves]).items():
            old, packed = costs.payloads[value].packed_bytes, seen.packed_bytes
            ratios = [packed[codec] / max(old[codec], 1) for codec in packed.keys() & old.keys()]
            if packed.keys() != old.keys() or any(not 0.5 < ratio < 2 for ratio in ratios):
                changed[value] = seen
            elif any(abs(ratio - 1) * weight > 0.05 for ratio in ratios):
                blended = {codec: size + weight * (packed[codec] - size) for codec, size in old.items()}
                changed[value] = Payload(seen.size_bytes, blended, True)
        if changed:
            self._router.learn_payloads(changed)
        self._due_at = started + max(_EVERY_S, (time.monotonic() - started) / _SHARE)
