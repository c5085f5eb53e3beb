"""Choosing each call's plan, and learning from what happens."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from dag.graph.nodes import OUTPUT, Value
from dag.planning.costs import Costs, Payload
from dag.planning.plan import Pass, Plan
from dag.planning.planner import Planner, Test
from dag.planning.timing import Conditions, SourceCost, pass_times, plan_times
from edge_client.network.remote import Trip
from edge_client.routing.deadlines import Traffic
from edge_client.routing.estimates import Estimates
from edge_client.routing.health import Health
from edge_client.routing.limits import RequestLimit
from edge_client.routing.records import OWN_FAULTS, REFUSALS, Change, Decision, Record, Size, Use
from edge_client.routing.selection import MARGIN, Selection
from edge_client.routing.setup import Setup
from edge_client.routing.sharing import MAX_IN_FLIGHT, SharingPlanner, most_in_flight
from shared.errors import CutlineError, ReplayDiverged, TooLarge, WeightsMismatch
from shared.messages import Audited
from shared.options import Goal

_SERVER_IS_WELL = (*REFUSALS, *OWN_FAULTS, ReplayDiverged)


class Router:
    """It does no I/O. Safe to use from several threads, and every decision must be followed by a `learn`.

    Others may read its public values, and change them only through its methods.
    """

    def __init__(self, costs: Costs, setup: Setup, clock: Callable[[], float] = time.perf_counter) -> None:
        self.costs, self.setup, self.clock = costs, setup, clock
        self.estimates, self.health, self.traffic = Estimates(), Health(), Traffic()
        self.in_flight = 0  # passes that were given to the server
        self.called_at, self.size = clock(), Size()  # of the last call, as is `plan`
        self.plan: Plan | None = None
        self.use: Use = "call"
        self.is_spare = False  # calls go to another server
        self._lock, self._requests = threading.Lock(), RequestLimit()
        self._quiet_since = -math.inf  # infinite while engines are made
        planner = Planner(costs, setup.goal, setup.cut, setup.codec)
        self.local, self._local_draft = planner.local, planner.alone
        self._selections: dict[Use, Selection] = {"call": Selection(planner, self._best(planner))}

    # Choosing

    def choose(
        self, size: Size, use: Use = "call", change: Change | None = None, exact: bool = False
    ) -> Decision:
        """With `exact`, no draft is chosen."""
        with self._lock:
            self.health.check()
            self.called_at, self.size, self.use, self.is_spare = self.clock(), size, use, False
            plan = self.setup.fixed or self._select(self._selection(use), size)
            if exact and not change:
                return self._decide(self._exact(plan, size), size, self.with_tail(), lambda: self.local)
            decision = self._decide_first(plan, size, change)
            self.plan = self.plan if decision.is_trial else decision.plan
            return decision

    def _exact(self, plan: Plan, size: Size) -> Plan:
        """The plan itself if it is exact, or else the best exact one, preferring those that have their engines."""
        if not plan.first.trial:
            return plan
        planner, now = self._selection(self.use).planner, self._conditions()
        suited = [one for one in planner.exact if self._suits(one, size)] or planner.exact
        return min(suited, key=lambda one: (not self._is_ready(one), planner.score(one, now)))

    def _decide_first(self, plan: Plan, size: Size, change: Change | None) -> Decision:
        if change is None or (not plan.first.trial and change.is_before(plan.first.cut)):
            return self._decide(plan, size, self.with_tail(), self._alone)
        if not self._fits(self.local, size):
            raise WeightsMismatch(
                f"{change.reason} Undo that, since max_memory_mb rules out running it here."
            )
        return self._decide(self.local, size, False, self._alone)._replace(reason=change.reason)

    def choose_redo(self, draft: Decision, size: Size, left_ms: float = math.inf) -> Decision:
        """`size` is that of the rows that were too close to call, and `left_ms` what remains of a fixed deadline."""
        with self._lock:
            self.health.check()
            surer = draft.plan.passes[-1]
            is_late = pass_times(surer, self.estimates.measured(size)).total_ms > MARGIN * left_ms
            plan = self.local if draft.can_finish and is_late else Plan(surer)
            return self._decide(plan, size, draft.can_finish, lambda: self.local)

    def _decide(self, plan: Plan, size: Size, can_finish: bool, instead: Callable[[], Plan]) -> Decision:
        reason, first = None, plan.first
        if can_finish and self.health.state == "down" and not (first.local and first.trial):
            plan, reason = instead(), self.health.why
        elif can_finish and not self._requests.admits(first, size):
            plan, reason = instead(), self._requests.why
        measured = self.estimates.measured(size)
        # While a plan is wanted, the server shares its cores with the making of an engine.
        if any(one.wanted for one in self._selections.values()):
            measured = replace(measured, server_factor=2 * measured.server_factor)
        others, self.in_flight = self.in_flight, self.in_flight + (not plan.first.local)
        return Decision(plan, size, can_finish, reason, measured, self.clock(), others)

    def _alone(self) -> Plan:
        draft = self._local_draft
        return draft if self._is_ready(draft) and self._fits(draft, self.size) else self.local

    def _select(self, selection: Selection, size: Size) -> Plan:
        now, suits = self._conditions(), partial(self._suits, size=size)
        selection.used = True
        if not selection.is_settled(now, self._is_ready, suits):
            selection.update(now, self._is_ready, suits)
        if not suits(selection.current):  # so the call must wait for an engine, or be refused
            found = selection.best(now, suits) or selection.best(now, partial(self._fits, size=size))
            if found is None:
                assert self.setup.memory is not None
                raise self.setup.memory.refusal((one.first.cut for one in selection.planner.allowed), size)
            return found
        if self.in_flight >= self._backlog(selection):
            return self._alone()
        if self.estimates.doubts_device(self.called_at):  # only a call can time it without disturbing calls
            trial = selection.best(
                replace(now, device_factor=1), lambda one: self._is_ready(one) and suits(one)
            )
            return trial or selection.current
        return selection.current

    def _selection(self, use: Use) -> Selection:
        goal, cut, *_ = self.setup
        first = self._selections["call"]
        if goal.objective == "energy":
            return first
        if use not in self._selections:
            may_share = cut is None and self.setup.can_finish and not first.planner.breaks(self.local)
            kind = SharingPlanner if use == "stream" and may_share else Planner
            planner = self._planner(kind, goal.model_copy(update={"objective": "throughput"}))
            self._selections[use] = Selection(planner, first.current)
        return self._selections[use]

    def _planner(self, kind: type[Planner], goal: Goal) -> Planner:
        return kind(self.costs, goal, self.setup.cut, self.setup.codec)

    def _conditions(self) -> Conditions:
        return self.estimates.conditions(self.size)

    def _best(self, planner: Planner) -> Plan:
        now = self._conditions()
        best = self.setup.fixed or planner.best(now)
        if self.setup.fixed or self._fits(best, Size()):
            return best
        fitting = planner.plans(now, partial(self._fits, size=Size()))
        return min(fitting, key=partial(planner.score, now=now), default=best)

    def _is_ready(self, plan: Plan) -> bool:
        return all(self.health.has_engine(one) and self.setup.is_loaded(one) for one in plan.passes)

    def _fits(self, plan: Plan, size: Size) -> bool:
        memory = self.setup.memory
        return memory is None or memory.holds(plan, size, self.setup.can_finish and memory.fits(OUTPUT, size))

    def _suits(self, plan: Plan, size: Size) -> bool:
        return all(self._requests.admits(one, size) for one in plan.passes) and self._fits(plan, size)

    def _backlog(self, selection: Selection) -> float:
        """With this many requests under way, the device takes a stream's next frame itself."""
        planner, local = selection.planner, self.local
        if isinstance(planner, SharingPlanner) and self._is_ready(local) and self._fits(local, self.size):
            return planner.pace(selection.current, self._conditions()).backlog
        return math.inf

    def frames_in_flight(self, use: Use) -> int:
        """Enough to keep the slowest stage busy."""
        with self._lock:
            selection, now = self._selection(use), self._conditions()
            if self._backlog(selection) < math.inf:
                return most_in_flight(now)
            times = plan_times(selection.current, now)
        # A keyframe takes the link for many frames' time. With `latest`, a frame that only waits would grow stale.
        spare = (
            0 if use == "latest" else MAX_IN_FLIGHT if now.source and now.queue_ms < times.server_ms else 1
        )
        return min(
            max(round(times.total_ms / max(times.slowest_ms, 1e-3) + 0.4) + spare, 1), most_in_flight(now)
        )

    def source_cost(self, size_bytes: float, pixels: float, reply_bytes: float) -> SourceCost:
        factor, costs = self.estimates.decoding.value, self.costs
        return SourceCost(
            size_bytes,
            factor * costs.device.decode_ms(pixels),
            factor * costs.server.decode_ms(pixels),
            reply_bytes,
        )

    def with_tail(self) -> bool:
        """Whether calls like the last one may be finished on the device."""
        return self.setup.can_finish and self._fits(self.local, self.size)

    def first_plan(self) -> Plan:
        """The best one, whether or not it has its engines."""
        with self._lock:
            selection = self._selections["call"]
            selection.current = self._best(selection.planner)
            return selection.current

    def plans(self) -> list[Plan]:
        with self._lock:
            return [selection.current for selection in self._selections.values()]

    def stand_by(self, used: Router) -> None:
        """Plan for the calls that go to another server, as if they came here."""
        with self._lock:
            self.called_at, self.size, self.use, self.plan, self.is_spare = (
                self.clock(),
                used.size,
                used.use,
                None,
                True,
            )
            self._selection(self.use).used = True
            self.estimates.share_device(used.estimates)

    def outlook(self) -> tuple[bool, float]:
        """Whether calls like the last would stay on the device, and what they would cost."""
        with self._lock:
            selection = self._selection(self.use)
            return selection.current.first.local, selection.planner.score(
                selection.current, self._conditions()
            )

    def could_use_server(self) -> bool:
        with self._lock:
            return any(one.could_use_server(self._conditions()) for one in self._selections.values())

    def search(self, margin: float = MARGIN, is_open: Test = lambda plan: True) -> list[Plan]:
        """The plans that beat today's by `margin`, and lack their engines. On a slow device this would delay a call."""
        with self._lock:
            now, suits = self._conditions(), partial(self._suits, size=self.size)
            due = [one for one in self._selections.values() if one.begin_search(now, margin, self.clock())]

        def admits(plan: Plan) -> bool:
            return is_open(plan) and suits(plan)

        for selection in due:
            best = selection.planner.best(now)
            with self._lock:
                found = best if admits(best) else selection.best(now, admits)
                selection.update(now, self._is_ready, suits)
                selection.wanted = (
                    found if found and selection.beats_current(found, now, suits, margin) else None
                )
                if found is not best:
                    selection.searched_for = ()
        with self._lock:
            wanted = (selection.wanted for selection in self._selections.values())
            return [plan for plan in wanted if plan and not self._is_ready(plan)]

    def adopt(self, plan: Plan) -> None:
        """Switch to a plan before it is ready."""
        with self._lock:
            for selection in self._selections.values():
                selection.current, selection.wanted = plan, None

    # Learning

    def learn(self, record: Record) -> None:
        decision, first, now = record.decision, record.decision.plan.first, self.clock()
        with self._lock:
            self.in_flight -= not first.local
            others, quiet = max(decision.others, self.in_flight), decision.at >= self._quiet_since
            self.estimates.add_pass(record, others, quiet, now)
            if record.trip:
                self.health.answered(first)
            elif isinstance(record.error, TooLarge):
                self._requests.learn(first, decision.size, record.sent_bytes, str(record.error))
            elif record.error and not isinstance(record.error, _SERVER_IS_WELL):
                self.health.call_failed(record.error, now)

    def audited(self) -> Audited | None:
        return None

    def learn_probe(self, size_bytes: int, trip: Trip | None, waited_ms: float, afresh: bool = False) -> None:
        """No trip means no answer. One that is `afresh` replaces those before it."""
        with self._lock:
            self.estimates.add_probe(size_bytes, trip, waited_ms, afresh)

    def learn_idle(self) -> None:
        """Unused, the server is assumed to return to its profile."""
        with self._lock:
            self.estimates.server.add(1)

    def learn_device(self, local_ms: float) -> bool:
        """From a run of the whole model on the example. Returns whether it was as expected."""
        with self._lock:
            return self.estimates.add_device(local_ms, self.local.first.device_ms, self.clock())

    def learn_decoding(self, taken_ms: float, pixels: float) -> None:
        with self._lock:
            self.estimates.add_decoding(taken_ms, self.costs.device.decode_ms(pixels))

    def learn_payloads(self, payloads: dict[Value, Payload]) -> None:
        """Plan from now on for inputs that compress like these."""
        with self._lock:
            self.costs = costs = self.costs.with_payloads(payloads)
            old = {use: selection.planner for use, selection in self._selections.items()}
        planners = {use: self._planner(type(one), one.goal) for use, one in old.items()}
        with self._lock:
            for use, planner in planners.items() if costs is self.costs else ():
                self._selections[use] = Selection(planner, planner.repriced(self._selections[use].current))

    def server_warmed(self, one: Pass, trip: Trip | None = None) -> None:
        with self._lock:
            self.health.made_engine(one)
            if trip:
                self.estimates.add_trip(trip, self.clock(), overlapped=self.in_flight > 0)

    def server_found(self) -> None:
        with self._lock:
            self.health.found()

    def server_failed(self, error: CutlineError, refused: bool = False) -> None:
        """While it is `refused`, calls raise the error."""
        with self._lock:
            self.health.look_failed(error, self.clock(), refused or isinstance(error, REFUSALS))

    @contextmanager
    def disturbed(self) -> Iterator[None]:
        """While engines are made, calls are slower. Taking that for a slower machine would ask for yet another plan."""
        self._quiet_since = math.inf
        try:
            yield
        finally:
            self._quiet_since = self.clock()

    def give_up(self) -> None:
        """The wanted plans cannot be had."""
        with self._lock:
            for selection in self._selections.values():
                selection.wanted, selection.searched_for = None, ()
