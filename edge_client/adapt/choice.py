"""Holds the plan in use for one server and one kind of call, and decides when another plan replaces it."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from dag.planning.plan import Plan
from dag.planning.planner import Planner, Test
from dag.planning.timing import Conditions
from edge_client.adapt.estimates import is_like
from edge_client.adapt.route import MARGIN, cheapest
from shared.options import LINKS

HORIZON_S = 10.0  # a gain is expected to last this long, plus as long as it has lasted already


class Challenger:
    """Tracks which plan or server is cheaper than the present one, and for how long it has been."""

    def __init__(self) -> None:
        self._key: Hashable = None
        self._since_s = 0.0

    def pays(self, key: Hashable, cost: float, present_cost: float, switching_s: float) -> bool:
        """Returns whether a switch to `key` would soon save more time than the switch takes."""
        gain, now_s = MARGIN - cost / present_cost if cost < present_cost else 0, time.perf_counter()
        if key != self._key or gain <= 0:
            self._key, self._since_s = key, now_s
        return gain * (HORIZON_S + now_s - self._since_s) > switching_s


def _state(now: Conditions) -> list[float]:
    """Returns the figures that a plan's cost depends on, with constants added so that tiny ones count for little."""
    link, source = now.link, now.source
    coding = [source.size_bytes + 2000, source.device_ms + 2] if source else [1, 1]
    machines = [now.device_factor, now.server_factor, now.size_factor, now.rows]
    return [link.bandwidth_mbps, link.downlink_mbps or 1, link.rtt_ms + now.queue_ms + 5, *machines, *coding]


class Choice:
    """The plan in use, and a short list of others that are ready. A search of every plan is too slow for each step."""

    def __init__(self, planner: Planner, plan: Plan) -> None:
        self.planner, self.plan = planner, plan
        self.best = plan  # at the last search, whether or not it has its engines
        self.ready: tuple[Plan, ...] = ()  # the best that has them, for each cut, codec and kind of redo
        self.exact: tuple[Plan, ...] = ()  # all the exact ones that have them
        self.saving = 0.0  # the share of the best exact plan's cost that `plan` saves
        self.challenger = Challenger()
        self.could_use_server = True  # over some link with this round trip; if not, probing it is waste
        self.listed_for: Hashable = None  # the engines that there were when the short list was made
        self._searched_for: list[float] = []

    def has_moved(self, now: Conditions) -> bool:
        return not is_like(self._searched_for, _state(now))

    def search(self, now: Conditions, suits: Test) -> None:
        """Finds the best of all plans, and whether any link could make the server worth using."""
        planner, self._searched_for = self.planner, _state(now)
        self.best = planner.best(now)
        if not suits(self.best):
            self.best = min(planner.plans(now, suits), key=partial(planner.score, now=now), default=self.best)
        ideal = replace(
            now, link=LINKS["lan"].model_copy(update={"rtt_ms": now.link.rtt_ms}), server_factor=1
        )
        bound = MARGIN * planner.score(self.best, ideal)
        remote = (one for one in (*planner.allowed, *planner.drafts) if not one.first.local)
        self.could_use_server = not all(one.local for one in self.best.passes) or any(
            planner.score(one, ideal) < bound for one in remote
        )

    def list_ready(self, now: Conditions, is_ready: Test) -> None:
        plans = [*filter(is_ready, [self.best]), *self.planner.plans(now, is_ready)]
        plans.sort(key=partial(self.planner.score, now=now), reverse=True)
        kinds = {
            (one.first.cut, one.first.codec, one.passes[-1].cut, not one.first.trial): one for one in plans
        }
        self.ready = tuple(kinds.values())
        self.exact = tuple(filter(is_ready, self.planner.exact))

    def switch(self, now: Conditions, suits: Test) -> None:
        """Moves to the best plan that is ready. That takes no time, so any clear gain pays."""
        self.plan = cheapest(filter(suits, (self.plan, *self.ready)), self.plan, self.planner, now)
        if self.plan.first.trial and (
            exact := min((self.planner.score(one, now) for one in self.exact), default=0)
        ):
            self.saving = 1 - self.planner.score(self.plan, now) / exact
        else:
            self.saving = 0
