"""How long a call waits for the server."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple


class Allowance(NamedTuple):
    """The time that a request is allowed: a multiple of its predicted wait, and some slack."""

    factor: float
    slack_s: float

    def seconds(self, wait_s: float) -> float:
        return self.factor * wait_s + self.slack_s


# Short where the planner chose the server only to save time, and long where missing the deadline means
# overruling the caller or failing the call.
PLANNED = Allowance(2, 0.2)
PINNED = Allowance(3, 1.0)
NO_FALLBACK = Allowance(10, 10.0)


@dataclass(eq=False)
class Request:
    sent_at: float
    wait_s: float  # as predicted, if it had the link and the server to itself
    crowd_s: float = 0  # the most that it and the others under way with it were predicted to take together
    others: int = 0  # the most other requests that were under way with it


class Traffic:
    """This device's requests under way to one server, which share the link. Any thread may use it, with no lock."""

    def __init__(self) -> None:
        self.requests: set[Request] = set()
        self.heard_at = self.answered_at = -math.inf  # the last reply of any kind, and the last to a call
        self.uploaded_at = -math.inf  # when the link is expected to have carried them all

    @contextmanager
    def request(self, wait_s: float, now_s: float, upload_s: float = 0) -> Iterator[Request]:
        """Counts a request as under way for as long as the block runs."""
        self.uploaded_at = (max(self.uploaded_at, now_s) if self.requests else now_s) + upload_s
        self.requests.add(request := Request(now_s, wait_s))
        crowd = tuple(self.requests)
        crowd_s = sum(one.wait_s for one in crowd)
        for one in crowd:
            one.crowd_s, one.others = max(one.crowd_s, crowd_s), max(one.others, len(crowd) - 1)
        try:
            yield request
        finally:
            self.requests.discard(request)

    def left_s(
        self,
        request: Request,
        allowance: Allowance,
        in_stream: bool,
        now_s: float,
        ping: Callable[[], object],
    ) -> float:
        """Returns how much longer a request may wait. It may wait longer while the server is still heard from.

        Only a ping can tell a link that these requests have filled from a dead one. A stream skips no frame, so it
        would rather wait for a busy link than bring all that it has in flight to the device.
        """
        silent_s, allowed_s = now_s - max(request.sent_at, self.heard_at), allowance.seconds(request.wait_s)
        if request.others and silent_s > allowed_s / 3:
            ping()
        longest = NO_FALLBACK if in_stream and request.others else allowance
        return min(allowed_s - silent_s, request.sent_at + longest.seconds(request.crowd_s) - now_s)
