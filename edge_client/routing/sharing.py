"""Planning a stream whose device runs whole frames itself whenever the server has enough to do.

That keeps both machines busy whatever their speeds are just now, where one cut balances them only for the speeds
that it was chosen for.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.plan import Plan
from dag.planning.planner import Planner
from dag.planning.timing import Conditions, plan_times

MAX_IN_FLIGHT = 8  # a stream's frames; twice as many while they are still packets
_OWN_ENGINES = 1.1  # an inner cut must be this much better than `input`, whose engines both ends have


def most_in_flight(now: Conditions) -> int:
    return MAX_IN_FLIGHT * (2 if now.source else 1)


class Pace(NamedTuple):
    frame_ms: float
    # How many requests keep the server busy through a local frame. Infinite where those would only hold the others up.
    backlog: float = math.inf


class SharingPlanner(Planner):
    """For the objective `throughput`, where the device may run the whole model."""

    def score(self, plan: Plan, now: Conditions) -> float:
        return self.pace(plan, now).frame_ms * (1 if plan.first.cut in (INPUT, OUTPUT) else _OWN_ENGINES)

    def pace(self, plan: Plan, now: Conditions) -> Pace:
        sent_ms, times = super().score(plan, now), plan_times(plan, now)
        if plan.first.local:  # `alone` is chosen by these scores
            return Pace(sent_ms)
        local_ms = self.alone_ms * now.device_factor * now.size_factor
        local_ms += now.source.device_ms * now.device_factor if now.source else 0
        if not sent_ms or not local_ms or math.inf in (sent_ms, local_ms):
            return Pace(sent_ms)
        idle_share = 1 - times.busy_ms / sent_ms
        backlog = math.ceil((local_ms + times.total_ms) / sent_ms - 0.5)
        # Answers leave in order, so each frame keeps its place in flight until the slower kind is done.
        stay_ms = max(backlog * sent_ms, times.total_ms) + local_ms
        shared_ms = max(1 / (1 / sent_ms + idle_share / local_ms), stay_ms / most_in_flight(now))
        # With a video, a local frame also holds up the packets of the next ones, so a small gain turns into a loss.
        return (
            Pace(shared_ms, backlog)
            if shared_ms < (0.75 if now.source else 0.95) * sent_ms
            else Pace(sent_ms)
        )
