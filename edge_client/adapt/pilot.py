"""Deciding each call's route from the estimates. It does no I/O: the scout has it search, and makes new routes ready."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from dag.graph.cuts import Cut
from dag.graph.nodes import OUTPUT, Value
from dag.planning.candidates import Candidate
from dag.planning.costs import Costs, Payload
from dag.planning.planner import Conditions, Planner, slowest_stage_ms, stage_times
from edge_client.adapt.estimates import Estimates
from edge_client.adapt.sharing import SharingPlanner
from edge_client.exchange import Exchange
from edge_client.runners.base import Runner
from edge_client.stream import MAX_IN_FLIGHT
from shared.errors import CutlineError, DeadlineExceeded, Unavailable
from shared.options import Goal, Link

_MARGIN = 0.9  # a new plan must cost less than this share of the current one, so that ties do not flap
# Making engines takes time from the calls at both ends. For this many times as long as that took, only a
# plan that costs less than this share is worth more of them.
_PAYBACK, _EARLY_MARGIN = 20, 0.7
_DRIFT, _SEARCH_EVERY_S = 1.05, 1.0  # search again once an estimate has moved this much, but not sooner
_RESTS_S = (0, 0.5, 1, 2, 4)  # by the number of calls in a row that failed
_TIMED_MS = 2.0  # a shorter run says nothing about a machine's speed

Use = Literal["call", "stream", "latest"]  # the last is a stream that skips stale frames


@dataclass(frozen=True)
class Route:
    cut: Cut
    candidate: Candidate


@dataclass
class _Course:
    """The plan for one use."""

    planner: Planner
    route: Route | None = None
    wanted: Route | None = None  # better, but not ready yet
    searched_for: tuple[float, ...] = ()
    searched_at: float = -math.inf
    used: bool = True  # since the last search; a plan that nobody follows is not worth engines


class Pilot:
    def __init__(
        self, runner: Runner, costs: Costs, goal: Goal, cut: Cut | None, codec: str, can_finish: bool
    ) -> None:
        self._runner, self.costs, self._goal, self._cut, self._codec = runner, costs, goal, cut, codec
        self.can_finish = can_finish  # whether the device may finish a call when the server does not
        self.estimates = Estimates()
        self.lock = threading.RLock()
        self.warm_cuts: set[str] = {OUTPUT}  # those whose engine the server has made
        self.outage: Unavailable | None = None
        self.refusal: CutlineError | None = None  # what the scout was told: a wrong token, or other weights
        self.not_before = 0.0  # the server asked to be left alone until then
        self.rest_until = 0.0  # the scout does not look for the server until then
        self._failed_calls = 0
        # By perf_counter. The first is infinite while engines are made.
        self._quiet_since = self._paid_back_at = 0.0
        self.in_flight = 0
        self.size_factor = 1.0
        self.device_timed = self.link_timed = time.monotonic()
        self._courses: dict[Use, _Course] = {}
        planner = self._course("call").planner
        self.local = Route(runner.bundle.cut(OUTPUT), planner.candidate(runner.bundle.cut(OUTPUT), "raw"))

    def _course(self, use: Use) -> _Course:
        if use != "call" and self._goal.objective == "energy":
            use = "call"
        if use not in self._courses:
            goal, kind, first = self._goal, Planner, self._courses.get("call")
            if first:
                goal = goal.model_copy(update={"objective": "throughput"})
                may_share = (
                    self._cut is None and self.can_finish and not first.planner.breaks(self.local.candidate)
                )
                kind = SharingPlanner if use == "stream" and may_share else Planner
            self._courses[use] = _Course(
                kind(self.costs, goal, self._cut, self._codec), first.route if first else None
            )
        return self._courses[use]

    def _route_for(self, candidate: Candidate) -> Route:
        return Route(self._cut or self._runner.bundle.cut(candidate.cut), candidate)

    def first_route(self) -> Route:
        with self.lock:
            course = self._course("call")
            course.route = self._route_for(course.planner.best(self.estimates.conditions(1)))
            return course.route

    def route(self, size_factor: float, use: Use) -> Route:
        with self.lock:
            self.size_factor = size_factor
            course = self._course(use)
            course.used = True
            if len(course.planner.allowed) > 1:
                self._choose(course, self.estimates.conditions(size_factor))
            assert course.route is not None
            return self.local if self.in_flight >= self._backlog(course) else course.route

    def _backlog(self, course: _Course) -> float:
        """With this many requests under way, the device takes the next frame itself."""
        if isinstance(course.planner, SharingPlanner) and course.route and self.is_ready(self.local):
            return course.planner.pace(course.route.candidate, self.estimates.conditions(self.size_factor))[1]
        return math.inf

    def _choose(self, course: _Course, now: Conditions) -> None:
        """Among the few routes that are ready, which is quick enough to do before every call."""
        assert course.route is not None
        score = partial(course.planner.score, now=now)
        warm = [self._route_for(c) for c in course.planner.allowed if c.cut in self.warm_cuts]
        if course.wanted and self.is_ready(course.wanted):
            warm.append(course.wanted)
            course.wanted = None
        ready = min(
            filter(self.is_ready, warm), key=lambda route: score(route.candidate), default=course.route
        )
        if score(ready.candidate) < _MARGIN * score(course.route.candidate):
            course.route, course.searched_for = ready, ()

    def search(self) -> None:
        """Want the best route of all, if it is worth its engines. On a slow device this would delay a call."""
        with self.lock:
            now, courses = self.estimates.conditions(self.size_factor), list(self._courses.values())
        link, time_s = now.link, time.perf_counter()
        margin = _MARGIN if time_s > self._paid_back_at else _EARLY_MARGIN
        state = (
            link.bandwidth_mbps,
            link.downlink_mbps or 1,
            link.rtt_ms + now.queue_ms + 5,
            now.device_factor,
            now.server_factor,
            now.size_factor,
            margin,
        )
        for course in courses:
            if not course.used or time_s < course.searched_at + _SEARCH_EVERY_S:
                continue
            course.used = False
            unmoved = course.searched_for and all(
                old / _DRIFT < new < old * _DRIFT for old, new in zip(course.searched_for, state, strict=True)
            )
            if unmoved:
                continue
            score, best = partial(course.planner.score, now=now), course.planner.best(now)
            with self.lock:
                self._choose(course, now)
                assert course.route is not None
                worth_it = score(best) < margin * score(course.route.candidate)
                course.wanted = self._route_for(best) if worth_it else None
                course.searched_for, course.searched_at = state, time_s

    @contextmanager
    def making_engines(self) -> Iterator[None]:
        """Calls are slower meanwhile. Taking that for a slower machine would ask for yet another route."""
        started, self._quiet_since = time.perf_counter(), math.inf
        try:
            yield
        finally:
            with self.lock:
                self._quiet_since = ended = time.perf_counter()
                self._paid_back_at = max(self._paid_back_at, ended + _PAYBACK * (ended - started))

    def adopt(self, route: Route) -> None:
        """Switch to a wanted route before it is ready."""
        with self.lock:
            for course in self._courses.values():
                course.route, course.wanted = route, None

    def is_ready(self, route: Route) -> bool:
        return route.cut.key in self.warm_cuts and self._runner.is_loaded(route.cut)

    def routes(self) -> list[Route]:
        with self.lock:
            return [course.route for course in self._courses.values() if course.route]

    def wanted(self) -> list[Route]:
        with self.lock:
            return [course.wanted for course in self._courses.values() if course.wanted]

    def server_could_help(self) -> bool:
        """Whether any link with this round trip would beat running locally; if not, probing it is waste."""
        with self.lock:
            now = self.estimates.conditions(self.size_factor)
            ideal = replace(now, link=Link(bandwidth_mbps=1e4, rtt_ms=now.link.rtt_ms), server_factor=1)
            planners = [course.planner for course in self._courses.values()]
        return any(
            planner.score(candidate, ideal) < _MARGIN * planner.score(self.local.candidate, ideal)
            for planner in planners
            for candidate in planner.allowed
        )

    def set_payloads(self, payloads: dict[Value, Payload]) -> None:
        """Plan from now on for inputs that compress like these."""
        costs = self.costs.with_payloads(payloads)
        planners = {
            key: type(course.planner)(costs, course.planner.goal, self._cut, self._codec)
            for key, course in list(self._courses.items())
        }
        with self.lock:
            self.costs = costs
            for key, planner in planners.items():
                old = self._courses[key].route
                self._courses[key] = _Course(
                    planner, old and Route(old.cut, planner.candidate(old.cut, old.candidate.codec))
                )

    def expected_wait_ms(self, route: Route, size_bytes: int) -> float:
        """From sending a request of this size to its reply, if it had the link and the server to itself."""
        with self.lock:
            now = self.estimates.conditions(self.size_factor)
            if self.wanted():  # the server will share its cores with the making of an engine
                now = replace(now, server_factor=2 * now.server_factor)
        return now.link.upload_ms(size_bytes) + sum(stage_times(route.candidate, now)[3:])

    def frames_in_flight(self, use: Use) -> int:
        """Enough to keep the slowest stage busy."""
        with self.lock:
            course = self._course(use)
            if self._backlog(course) < math.inf:
                return MAX_IN_FLIGHT
            route = course.route
            times = (
                stage_times(route.candidate, self.estimates.conditions(self.size_factor))
                if route
                else (0,) * 7
            )
        return round(sum(times) / max(slowest_stage_ms(times), 1e-3) + 0.4) + 1

    def observe(self, route: Route, exchange: Exchange, size_factor: float, others: int) -> None:
        """Learn from one call. `others` of this device's calls were under way when it began."""
        candidate, estimates = route.candidate, self.estimates
        with self.lock:
            quiet = exchange.started > self._quiet_since
            if quiet and _TIMED_MS < candidate.device_ms * size_factor < math.inf and exchange.head_ms:
                estimates.device.add(exchange.head_ms / (candidate.device_ms * size_factor))
                self.device_timed = time.monotonic()
            if exchange.reply and exchange.trip:
                reply = exchange.reply
                self.outage, self._failed_calls = None, 0
                if estimates.add_trip(exchange.trip, overlapped=others > 0):
                    self.link_timed = time.monotonic()
                if quiet:  # waiting behind this device's own requests is not a busy server
                    estimates.queue.add(max(reply.queue_ms - others * reply.compute_ms, 0) / (1 + others))
                if quiet and candidate.server_ms * size_factor > _TIMED_MS:
                    estimates.server.add(reply.compute_ms / (candidate.server_ms * size_factor))
            elif isinstance(exchange.failure, Unavailable):
                if isinstance(exchange.failure, DeadlineExceeded):
                    estimates.add_timeout(exchange.sent_bytes, exchange.waited_ms)
                self.report_outage(exchange.failure)
                # A server may answer probes and still fail calls, and each of those costs a deadline.
                rest_s = _RESTS_S[min(self._failed_calls, len(_RESTS_S) - 1)]
                self.rest_until, self._failed_calls = (
                    time.monotonic() + rest_s,
                    self._failed_calls + (not others),
                )

    def report_outage(self, error: Unavailable) -> None:
        with self.lock:
            self.outage = Unavailable(
                str(error)
            )  # a copy, since the original's traceback holds the call's tensors
            self.warm_cuts = {OUTPUT}
            self.not_before = max(self.not_before, time.monotonic() + (error.retry_after_s or 0))
