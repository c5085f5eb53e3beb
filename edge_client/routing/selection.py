"""The plan for one use of the model, and when it gives way to another."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from dag.planning.candidates import Candidate
from dag.planning.planner import Conditions, Planner

MARGIN = 0.9  # a new plan must cost less than this share of the current one, so that ties do not flap
_DRIFT, _SEARCH_EVERY_S = 1.05, 1.0  # search again once an estimate has moved this much, but not sooner

Test = Callable[[Candidate], bool]


@dataclass
class Selection:
    """Its owner guards it."""

    planner: Planner
    current: Candidate
    wanted: Candidate | None = None  # better, but not ready yet
    used: bool = True  # since the last search; a plan that nobody follows is not worth engines
    searched_for: tuple[float, ...] = ()
    searched_at: float = -math.inf

    def best(self, now: Conditions, passes: Test) -> Candidate | None:
        known = (self.current, *filter(None, [self.wanted]), *self.planner.allowed)
        return min(filter(passes, known), key=lambda one: self.planner.score(one, now), default=None)

    def beats_current(self, other: Candidate, now: Conditions, suits: Test, margin: float = MARGIN) -> bool:
        score = self.planner.score
        return not suits(self.current) or score(other, now) < margin * score(self.current, now)

    def update(self, now: Conditions, is_ready: Test, suits: Test) -> None:
        """Move to the best of the few plans that are ready, which is quick enough to do before every call."""
        ready = self.best(now, lambda one: is_ready(one) and suits(one))
        if ready and self.beats_current(ready, now, suits):
            self.current, self.searched_for = ready, ()
        if self.wanted and is_ready(self.wanted):
            self.wanted = None

    def begin_search(self, now: Conditions, margin: float, time_s: float) -> bool:
        """Whether a search could find anything new. If so, it counts as made."""
        if not self.used or time_s < self.searched_at + _SEARCH_EVERY_S:
            return False
        link, self.used = now.link, False
        delay_ms = link.rtt_ms + now.queue_ms + 5
        factors = now.device_factor, now.server_factor, now.size_factor
        state = (link.bandwidth_mbps, link.downlink_mbps or 1, delay_ms, *factors, margin)
        pairs = zip(self.searched_for, state, strict=False)
        if self.searched_for and all(old / _DRIFT < new < old * _DRIFT for old, new in pairs):
            return False
        self.searched_for, self.searched_at = state, time_s
        return True
