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
from edge_client.adapt.route import MARGIN

MAX_IN_FLIGHT = 8  # a stream's frames; twice as many while they are still packets


def most_in_flight(now: Conditions) -> int:
    return MAX_IN_FLIGHT * (2 if now.source else 1)


def frames_in_flight(plan: Plan, now: Conditions, is_live: bool, is_shared: bool) -> int:
    """How many of a stream's frames keep its slowest stage busy. A live one would grow stale in the server's queue."""
    times = plan_times(plan, now)
    # A keyframe takes the link for many frames' time.
    if is_shared or (now.source and not is_live and now.queue_ms < times.server_ms):
        return most_in_flight(now)
    stages = math.ceil(MARGIN * times.total_ms / times.slowest_ms) if times.slowest_ms else 1
    has_spare = not is_live or times.server_ms + times.queue_ms < times.slowest_ms
    return min(stages + has_spare, most_in_flight(now))


class Pace(NamedTuple):
    frame_ms: float
    # How many requests keep the server busy through a local frame. Infinite where those would only hold the others up.
    backlog: float = math.inf


class SharingPlanner(Planner):
    """Plans for throughput where the device may run whole frames beside those that it sends."""

    def score(self, plan: Plan, now: Conditions) -> float:
        # An inner cut must be clearly better than `input`, whose engines both ends have.
        return self.pace(plan, now).frame_ms / (1 if plan.first.cut in (INPUT, OUTPUT) else MARGIN)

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
        # A video's packets are sent even for the frames that the device runs, and wait for those, so it must gain more.
        if now.source:
            shared_ms = max(shared_ms, times.upload_ms) / MARGIN**2
        return Pace(shared_ms, backlog) if shared_ms < MARGIN * sent_ms else Pace(sent_ms)
