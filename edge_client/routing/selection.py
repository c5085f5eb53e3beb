"""The plan for one use of the model, and when it gives way to another."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from dag.planning.plan import Plan
from dag.planning.planner import Planner, Test
from dag.planning.timing import Conditions
from shared.options import Link

MARGIN = 0.9  # a new plan must cost less than this share of the current one, so that ties do not flap
# Planning takes a slow device as long as a call, and a link's estimates never rest. So the further they have moved,
# the more is done: a call compares the few contenders after a jump, and all plans that are ready after a leap.
_DRIFT, _JUMP, _LEAP = 1.05, 1.25, 2.0
_SEARCH_EVERY_S, _AFTER_DRIFT_S = 1.0, 5.0  # the least time between searches, after a leap and without one

State = tuple[float, ...]


def _state(now: Conditions) -> State:
    link, factors = now.link, (now.device_factor, now.server_factor, now.size_factor)
    source = (now.source.size_bytes + 2000, now.source.device_ms + 2) if now.source else (1, 1)
    return (
        *source,
        link.bandwidth_mbps,
        link.downlink_mbps or 1,
        link.rtt_ms + now.queue_ms + 5,
        now.rows,
        *factors,
    )


def _is_like(old: State, new: State, drift: float) -> bool:
    return bool(old) and all(a / drift < b < a * drift for a, b in zip(old, new, strict=True))


@dataclass
class Selection:
    """Its owner guards it."""

    planner: Planner
    current: Plan
    wanted: Plan | None = None  # better, but not ready yet
    used: bool = True  # since the last search; a plan that nobody follows is not worth engines
    searched_for: State = ()
    searched_at: float = -math.inf
    compared_for: State = ()
    contenders: tuple[Plan, ...] = ()  # the best that was ready then, for each cut and codec
    remote_for: State = ()
    best_remote: Plan | None = None  # that uses the server, on an ideal link

    def _ranked(self, now: Conditions, passes: Test) -> list[Plan]:
        known = (*filter(passes, filter(None, [self.current, self.wanted])), *self.planner.plans(now, passes))
        return sorted(known, key=lambda one: self.planner.score(one, now))

    def best(self, now: Conditions, passes: Test) -> Plan | None:
        return next(iter(self._ranked(now, passes)), None)

    def beats_current(self, other: Plan, now: Conditions, suits: Test, margin: float = MARGIN) -> bool:
        score = self.planner.score
        return not suits(self.current) or score(other, now) < margin * score(self.current, now)

    def could_use_server(self, now: Conditions) -> bool:
        """Whether any link with this round trip would beat running locally; if not, probing it is waste."""
        if not all(one.local for one in self.current.passes):
            return True
        ideal = replace(now, link=Link(bandwidth_mbps=1e4, rtt_ms=now.link.rtt_ms), server_factor=1)
        score, planner = partial(self.planner.score, now=ideal), self.planner
        if not _is_like(self.remote_for, state := _state(ideal), _LEAP):
            remote = (one for one in (*planner.allowed, *planner.drafts) if not one.first.local)
            self.remote_for, self.best_remote = state, min(remote, key=score, default=None)
        return self.best_remote is not None and score(self.best_remote) < MARGIN * score(self.current)

    def is_settled(self, now: Conditions, is_ready: Test, suits: Test) -> bool:
        """Whether `update` would find nothing new, which spares most calls its work."""
        if (self.wanted and is_ready(self.wanted)) or not suits(self.current):
            return False
        if _is_like(self.compared_for, state := _state(now), _JUMP):
            return True
        score = partial(self.planner.score, now=now)
        return _is_like(self.compared_for, state, _LEAP) and MARGIN * score(self.current) <= min(
            map(score, self.contenders), default=0
        )

    def update(self, now: Conditions, is_ready: Test, suits: Test) -> None:
        """Move to the best of the few plans that are ready."""
        ready, self.compared_for = self._ranked(now, lambda one: is_ready(one) and suits(one)), _state(now)
        self.contenders = tuple({(one.first.cut, one.first.codec): one for one in reversed(ready)}.values())
        if ready and self.beats_current(ready[0], now, suits):
            self.current, self.searched_for = ready[0], ()
        if self.wanted and is_ready(self.wanted):
            self.wanted = None

    def begin_search(self, now: Conditions, margin: float, time_s: float) -> bool:
        """Whether a search could find anything new. If so, it counts as made."""
        if not self.used or time_s < self.searched_at + _SEARCH_EVERY_S:
            return False
        self.used, state = False, (*_state(now), margin)
        is_soon = time_s < self.searched_at + _AFTER_DRIFT_S and self.searched_for[-1:] == (margin,)
        if _is_like(self.searched_for, state, _LEAP if is_soon else _DRIFT):
            return False
        self.searched_for, self.searched_at = state, time_s
        return True
