"""Routing with drafts: comparing them with exact passes, and planning again when the inputs drift."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import lt
from typing import Literal

from dag.planning.costs import Costs
from dag.planning.plan import Check, Plan
from dag.planning.planner import Planner
from dag.planning.timing import plan_times
from edge_client.routing.auditor import Auditor
from edge_client.routing.records import Change, Decision, Size
from edge_client.routing.router import Router
from edge_client.routing.selection import Selection
from edge_client.routing.setup import Setup
from shared.calibration import Drift
from shared.messages import Audited
from shared.options import LARGEST, Goal

log = logging.getLogger("cutline")


def router_for(costs: Costs, setup: Setup, clock: Callable[[], float] = time.perf_counter) -> Router:
    level, calibration = setup.goal.min_agreement, costs.calibration
    if level and calibration and not setup.fixed:
        return AuditingRouter(costs, setup, clock, Auditor(calibration, level))
    return Router(costs, setup, clock)


class AuditingRouter(Router):
    def __init__(self, costs: Costs, setup: Setup, clock: Callable[[], float], auditor: Auditor) -> None:
        self.auditor, self._drift, self._has_stopped = auditor, Drift(), False
        super().__init__(costs, setup, clock)

    def _decide_first(self, plan: Plan, size: Size, change: Change | None) -> Decision:
        if tried := self._draft_to_try(plan, size) if change is None else None:
            decision = self._decide(self._compared(tried), size, self.with_tail(), lambda: self.local)
            return decision._replace(is_trial=True)
        is_compared = self.auditor.is_unproven and plan.first.trial
        decision = super()._decide_first(self._compared(plan) if is_compared else plan, size, change)
        if self._has_stopped and self._is_drafting(decision.plan):
            log.warning("Drafts have resumed.")
            self._has_stopped = False
        return decision

    def _draft_to_try(self, chosen: Plan, size: Size) -> Plan | None:
        tried = self.auditor.draft_to_try(chosen)
        if tried and not (self._is_ready(tried) and self._suits(tried, size)):
            self.auditor.give_up_trying()
            return None
        return tried

    def _compared(self, draft: Plan) -> Plan:
        """A server that gets the exact tensors can compare within the same request, if it takes every row as close."""
        first, scores = draft.first, self.auditor.calibration.scores
        if scores is None or first.local:
            return draft
        every_row = Check(scores, LARGEST, 1, 0, 1, self.costs.by_row)
        exact = (one.first for one in self._selections["call"].planner.exact if one.first.cut == first.cut)
        plans = (Plan(first, one, every_row) for one in exact)
        return next((plan for plan in plans if plan.redoes_on_server and self._is_ready(plan)), draft)

    def choose_audit(self, draft: Decision, is_aside: bool) -> Decision | None:
        """The exact pass to compare a draft with. If no caller waits for it, that is the one least in the way of calls."""
        with self._lock:
            now, size, first = self.estimates.conditions(draft.size), draft.size, draft.plan.first
            usual = plan_times(draft.plan, now)

            def cost_ms(plan: Plan) -> float:
                times = plan_times(plan, now)
                return times.overlap(usual) if is_aside else times.total_ms

            exact = [plan for plan in self._selections["call"].planner.exact if self._suits(plan, size)]
            exact = [
                plan
                for plan in exact
                if plan.first.local or self.health.state == "up" or not draft.can_finish
            ]
            if self.setup.memory:  # engines share no weights
                exact = [
                    plan
                    for plan in exact
                    if plan.first.cut == first.cut or (plan.first.local and draft.can_finish)
                ]
            ready = [
                plan
                for plan in exact
                if self.setup.is_loaded(plan.first) and (plan.first.cut == first.cut or self._is_ready(plan))
            ]
            best = min(ready or ([] if is_aside else exact), key=cost_ms, default=None)
            return best and self._decide(best, size, draft.can_finish, lambda: self.local)._replace(
                is_aside=is_aside
            )

    def learn_call(self, traits: Sequence[float], margins: Sequence[float]) -> Literal["now", "later"] | None:
        """After each first pass. Says whether a draft that passed its check is to be compared with an exact pass."""
        with self._lock:
            self.auditor.notice(traits, margins)
            return "now" if self.auditor.is_unproven else "later" if self.auditor.wants_audit() else None

    def learn_comparison(
        self, plan: Plan, errors: Sequence[float], agreement: float | None, was_accepted: bool
    ) -> None:
        with self._lock:
            self.auditor.add(plan, errors, agreement, was_accepted)

    def follow_drift(self) -> None:
        """Plan from now on as if the calibration had been made on the live inputs."""
        with self._lock:
            self.auditor.update()
            if (drift := self.auditor.drift) == self._drift:
                return
            plans = [self._local_draft, *(one.current for one in self._selections.values())]
            if not any(map(lt, drift, self._drift)) and not any(plan.first.trial for plan in plans):
                return  # it has only grown, and no draft is left to stop
            self._drift, was_drafting = drift, self._is_drafting(self.plan)
            self.costs = replace(self.costs, calibration=self.auditor.calibration.drifted(drift))
            now, suits = self._conditions(), partial(self._suits, size=self.size)
            for use, old in self._selections.items():
                planner = self._drifted(old.planner)
                ready = planner.plans(now, lambda one: self._is_ready(one) and suits(one)) or [
                    self._best(planner)
                ]
                self._selections[use] = Selection(planner, min(ready, key=partial(planner.score, now=now)))
            self._local_draft = self._selections["call"].planner.alone
            if was_drafting and not self._is_drafting(self.plan):
                log.warning(
                    "Drafts have stopped, since the inputs are unlike the calibration's. Answers are exact meanwhile."
                )
                self._has_stopped = True

    def _drifted(self, old: Planner) -> Planner:
        """A call waits for this, so the old planner's prices are kept where they hold."""
        if self.costs.calibration and not self.setup.codec and old.costs.payloads is self.costs.payloads:
            planner = copy.copy(old)  # a search may still be using the old one
            planner.recalibrate(self.costs.calibration)
            return planner
        return self._planner(type(old), old.goal)

    def _planner(self, kind: type[Planner], goal: Goal) -> Planner:
        """A pinned lossy codec gives way if it can no longer keep the level."""
        planner = super()._planner(kind, goal)
        may_be_lost = self.setup.codec and self._drift != Drift()
        if may_be_lost and all(plan.first.local for plan in planner.plans(self._conditions())):
            return kind(self.costs, goal, self.setup.cut)
        return planner

    def _is_drafting(self, last: Plan | None) -> bool:
        return bool(last and last.first.trial) and any(
            one.current.first.trial for one in self._selections.values()
        )

    def audited(self) -> Audited | None:
        with self._lock:
            return self.auditor.report(self._is_drafting(self.plan))
