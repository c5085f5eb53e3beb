"""Choosing each call's plan, learning from its record, and telling the monitor what is worth doing."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial

from dag.graph.cuts import resolve_cut
from dag.graph.nodes import OUTPUT, Value
from dag.planning.candidates import Candidate
from dag.planning.costs import Costs, Payload
from dag.planning.planner import Planner
from dag.planning.timing import Conditions, pass_times, slowest_stage_ms, stage_times
from edge_client.network.remote import Trip
from edge_client.routing.estimates import Estimates
from edge_client.routing.health import Health
from edge_client.routing.limits import RequestLimit
from edge_client.routing.plan import OWN_FAULTS, REFUSALS, Change, Decision, Plan, Record, Size, Use
from edge_client.routing.probes import PING, PROBE, PROBE_EVERY_S, ProbeBudget
from edge_client.routing.selection import MARGIN, Selection
from edge_client.routing.setup import Setup
from edge_client.routing.sharing import MAX_IN_FLIGHT, SharingPlanner
from shared.codecs import RAW
from shared.errors import CutlineError, ReplayDiverged, TooLarge, WeightsMismatch
from shared.options import Link

# Making engines takes time from the calls at both ends. For this many times as long as that took, only a
# plan that costs less than this share is worth more of them.
_PAYBACK, _EARLY_MARGIN = 20, 0.7
_POSTPONE_S = 30  # for a plan whose engines could not be made
_SERVER_IS_WELL = (*REFUSALS, *OWN_FAULTS, ReplayDiverged)
ACTIVE_S = 60  # with no call for this long, nothing is sent


def _engine(one: Candidate | Plan) -> tuple[str, str]:
    """What the server must have made for a pass."""
    return one.cut if isinstance(one.cut, str) else one.cut.key, one.precisions.server


class Router:
    """Safe to use from several threads. Every decision must be followed by a `learn`."""

    def __init__(self, costs: Costs, setup: Setup, clock: Callable[[], float] = time.perf_counter) -> None:
        self.costs, self.setup, self._clock = costs, setup, clock
        self._lock = threading.Lock()
        self._estimates, self._health = Estimates(), Health()
        self._requests, self._budget = RequestLimit(), ProbeBudget()
        self._cut_named = lru_cache(256)(partial(resolve_cut, costs.graph))
        # The cut and precision of each engine that the server has made.
        self._warm: set[tuple[str, str]] = set()
        self._postponed: dict[str, float] = {}
        self._in_flight, self._size = 0, Size()
        self._called_at, self._paid_back_at = clock(), -math.inf
        self._quiet_since = -math.inf  # infinite while engines are made
        planner = Planner(costs, setup.goal, setup.cut, setup.codec)
        self._local, self._local_draft = planner.candidate(self._cut_named(OUTPUT), RAW), planner.alone
        self._selections: dict[Use, Selection] = {"call": Selection(planner, self._best(planner))}

    def choose(self, size: Size, use: Use = "call", change: Change | None = None) -> Decision:
        with self._lock:
            self._health.check()
            self._called_at, self._size = self._clock(), size
            candidate = self.setup.fixed or self._select(self._selection(use), size)
            if change is None or (not candidate.trial and change.is_before(self._plan(candidate).cut)):
                return self._decide(candidate, size, self.with_tail(), self._alone)
            if not self._fits(self._local, size):
                raise WeightsMismatch(
                    f"{change.reason} Undo that, since max_memory_mb rules out running it here."
                )
            return replace(self._decide(self._local, size, False, self._alone), reason=change.reason)

    def choose_redo(self, draft: Decision, size: Size, left_ms: float = math.inf) -> Decision:
        """`size` is that of the rows that were too close to call, and `left_ms` what remains of a fixed deadline."""
        with self._lock:
            self._health.check()
            surer = draft.costs.passes[-1]
            if draft.can_finish and sum(pass_times(surer, self._estimates.measured(size))) > MARGIN * left_ms:
                surer = self._local
            decision = self._decide(surer, size, draft.can_finish, lambda: self._local)
        return replace(decision, plan=replace(decision.plan, is_redo=True))

    def _decide(
        self, candidate: Candidate, size: Size, can_finish: bool, instead: Callable[[], Candidate]
    ) -> Decision:
        reason = None
        if can_finish and self._health.state == "down" and not (candidate.local and candidate.trial):
            candidate, reason = instead(), self._health.why
        elif can_finish and not self._requests.admits(candidate, size):
            candidate, reason = instead(), self._requests.why
        measured = self._estimates.measured(size)
        # While a plan is wanted, the server shares its cores with the making of an engine.
        if any(one.wanted for one in self._selections.values()):
            measured = replace(measured, server_factor=2 * measured.server_factor)
        others, self._in_flight = self._in_flight, self._in_flight + (not candidate.local)
        plan, not_before = self._plan(candidate), self._health.not_before
        return Decision(
            plan, size, can_finish, reason, candidate, measured, self._clock(), others, not_before
        )

    def _alone(self) -> Candidate:
        draft = self._local_draft
        return draft if self._is_ready(draft) and self._fits(draft, self._size) else self._local

    def learn(self, record: Record) -> None:
        decision, attempt, now = record.decision, record.attempt, self._clock()
        with self._lock:
            self._in_flight -= not decision.costs.local
            others, quiet = max(decision.others, self._in_flight), decision.at >= self._quiet_since
            self._estimates.add_call(record, others, quiet, now)
            if attempt.trip:
                self._health.answered()
                self._warm.add(_engine(decision.costs))
            elif isinstance(attempt.error, TooLarge):
                self._requests.learn(decision.costs, decision.size, attempt.sent_bytes, str(attempt.error))
            elif attempt.error and not isinstance(attempt.error, _SERVER_IS_WELL):
                self._health.call_failed(attempt.error, now)
                self._warm = set()

    def _select(self, selection: Selection, size: Size) -> Candidate:
        now, suits = self._conditions(), partial(self._suits, size=size)
        selection.used = True
        if not selection.is_settled(now, self._is_ready, suits):
            selection.update(now, self._is_ready, suits)
        if not suits(selection.current):  # so the call must wait for an engine, or be refused
            found = selection.best(now, suits) or selection.best(now, partial(self._fits, size=size))
            if found is None:
                assert self.setup.memory is not None
                raise self.setup.memory.refusal((one.cut for one in selection.planner.allowed), size)
            return found
        if self._in_flight >= self._backlog(selection):
            return self._alone()
        if self._estimates.doubts_device(self._called_at):  # only a call can time it without disturbing calls
            trial = selection.best(
                replace(now, device_factor=1), lambda one: self._is_ready(one) and suits(one)
            )
            return trial or selection.current
        return selection.current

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
        return self._estimates.conditions(self._size)

    def _best(self, planner: Planner) -> Candidate:
        now = self._conditions()
        best = self.setup.fixed or planner.best(now)
        if self.setup.fixed or self._fits(best, Size()):
            return best
        fitting = planner.plans(now, partial(self._fits, size=Size()))
        return min(fitting, key=partial(planner.score, now=now), default=best)

    def _plan(self, candidate: Candidate) -> Plan:
        return self.setup.plan(candidate, self.costs, self._cut_named)

    def _is_ready(self, candidate: Candidate) -> bool:
        return all(
            (one.local or _engine(one) in self._warm) and self.setup.is_loaded(one.cut, one.precisions.device)
            for one in candidate.passes
        )

    def _fits(self, candidate: Candidate, size: Size) -> bool:
        memory = self.setup.memory
        return memory is None or memory.holds(
            candidate, size, self.setup.can_finish and memory.fits(OUTPUT, size)
        )

    def _suits(self, candidate: Candidate, size: Size) -> bool:
        return all(self._requests.admits(one, size) for one in candidate.passes) and self._fits(
            candidate, size
        )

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
            return self._clock() - self._called_at < ACTIVE_S and self._health.look_is_due(self._clock())

    def server_found(self) -> None:
        with self._lock:
            self._health.found()

    def server_failed(self, error: CutlineError, refused: bool = False) -> None:
        """While it is `refused`, calls raise the error."""
        with self._lock:
            self._health.look_failed(error, self._clock(), refused or isinstance(error, REFUSALS))
            self._warm = set()

    def server_warmed(self, plan: Plan, trip: Trip) -> None:
        with self._lock:
            self._warm.add(_engine(plan))
            self._estimates.add_trip(trip, self._clock(), overlapped=self._in_flight > 0)

    def with_tail(self) -> bool:
        """Whether calls like the last one may be finished on the device."""
        return self.setup.can_finish and self._fits(self._local, self._size)

    def is_warm(self, plan: Plan) -> bool:
        return plan.cut.local or _engine(plan) in self._warm

    def probes_due(self) -> list[int]:
        """The sizes to send now. A ping comes first, since it tells a dead link from a slow one."""
        with self._lock:
            now, budget, adaptive = self._clock(), self._budget, self.setup.adaptive
            if not self.server_is_up:
                return [PING, PROBE] if budget.is_paid(now) else [PING]
            if not (
                adaptive and budget.is_paid(now) and self._called_at > max(budget.spent_at, now - ACTIVE_S)
            ):
                return []
            rested = now - budget.spent_at > PROBE_EVERY_S
            if rested and not self._in_flight and now - self._estimates.link_timed_at > PROBE_EVERY_S:
                self._estimates.server.add(1)  # unused, the server is assumed to return to its profile
                could_help = any(
                    one.could_use_server(self._conditions()) for one in self._selections.values()
                )
                return [PING, PROBE] if could_help else [PING]
            return [PING] if rested and self._estimates.rtt_in_doubt else []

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

    @property
    def last_size(self) -> Size:
        return self._size

    def timed_link(self) -> Link | None:
        return self.link() if self._estimates.link_timed_at > -math.inf else None

    def first_plan(self) -> Plan:
        with self._lock:
            selection = self._selections["call"]
            selection.current = self._best(selection.planner)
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
            wanted = (one.wanted for one in self._selections.values())
            if found := next((one for one in wanted if one and self._plan(one) == plan), None):
                for selection in self._selections.values():
                    selection.current, selection.wanted = found, None

    def set_payloads(self, payloads: dict[Value, Payload]) -> None:
        """Plan from now on for inputs that compress like these."""
        costs, setup = self.costs.with_payloads(payloads), self.setup
        with self._lock:
            old = {use: selection.planner for use, selection in self._selections.items()}
        planners = {use: type(one)(costs, one.goal, setup.cut, setup.codec) for use, one in old.items()}
        with self._lock:
            self.costs = costs
            for use, planner in planners.items():
                self._selections[use] = Selection(planner, planner.repriced(self._selections[use].current))
