"""Choosing each call's plan, learning from its record, and telling the monitor what is worth doing."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from dag.graph.cuts import Cut, resolve_cut
from dag.graph.nodes import OUTPUT, Value
from dag.planning.candidates import Candidate
from dag.planning.costs import Costs, Payload
from dag.planning.planner import Conditions, Planner, slowest_stage_ms, stage_times
from edge_client.network.remote import Trip
from edge_client.routing.estimates import Estimates
from edge_client.routing.health import Health
from edge_client.routing.limits import MemoryLimit, RequestLimit
from edge_client.routing.plan import OWN_FAULTS, REFUSALS, Decision, Plan, Record, Size, Use
from edge_client.routing.probes import PING, PROBE, PROBE_EVERY_S, ProbeBudget
from edge_client.routing.selection import MARGIN, Selection
from edge_client.routing.sharing import MAX_IN_FLIGHT, SharingPlanner
from shared.codecs import RAW, Codec
from shared.errors import CutlineError, NoPlan, ReplayDiverged, TooLarge
from shared.options import Goal, Link

# Making engines takes time from the calls at both ends. For this many times as long as that took, only a
# plan that costs less than this share is worth more of them.
_PAYBACK, _EARLY_MARGIN = 20, 0.7
_POSTPONE_S = 30  # for a plan whose engines could not be made
_SERVER_IS_WELL = (*REFUSALS, *OWN_FAULTS, ReplayDiverged)
_ACTIVE_S = 60  # with no call for this long, nothing is sent


class Setup(NamedTuple):
    """What the router may choose from. `cut` and `codec` pin that half of the choice."""

    goal: Goal
    cut: Cut | None
    codec: Codec | None
    device_engine: str
    server_engine: str | None = None
    can_finish: bool = True  # whether the device may run the whole model, on an input like the example
    memory: MemoryLimit | None = None
    is_loaded: Callable[[str], bool] = lambda cut: True

    @property
    def adaptive(self) -> bool:
        return self.cut is None or (self.codec is None and not self.cut.local)


class Router:
    """Safe to use from several threads. Every `choose` must be followed by a `learn`."""

    def __init__(self, costs: Costs, setup: Setup, clock: Callable[[], float] = time.perf_counter) -> None:
        self.costs, self.setup, self._clock = costs, setup, clock
        self._lock = threading.Lock()
        self._estimates, self._health = Estimates(), Health()
        self._requests, self._budget = RequestLimit(), ProbeBudget()
        self._cut_named = lru_cache(256)(partial(resolve_cut, costs.graph))
        self._warm = {OUTPUT}  # the cuts whose engine the server has made
        self._postponed: dict[str, float] = {}
        self._in_flight, self._size = 0, Size()
        self._called_at, self._paid_back_at = clock(), -math.inf
        self._quiet_since = -math.inf  # infinite while engines are made
        planner = Planner(costs, setup.goal, setup.cut, setup.codec)
        self._local = planner.candidate(self._cut_named(OUTPUT), RAW)
        self._selections: dict[Use, Selection] = {
            "call": Selection(planner, planner.best(self._conditions()))
        }

    def choose(self, size: Size, use: Use = "call") -> Decision:
        with self._lock:
            self._health.check()
            self._called_at, self._size = self._clock(), size
            can_finish = self.with_tail()
            candidate, reason = self._select(self._selection(use), size), None
            if can_finish and self._health.state == "down":
                candidate, reason = self._local, self._health.why
            elif can_finish and not self._requests.admits(candidate, size):
                candidate, reason = self._local, self._requests.why
            measured = self._estimates.measured(size.factor)
            # While a plan is wanted, the server shares its cores with the making of an engine.
            if any(one.wanted for one in self._selections.values()):
                measured = replace(measured, server_factor=2 * measured.server_factor)
            others, self._in_flight = self._in_flight, self._in_flight + (not candidate.local)
            plan, not_before = self._plan(candidate), self._health.not_before
            return Decision(
                plan, size, can_finish, reason, candidate, measured, self._called_at, others, not_before
            )

    def learn(self, record: Record) -> None:
        decision, attempt, now = record.decision, record.attempt, self._clock()
        with self._lock:
            self._in_flight -= not decision.costs.local
            others, quiet = max(decision.others, self._in_flight), decision.at >= self._quiet_since
            self._estimates.add_call(record, others, quiet, now)
            if attempt.trip:
                self._health.answered()
                self._warm.add(decision.costs.cut)
            elif isinstance(attempt.error, TooLarge):
                self._requests.learn(decision.costs, decision.size, attempt.sent_bytes, str(attempt.error))
            elif attempt.error and not isinstance(attempt.error, _SERVER_IS_WELL):
                self._health.call_failed(attempt.error, now)
                self._warm = {OUTPUT}

    def _select(self, selection: Selection, size: Size) -> Candidate:
        now, suits = self._conditions(), partial(self._suits, size=size)
        selection.used = True
        selection.update(now, self._is_ready, suits)
        if not suits(selection.current):  # so the call must wait for an engine, or be refused
            found = selection.best(now, suits) or selection.best(now, partial(self._fits, size=size))
            return found or self._refuse(selection, size)
        if self._in_flight >= self._backlog(selection):
            return self._local
        if self._estimates.doubts_device(self._called_at):  # only a call can time it without disturbing calls
            trial = selection.best(
                replace(now, device_factor=1), lambda one: self._is_ready(one) and suits(one)
            )
            return trial or selection.current
        return selection.current

    def _refuse(self, selection: Selection, size: Size) -> Candidate:
        memory = self.setup.memory
        assert memory is not None
        need_mb, cut = min((memory.need_mb(one.cut, size), one.cut) for one in selection.planner.allowed)
        raise NoPlan(
            f"No plan fits within max_memory_mb={memory.max_memory_mb} for inputs of the shapes {list(size.shapes)}. "
            f"The nearest, the cut {cut!r}, needs {need_mb:.2f} MB on the device. Send a smaller batch."
        )

    def _selection(self, use: Use) -> Selection:
        goal, cut, codec, *_ = self.setup
        first = self._selections["call"]
        if goal.objective == "energy":
            return first
        if use not in self._selections:
            may_share = cut is None and self.setup.can_finish and not first.planner.breaks(self._local)
            kind = SharingPlanner if use == "stream" and may_share else Planner
            planner = kind(self.costs, goal.model_copy(update={"objective": "throughput"}), cut, codec)
            self._selections[use] = Selection(planner, first.current)
        return self._selections[use]

    def _conditions(self) -> Conditions:
        return self._estimates.conditions(self._size.factor)

    def _plan(self, candidate: Candidate) -> Plan:
        setup = self.setup
        cut = setup.cut if setup.cut and setup.cut.key == candidate.cut else self._cut_named(candidate.cut)
        device_engine = setup.device_engine if cut.local or len(cut.device) > 1 else None
        return Plan(cut, candidate.codec, device_engine, None if cut.local else setup.server_engine)

    def _is_ready(self, candidate: Candidate) -> bool:
        return candidate.cut in self._warm and self.setup.is_loaded(candidate.cut)

    def _fits(self, candidate: Candidate, size: Size) -> bool:
        return self.setup.memory is None or self.setup.memory.fits(candidate.cut, size)

    def _suits(self, candidate: Candidate, size: Size) -> bool:
        return self._requests.admits(candidate, size) and self._fits(candidate, size)

    def _backlog(self, selection: Selection) -> float:
        """With this many requests under way, the device takes a stream's next frame itself."""
        planner, local = selection.planner, self._local
        if isinstance(planner, SharingPlanner) and self._is_ready(local) and self._fits(local, self._size):
            return planner.pace(selection.current, self._conditions())[1]
        return math.inf

    def frames_in_flight(self, use: Use) -> int:
        """Enough to keep the slowest stage busy."""
        with self._lock:
            selection = self._selection(use)
            if self._backlog(selection) < math.inf:
                return MAX_IN_FLIGHT
            times = stage_times(selection.current, self._conditions())
        return round(sum(times) / max(slowest_stage_ms(times), 1e-3) + 0.4) + 1

    # The rest is for connecting, and for the monitor.

    @property
    def server_is_up(self) -> bool:
        return self._health.state == "up"

    def look_is_due(self) -> bool:
        with self._lock:
            return self._clock() - self._called_at < _ACTIVE_S and self._health.look_is_due(self._clock())

    def server_found(self) -> None:
        with self._lock:
            self._health.found()

    def server_failed(self, error: CutlineError, refused: bool = False) -> None:
        """While it is `refused`, calls raise the error."""
        with self._lock:
            self._health.look_failed(error, self._clock(), refused or isinstance(error, REFUSALS))
            self._warm = {OUTPUT}

    def server_warmed(self, cut: str, trip: Trip) -> None:
        with self._lock:
            self._warm.add(cut)
            self._estimates.add_trip(trip, self._clock(), overlapped=self._in_flight > 0)

    def with_tail(self) -> bool:
        """Whether calls like the last one may be finished on the device."""
        return self.setup.can_finish and self._fits(self._local, self._size)

    def is_warm(self, cut: str) -> bool:
        return cut in self._warm

    def probes_due(self) -> list[int]:
        """The sizes to send now. A ping comes first, since it tells a dead link from a slow one."""
        with self._lock:
            now, budget, adaptive = self._clock(), self._budget, self.setup.adaptive
            if not self.server_is_up:
                return [PING, PROBE] if budget.is_paid(now) else [PING]
            if not (
                adaptive and budget.is_paid(now) and self._called_at > max(budget.spent_at, now - _ACTIVE_S)
            ):
                return []
            rested = now - budget.spent_at > PROBE_EVERY_S
            if rested and not self._in_flight and now - self._estimates.link_timed_at > PROBE_EVERY_S:
                self._estimates.server.add(1)  # unused, the server is assumed to return to its profile
                return [PING, PROBE] if self._server_could_help() else [PING]
            return [PING] if rested and self._estimates.rtt_in_doubt else []

    def _server_could_help(self) -> bool:
        """Whether any link with this round trip would beat running locally; if not, probing it is waste."""
        now = self._conditions()
        ideal = replace(now, link=Link(bandwidth_mbps=1e4, rtt_ms=now.link.rtt_ms), server_factor=1)
        for selection in self._selections.values():
            score = partial(selection.planner.score, now=ideal)
            if not selection.current.local or min(map(score, selection.planner.allowed)) < MARGIN * score(
                self._local
            ):
                return True
        return False

    def learn_probe(self, size_bytes: int, trip: Trip | None, waited_ms: float, first: bool = False) -> None:
        """No trip means no answer. The `first` probes, at connecting, replace each other and are not budgeted."""
        with self._lock:
            if not first:
                self._budget.spend(size_bytes, self._clock())
            self._estimates.add_probe(size_bytes, trip, waited_ms, afresh=first)

    def learn_device(self, local_ms: float) -> bool:
        """From a run of the whole model on the example. Returns whether it was as expected."""
        with self._lock:
            return self._estimates.add_device(local_ms, self._local.device_ms, self._clock())

    def link(self) -> Link:
        with self._lock:
            return self._conditions().link

    def first_plan(self) -> Plan:
        with self._lock:
            selection = self._selections["call"]
            selection.current = selection.planner.best(self._conditions())
            return self._plan(selection.current)

    def plans(self) -> list[Plan]:
        with self._lock:
            return [self._plan(selection.current) for selection in self._selections.values()]

    def search(self) -> list[Plan]:
        """The plans that are worth their engines, and lack them. On a slow device this would delay a call."""
        with self._lock:
            now, time_s, suits = self._conditions(), self._clock(), partial(self._suits, size=self._size)
            margin = MARGIN if time_s > self._paid_back_at else _EARLY_MARGIN
            due = [one for one in self._selections.values() if one.begin_search(now, margin, time_s)]

        def is_open(candidate: Candidate) -> bool:
            return self._postponed.get(candidate.cut, -math.inf) < time_s and suits(candidate)

        for selection in due:
            best = selection.planner.best(now)
            with self._lock:
                found = best if is_open(best) else selection.best(now, is_open)
                selection.update(now, self._is_ready, suits)
                selection.wanted = (
                    found if found and selection.beats_current(found, now, suits, margin) else None
                )
                if found is not best:
                    selection.searched_for = ()
        with self._lock:
            wanted = (selection.wanted for selection in self._selections.values())
            return [self._plan(one) for one in wanted if one and not self._is_ready(one)]

    @contextmanager
    def making_engines(self, plan: Plan) -> Iterator[None]:
        """Calls are slower meanwhile. Taking that for a slower machine would ask for yet another plan."""
        started, self._quiet_since = self._clock(), math.inf
        try:
            yield
        except Exception:
            with self._lock:
                self._postponed[plan.cut.key] = self._clock() + _POSTPONE_S
                for selection in self._selections.values():
                    selection.wanted, selection.searched_for = None, ()
            raise
        finally:
            with self._lock:
                self._quiet_since = ended = self._clock()
                self._paid_back_at = max(self._paid_back_at, ended + _PAYBACK * (ended - started))

    def adopt(self, plan: Plan) -> None:
        """Switch to a wanted plan before it is ready."""
        with self._lock:
            for selection in self._selections.values():
                selection.current, selection.wanted = selection.planner.candidate(plan.cut, plan.codec), None

    def set_payloads(self, payloads: dict[Value, Payload]) -> None:
        """Plan from now on for inputs that compress like these."""
        costs, setup = self.costs.with_payloads(payloads), self.setup
        with self._lock:
            old = {use: selection.planner for use, selection in self._selections.items()}
        planners = {use: type(one)(costs, one.goal, setup.cut, setup.codec) for use, one in old.items()}
        with self._lock:
            self.costs = costs
            for use, planner in planners.items():
                plan = self._plan(self._selections[use].current)
                self._selections[use] = Selection(planner, planner.candidate(plan.cut, plan.codec))
