"""What the controller knows of one version of the model on one server, and the route that follows from it."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from functools import partial

from dag.graph.nodes import INPUT, Value
from dag.planning.costs import Costs, Payload
from dag.planning.plan import Pass, Plan
from dag.planning.planner import Planner
from dag.planning.timing import Conditions
from edge_client.adapt.choice import Choice
from edge_client.adapt.estimates import TIMED_BYTES, Estimates
from edge_client.adapt.quality import Auditor
from edge_client.adapt.records import ABOUT_THE_INPUT, REFUSALS, Record, Size, Use
from edge_client.adapt.route import Route
from edge_client.adapt.sharing import SharingPlanner, frames_in_flight
from edge_client.session import Session
from shared.calibration import Drift
from shared.codecs import RAW
from shared.errors import DeadlineExceeded, TooLarge

_PROBE_MS = 25  # a probe is as large as takes this long, which is enough to time


class Replica:
    """Learns and plans for one session, and sends nothing. Once a controller has it, only that controller changes it."""

    def __init__(self, session: Session, costs: Costs) -> None:
        self.session, self.costs, setup = session, costs, session.setup
        self.estimates, self.probed_at = Estimates(), -math.inf
        self.size = Size()  # of the last call
        self.last_pass: Pass | None = None
        self.is_spare = False  # calls go to another server
        level, self._drift = setup.goal.min_agreement, Drift()
        self.auditor = None
        if level and session.bundle and not setup.fixed:
            self.auditor = Auditor(costs.calibration, session.bundle.manifest.meaning, level)
        planner = self._planner("call")
        self.choices: dict[Use, Choice] = {"call": Choice(planner, setup.fixed or planner.local)}
        self._whole = Plan(Pass(INPUT, RAW, None, costs.server.engine))  # a server starts with its engine

    # Learning

    def learn(self, record: Record, is_quiet: bool) -> None:
        """Learns from a call's record. Unless it `is_quiet`, background work shared the machines with its passes."""
        session, health = self.session, self.session.health
        if record.is_answered:
            self.last_pass = record.attempts[0].decision.plan.first
            self.size = record.attempts[0].decision.size
        for attempt in record.attempts:
            decision, error = attempt.decision, attempt.error
            self.estimates.add_attempt(attempt, is_quiet)
            is_busy = isinstance(error, DeadlineExceeded) and attempt.is_outrun
            if attempt.trip:
                health.answered(decision.plan.first)
            elif isinstance(error, TooLarge):
                session.limit = session.limit.after(
                    decision.plan.first, decision.size, attempt.sent_bytes, str(error)
                )
            elif error and not (is_busy or isinstance(error, REFUSALS + ABOUT_THE_INPUT)):
                health.call_failed(error)
                if isinstance(error, DeadlineExceeded):  # other failures say nothing of the bandwidth
                    self.estimates.byte_ms.clear()
        if record.decoding:
            taken_ms, pixels = record.decoding
            guessed_ms = self.costs.device.decode_ms(pixels) * self.estimates.device.value
            self.estimates.decoding.add(taken_ms / guessed_ms if guessed_ms else 1)
        if self.auditor:
            self.auditor.add(record, self.choices[record.use].saving)

    def learn_payloads(self, payloads: dict[Value, Payload]) -> None:
        """Plans from now on for inputs that compress like these."""
        self.costs = self.costs.with_payloads(payloads)
        for use, old in self.choices.items():
            planner = self._planner(use)
            self.choices[use] = Choice(planner, planner.repriced(old.plan))

    def update(self, may_search: bool = False) -> None:
        """Brings the estimates up to date, and plans as if the calibration had been made on the live inputs."""
        self.estimates.update(self.session.probes)
        if not self.session.health.outage:
            self.session.health.made_engine(self._whole.first)
        if not (self.auditor and self.auditor.calibration) or (drift := self.auditor.update()) == self._drift:
            return
        is_drafting = any(choice.plan.first.trial for choice in self.choices.values())
        if not (is_drafting or self.auditor.is_doubted or may_search):
            return
        calibration = self.auditor.calibration.drifted(drift)
        self._drift, self.costs = drift, replace(self.costs, calibration=calibration)
        for use, old in self.choices.items():
            if self.session.setup.codec:
                planner = self._planner(use)
            else:  # the prices hold, and a route may still be using the old one
                (planner := copy.copy(old.planner)).recalibrate(calibration)
            plans = planner.plans(now := self.now, lambda one: self.is_ready(one) and self._suits(one))
            best = min(plans or [planner.best(now)], key=partial(planner.score, now=now))
            self.choices[use] = Choice(planner, best)

    # Planning

    def _planner(self, use: Use) -> Planner:
        goal, cut, codec, can_finish, *_ = self.session.setup
        kind = Planner
        if use != "call" and goal.objective != "energy":
            goal, first = goal.model_copy(update={"objective": "throughput"}), self.choices["call"].planner
            may_share = use == "stream" and cut is None and can_finish and not first.breaks(first.local)
            kind = SharingPlanner if may_share else Planner
        planner = kind(self.costs, goal, cut, codec)
        # A pinned lossy codec gives way if it can no longer keep the level.
        if codec and self._drift != Drift() and all(one.first.local for one in planner.plans(self.now)):
            return kind(self.costs, goal, cut)
        return planner

    @property
    def now(self) -> Conditions:
        return self.estimates.conditions(self.size)

    def is_ready(self, plan: Plan) -> bool:
        health, runner = self.session.health, self.session.runner
        return all(health.has_engine(one) and runner.is_loaded(one) for one in plan.passes)

    def _suits(self, plan: Plan) -> bool:
        return self.session.suits(plan, self.size)

    def first_plan(self) -> Plan:
        """Takes the best plan to start with, whether or not its engines are made yet."""
        choice = self.choices["call"]
        if not self.session.setup.fixed:
            choice.search(self.now, self._suits)
            choice.plan = choice.best
        return choice.plan

    def replan(self, use: Use, may_search: bool) -> None:
        """Moves to the best plan that is loaded. With `may_search`, it searches all plans if conditions have changed."""
        if use not in self.choices:
            self.choices[use] = Choice(self._planner(use), self.choices["call"].plan)
        choice, now, setup = self.choices[use], self.now, self.session.setup
        if setup.fixed:
            return
        engines = self.session.health.engines, self.session.runner.engines
        may_search = may_search and setup.adaptive and not self.session.health.outage
        if may_search := may_search and choice.has_moved(now):
            choice.search(now, self._suits)
        if may_search or choice.listed_for != engines:
            choice.list_ready(now, self.is_ready)
            choice.listed_for = engines
        choice.switch(now, self._suits)

    def wanted(self, use: Use) -> Plan | None:
        """The plan whose engines are worth making now, if there is one."""
        choice, now = self.choices[use], self.now
        best, planner = choice.best, choice.planner
        if self.session.health.outage or self.is_ready(best) or not self._suits(best):
            return None
        # Making an engine is work for a CPU, as decoding is, even where a GPU runs it.
        ours, theirs = (end.decode_ms(1) for end in (self.costs.device, self.costs.server))
        slowness = now.device_factor * (ours / theirs if ours and theirs else 1)
        engines = sum(
            (not self.session.health.has_engine(one)) + slowness * (not self.session.runner.is_loaded(one))
            for one in best.passes
        )
        present = planner.score(choice.plan, now) if self._suits(choice.plan) else math.inf
        cost, making_s = planner.score(best, now), engines * self.session.load_s
        return best if choice.challenger.pays(best.first.cut, cost, present, making_s) else None

    def cost(self, use: Use) -> float:
        choice = self.choices[use]
        return choice.planner.score(choice.plan, self.now)

    def route(self, use: Use, is_disturbed: bool = False) -> Route:
        choice, estimates, size = self.choices[use], self.estimates, self.size
        planner, plan, now = choice.planner, choice.plan, self.now
        alone = self.choices["call"].planner.alone
        may_share = isinstance(planner, SharingPlanner) and self.is_ready(planner.local)
        backlog = planner.pace(plan, now).backlog if may_share else math.inf  # type: ignore[attr-defined]
        window = 1 if use == "call" else frames_in_flight(plan, now, use == "latest", backlog < math.inf)
        return Route(
            self.session,
            planner,
            plan,
            size,
            expected=now,
            measured=estimates.conditions(size, is_wary=False),
            ready=choice.ready,
            exact=choice.exact,
            alone=alone if self.is_ready(alone) else planner.local,
            outage=self.session.health.outage,
            audits=self.auditor.policy(use, plan, window) if self.auditor else None,
            decoding_factor=estimates.decoding.value,
            is_disturbed=is_disturbed,
            window=window,
            backlog=backlog,
        )

    def probe_bytes(self, most_bytes: int) -> int:
        return min(max(round(_PROBE_MS / self.estimates.byte_ms.value), TIMED_BYTES), most_bytes)

    def remote_plans(self) -> list[Plan]:
        """Returns the plans in use that need the server, or else the plan whose engine a server starts with."""
        plans = (choice.plan for choice in self.choices.values())
        return [plan for plan in plans if not all(one.local for one in plan.passes)] or [self._whole]
