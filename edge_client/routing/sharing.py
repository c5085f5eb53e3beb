"""Planning a stream whose device runs whole frames itself whenever the server has enough to do.

That keeps both machines busy whatever their speeds are just now, where one cut balances them only for the speeds
that it was chosen for.
"""

from __future__ import annotations

import math
from functools import cached_property

from dag.graph.nodes import INPUT
from dag.planning.candidates import Candidate
from dag.planning.planner import Planner
from dag.planning.timing import Conditions, stage_times
from shared.options import LINKS

MAX_IN_FLIGHT = 8  # a stream's frames
_OWN_ENGINES = 1.1  # an inner cut must be this much better than `input`, whose engines both ends have


class SharingPlanner(Planner):
    """For the objective `throughput`, where the device may run the whole model."""

    @cached_property
    def _local_ms(self) -> float:
        return sum(stage_times(self.alone, Conditions(LINKS["lan"])))

    def score(self, candidate: Candidate, now: Conditions) -> float:
        frame_ms, _ = self.pace(candidate, now)
        return frame_ms * (1 if candidate.local or candidate.cut == INPUT else _OWN_ENGINES)

    def pace(self, candidate: Candidate, now: Conditions) -> tuple[float, float]:
        """Milliseconds per frame, and how many requests keep the server busy through a local frame.

        The second is infinite where local frames would only hold the others up.
        """
        sent_ms, times = super().score(candidate, now), stage_times(candidate, now)
        local_ms = self._local_ms * now.device_factor * now.size_factor
        if candidate.local or not sent_ms or not local_ms or math.inf in (sent_ms, local_ms):
            return sent_ms, math.inf
        idle_share = 1 - (times[0] + times[1]) / sent_ms
        backlog = math.ceil((local_ms + sum(times)) / sent_ms - 0.5)
        # Answers leave in order, so each frame keeps its place in flight until the slower kind is done.
        stay_ms = max(backlog * sent_ms, sum(times)) + local_ms
        shared_ms = max(1 / (1 / sent_ms + idle_share / local_ms), stay_ms / MAX_IN_FLIGHT)
        return (shared_ms, backlog) if shared_ms < 0.95 * sent_ms else (sent_ms, math.inf)
