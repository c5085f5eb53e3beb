"""How long a call waits for the server. docs/client.md states these figures."""

from __future__ import annotations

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
    """This device's requests under way, which share the link and the server. Its owner guards it."""

    def __init__(self) -> None:
        self.count = 0
        self.wait_s = 0.0  # the sum of their predicted waits
        self._peak_wait_s = self._heard_at = 0.0

    def begin(self, wait_s: float, now: float) -> None:
        if not self.count:
            self.wait_s, self._peak_wait_s, self._heard_at = 0, 0, now
        self.count += 1
        self.wait_s += wait_s
        self._peak_wait_s = max(self._peak_wait_s, self.wait_s)

    def end(self, wait_s: float) -> None:
        self.count -= 1
        self.wait_s -= wait_s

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
        return self.count > 1 and now - self._heard_at > self.wait_s / self.count
