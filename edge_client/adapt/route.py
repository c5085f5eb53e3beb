"""The one immutable value that a call reads: a server, a version, a plan, and what to expect of them."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from dag.planning.plan import Plan
from dag.planning.planner import Planner
from dag.planning.timing import Conditions, SourceCost, pass_times, plan_times
from edge_client.adapt.health import Outage
from edge_client.adapt.quality import AuditPolicy
from edge_client.adapt.records import Change, Decision, Size
from edge_client.session import Session
from shared.codecs import SOURCE
from shared.errors import WeightsMismatch

MARGIN = 0.9  # another plan must cost less than this share of the present one, so that ties do not flap
_LEAD_S = 0.03  # a live frame may start this early, since nothing wakes its stream when the link comes free
_WAITING_WEIGHT = 0.02  # of an audit's whole time, or it would fill an idle link with raw tensors


def cheapest(plans: Iterable[Plan], present: Plan, planner: Planner, now: Conditions) -> Plan:
    """Returns the plan to run among some that are ready. To replace the present one, a plan must be clearly better."""

    def price(plan: Plan) -> float:
        # A stream has many frames on the link, so it sends their packets unless that is far slower.
        is_packets = now.source and plan.first.codec is SOURCE and planner.goal.objective == "throughput"
        cost = planner.score(plan, now) * (MARGIN**2 if is_packets else 1)
        return MARGIN * cost if plan is present else cost

    return min(plans, key=price, default=present)


@dataclass(frozen=True)
class Route:
    """The controller's latest choice for one server. Its methods only compare the few plans that it holds."""

    session: Session
    planner: Planner
    plan: Plan  # the best for inputs of `size`
    size: Size
    expected: Conditions  # what plans are priced by
    measured: Conditions  # and what deadlines are set by
    ready: tuple[Plan, ...]  # the best that has its engines, for each cut and codec
    exact: tuple[Plan, ...]  # the exact ones that have their engines
    alone: Plan  # for when the server is away, or has enough of a stream's frames
    outage: Outage | None
    audits: AuditPolicy | None
    decoding_factor: float = 1
    is_disturbed: bool = False  # an engine is being made, which may hold the server up
    window: int = 1  # how many of a stream's frames keep its slowest stage busy
    backlog: float = math.inf  # with this many requests under way, the device takes the next frame itself

    def live_window(self) -> int:
        """How many live frames may be in flight now. None joins another while it would only wait for the link."""
        wait_s = self.session.traffic.uploaded_at - time.perf_counter() - _LEAD_S
        return (
            1 if wait_s > 0 and 1000 * wait_s > plan_times(self.plan, self.expected).busy_ms else self.window
        )

    def decide(self, size: Size, change: Change | None = None, exact: bool = False) -> Decision:
        """Chooses a call's first pass. With `exact`, or while the drafts are in doubt, that is no draft."""
        setup, local = self.session.setup, self.planner.local
        if self.outage and self.outage.is_refusal:
            raise self.outage.kind(self.outage.why)
        exact = exact or bool(self.audits and self.audits.is_doubted)
        plan = setup.fixed or self._plan_for(size, exact)
        alone = local if exact or not setup.fits(self.alone, size) else self.alone
        if change and (plan.first.trial or not change.is_before(plan.first.cut)):
            if not setup.fits(local, size):
                raise WeightsMismatch(
                    f"{change.reason} Undo that, since max_memory_mb rules out running it here."
                )
            return self._decision(local, size, False, local)._replace(reason=change.reason)
        if len(self.session.traffic.requests) >= self.backlog and setup.fits(local, size):
            plan = alone
        return self._decision(plan, size, setup.can_finish_for(size), alone)

    def decide_redo(self, draft: Decision, size: Size, left_ms: float) -> Decision:
        """Chooses the pass for rows of `size` that were too close to call. `left_ms` remains of a fixed deadline."""
        surer, local = draft.plan.passes[-1], self.planner.local
        is_late = pass_times(surer, _sized(self.measured, size)).total_ms > MARGIN * left_ms
        plan = local if draft.can_finish and is_late else Plan(surer)
        return self._decision(plan, size, draft.can_finish, local)

    def decide_audit(self, first: Decision, is_aside: bool) -> Decision | None:
        """Chooses the pass to compare a call's first one with: a draft for an exact pass, and an exact one for a draft.

        If no caller waits for an exact pass, it goes where it takes least of the device, since a thread that computes there
        can hold the calls up for as long as it runs. A server gives it only the time that calls leave.
        """
        size, one, local = first.size, first.plan.first, self.planner.local
        if not one.trial:
            trial = self.audits and self.audits.trial
            is_possible = trial and self.session.suits(trial, size) and (trial.first.local or not self.outage)
            return self._decision(trial, size, first.can_finish, local) if trial and is_possible else None
        now = _sized(self.expected, size)

        def cost_ms(plan: Plan) -> float:
            times = plan_times(plan, now)
            return times.busy_ms + _WAITING_WEIGHT * times.total_ms if is_aside else times.total_ms

        plans = self._suiting(self.exact, size) or self._suiting(() if is_aside else self.planner.exact, size)
        if self.session.setup.memory:  # engines share no weights
            plans = [p for p in plans if p.first.cut == one.cut or (p.first.local and first.can_finish)]
        best = min(plans, key=cost_ms, default=None)
        return best and self._decision(best, size, first.can_finish, local)._replace(is_aside=is_aside)

    def source_cost(self, size_bytes: float, pixels: float, reply_bytes: float) -> SourceCost:
        """What it takes to send a picture as it came, and to decode it at either end."""
        costs = self.planner.costs
        device_ms, server_ms = (
            self.decoding_factor * end.decode_ms(pixels) for end in (costs.device, costs.server)
        )
        return SourceCost(size_bytes, device_ms, server_ms, reply_bytes)

    def _suiting(self, plans: Iterable[Plan], size: Size) -> list[Plan]:
        return [plan for plan in plans if self.session.suits(plan, size)]

    def _plan_for(self, size: Size, exact: bool) -> Plan:
        """The controller's plan, unless another that is ready is clearly better for an input of this size."""
        setup, is_barred = self.session.setup, exact and self.plan.first.trial
        if size == self.size and not is_barred and self.session.suits(self.plan, size):
            return self.plan
        now = _sized(self.expected, size)
        plans = self._suiting(self.exact if is_barred else (self.plan, *self.ready), size)
        plans = [one for one in plans if not (exact and one.first.trial)]
        if not plans:  # so the call must wait for an engine, or be refused
            every = self.planner.exact if exact else self.planner.plans(now)
            plans = self._suiting(every, size) or [one for one in every if setup.fits(one, size)]
        if not plans:
            assert setup.memory is not None
            raise setup.memory.refusal((one.first.cut for one in self.planner.allowed), size)
        return cheapest(plans, self.plan, self.planner, now)

    def _decision(self, plan: Plan, size: Size, can_finish: bool, alone: Plan) -> Decision:
        reason = None
        if can_finish and self.outage and not (plan.first.local and plan.first.trial):
            plan, reason = alone, self.outage.why
        elif can_finish and not self.session.limit.admits(Plan(plan.first), size):
            plan, reason = alone, self.session.limit.why
        measured = self.measured if size == self.size else _sized(self.measured, size)
        return Decision(plan, size, can_finish, reason, measured)


def _sized(conditions: Conditions, size: Size) -> Conditions:
    return replace(conditions, size_factor=size.factor, rows=size.rows, source=size.source)
