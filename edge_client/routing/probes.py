"""How much the device may spend on watching a link that its calls do not use."""

from __future__ import annotations

import math

BUDGET_BYTES_PER_S = 8_000
PING, PROBE = 0, 10_000  # the bodies' sizes in bytes
_HEADER_BYTES = 500  # a generous figure for one request and its reply
PROBE_EVERY_S = (PROBE + 2 * _HEADER_BYTES) / BUDGET_BYTES_PER_S


class ProbeBudget:
    def __init__(self) -> None:
        self.spent_at = self._paid_at = -math.inf

    def spend(self, size_bytes: int, now: float) -> None:
        self.spent_at = now
        self._paid_at = max(self._paid_at, now) + (size_bytes + _HEADER_BYTES) / BUDGET_BYTES_PER_S

    def is_paid(self, now: float) -> bool:
        return now >= self._paid_at
