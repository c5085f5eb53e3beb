"""How long a call waits for the server. docs/client.md states these figures."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Allowance(NamedTuple):
    factor: float
    slack_s: float

    def seconds(self, wait_s: float) -> float:
        return self.factor * wait_s + self.slack_s


# Short where the planner chose the server only to save time, and long where missing the deadline means
# overruling the caller or failing the call.
PLANNED = Allowance(2, 0.2)
PINNED = Allowance(3, 1.0)
NO_FALLBACK = Allowance(10, 10.0)


class Traffic:
    """This device's requests under way, which share the link and the server. Safe to use from several threads."""

    def __init__(self) -> None:
        self.wait_s = 0.0  # the sum of their predicted waits
        self._lock, self._count = threading.Lock(), 0
        self._peak_wait_s = self._heard_at = 0.0

    @contextmanager
    def request(self, wait_s: float, now: float) -> Iterator[None]:
        with self._lock:
            if not self._count:
                self.wait_s, self._peak_wait_s, self._heard_at = 0, 0, now
            self._count, self.wait_s = self._count + 1, self.wait_s + wait_s
            self._peak_wait_s = max(self._peak_wait_s, self.wait_s)
        try:
            yield
        finally:
            with self._lock:
                self._count, self.wait_s = self._count - 1, self.wait_s - wait_s

    def heard(self, now: float) -> None:
        self._heard_at = now

    def deadline(self, allowance: Allowance, sent_at: float, wait_s: float) -> float:
        """A request gets its own allowance of silence. While the server is heard from, it gets that of them all."""
        return min(
            max(sent_at, self._heard_at) + allowance.seconds(wait_s),
            sent_at + allowance.seconds(self._peak_wait_s),
        )

    def is_overdue(self, now: float) -> bool:
        """Whether only a ping can tell a crowded link from a dead one."""
        with self._lock:
            return self._count > 1 and now - self._heard_at > self.wait_s / self._count
