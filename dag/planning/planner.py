"""Finds the best plan for a graph, its costs, a goal and a link."""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial

from dag.graph.cuts import Cut, block_names, resolve_cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.branches import Branches
from dag.planning.costs import UNKNOWN_LEAKS, Costs
from dag.planning.drafts import calibrated_passes, with_redo, worthwhile_redos
from dag.planning.energy import Power, power_on
from dag.planning.passes import pass_at, prefix_passes, with_codec, with_trial
from dag.planning.plan import Pass, Plan
from dag.planning.timing import Conditions, plan_times, redo_shares
from shared.calibration import Calibration, Precisions
from shared.codecs import CODECS, FITTED, PIXELS, RATES, RAW, SOURCE, ZSTD, Codec, Fitted
from shared.errors import NoPlan
from shared.options import LINKS, Goal, Link

_TIME = Power(1, 1, 1, 1)  # latency is energy with every stage at one watt
# Redone calls are the slow tail. Up to this share of calls they count twice, so that a draft that is a little
# slower and seldom redone wins.
_TAIL = 0.1

Test = Callable[[Plan], bool]


class Planner:
    """Chooses plans for one model and goal. It prices passes once, so that planning for another link is quick.

    `cut` and `codec` pin that half of the choice. A redo may still use a surer codec, or stay on the device.
    `keep_input` refuses a pinned cut only if it sends the input itself, and not for what can be rebuilt from it.
    """

    def __init__(self, costs: Costs, goal: Goal, cut: Cut | None = None, codec: Codec | None = None) -> None:
        # With a level to keep, a server's lower precision is used only where it was measured.
        costs = (goal.min_agreement and costs.at(Precisions())) or costs
        may_send = goal.may_send or ()
        costs = costs.hiding(may_send) if goal.keep_input and cut is None else costs.letting_go(may_send)
        self.costs, self.goal = costs, goal
        self._graph, self._pinned_cut = costs.graph, cut
        self._earliest = resolve_cut(self._graph, goal.earliest_cut or INPUT).device
        self._branches = Branches(costs, goal.keep_input, self._earliest)
        self._trials = costs.calibration.by_pass if costs.calibration else {}
        self._codecs = [codec] if codec else self._useful_lossless_codecs()
        if codec is FITTED:  # only a level of agreement can vouch for a rate but the finest
            self._codecs = list(RATES if goal.min_agreement else RATES[:1])
        self.local = self.plan_at(resolve_cut(self._graph, OUTPUT), RAW)
        self.candidates = list(self._enumerate())  # of one pass each, whatever the limits
        if goal.min_agreement is not None:
            cuts = [cut.key] if cut else costs.offered
            drafts = calibrated_passes(costs, cuts, codec is not None, self._codecs, self._earliest)
            self.candidates += map(Plan, drafts)
        if isinstance(codec, Fitted):
            self._keep_fitted(codec)
        self._apply_limits()

    def _keep_fitted(self, codec: Fitted) -> None:
        """Leaves out the cuts that have no fit, and raises NoPlan if that is every one that uses the server."""
        cut, names = self._pinned_cut, block_names(self._graph)
        self.candidates = [plan for plan in self.candidates if plan.first.local or plan.first.trial]
        if not all(plan.first.local for plan in self.candidates) or (cut and cut.local):
            return
        where, command = "", "cutline calibrate BUNDLE SAMPLES" + f" --codecs {codec}" * (codec is not FITTED)
        if cut:  # a new calibration replaces the old, whose cuts other devices may be using
            wanted = dict.fromkeys([*(key[0] for key in self._trials if key[0] != OUTPUT), cut.key])
            where = f" at the cut {cut.name!r}"
            command += f" --cuts {shlex.quote(','.join(names.get(key, key) for key in wanted))}"
        raise NoPlan(
            f"The codec {codec} needs a calibration, and none has it{where}. On the server, run: {command}"
        )

    def recalibrate(self, calibration: Calibration) -> None:
        """Replaces the figures of agreement for the same passes. An earlier shallow copy keeps its own."""
        for name in ("exact", "_redos", "alone", "alone_ms"):
            vars(self).pop(name, None)
        self.costs, self._trials = replace(self.costs, calibration=calibration), calibration.by_pass
        self.candidates = [
            Plan(plan.first._replace(trial=self._trials[trial.key])) if (trial := plan.first.trial) else plan
            for plan in self.candidates
        ]
        self._apply_limits()

    def _apply_limits(self) -> None:
        limits = [(plan, self.breaks(plan)) for plan in self.candidates]
        self.allowed = [plan for plan, limit in limits if not limit]
        inexact = (plan for plan, limit in limits if limit == "min_agreement")
        can_check = self.costs.calibration and self.costs.calibration.scores is not None
        self.drafts = [plan for plan in inexact if can_check and plan.first.trial and plan.first.trial.checks]

    @cached_property
    def exact(self) -> list[Plan]:
        """The plans within the limits that a draft can be compared with."""
        return [plan for plan in self._redos if plan.first.trial is None and plan.first.codec.exact]

    @cached_property
    def _redos(self) -> list[Plan]:
        """The plans that may redo a draft. They may leave a pinned codec, and may run wholly on the device."""
        cut, is_lossy = self._pinned_cut, not self._codecs[0].exact
        plans = Planner(self.costs, self.goal, cut).allowed if is_lossy else self.allowed
        return plans + [self.local] * (cut is not None and not self.breaks(self.local))

    def _useful_lossless_codecs(self) -> list[Codec]:
        measured = {name for payload in self.costs.payloads.values() for name in payload.packed_bytes}
        if self.costs.takes_photos and (self._pinned_cut is None or self._pinned_cut.key == INPUT):
            measured.add(SOURCE.name)
        return [codec for name, codec in CODECS.items() if codec is RAW or name in measured]

    def plan_at(self, cut: Cut, codec: Codec) -> Plan:
        return self._calibrated(pass_at(self.costs, cut, codec, self._earliest))

    def _calibrated(self, one: Pass) -> Plan:
        return Plan(with_trial(self.costs, one, self._trials.get((one.cut, one.codec.name, Precisions()))))

    def repriced(self, plan: Plan) -> Plan:
        """Returns another planner's plan for the same machines, at this planner's costs."""

        def fresh(one: Pass) -> Pass:
            return with_trial(
                self.costs,
                with_codec(self.costs, one, resolve_cut(self._graph, one.cut), one.codec),
                one.trial,
            )

        return Plan(fresh(plan.first), plan.redo and fresh(plan.redo), plan.check)

    def _enumerate(self) -> Iterator[Plan]:
        pinned, offered = self._pinned_cut, self.costs.offered
        offered = None if offered is None else set(offered)
        if pinned:
            yield from (self.plan_at(pinned, codec) for codec in self._codecs)
            return
        if offered is None or OUTPUT in offered:
            yield self.local
        for one in prefix_passes(self.costs, self._codecs, self._earliest):
            if offered is None or one.cut in offered:
                yield self._calibrated(one)

    def breaks(self, plan: Plan) -> str | None:
        """Returns the first limit that rules a plan out, if any. Its redo was chosen to keep them all."""
        goal, first = self.goal, plan.first
        if goal.keep_input and first.exposes_input:
            return "keep_input"
        if not first.reaches_earliest:
            return "earliest_cut"
        if goal.max_memory_mb is not None and plan.memory_bytes > goal.max_memory_mb * 1e6:
            return "max_memory_mb"
        if first.device_ms == math.inf:
            return "the device's profile"
        return "min_agreement" if plan.sure_agreement < (goal.min_agreement or 0) else None

    def score(self, plan: Plan, now: Conditions) -> float:
        """Returns what the planner minimises: the cost, with redos weighed extra where a caller waits for each call."""
        redone = redo_shares(plan, now)[1] if self.goal.objective == "latency" else 0
        return self.cost(plan, now, 1 + _TAIL / max(redone, _TAIL) if redone else 1)

    def cost(self, plan: Plan, now: Conditions, redo_weight: float = 1) -> float:
        """Returns a plan's cost by the objective: milliseconds per call or per frame, or millijoules."""
        times = plan_times(plan, now, redo_weight)
        if self.goal.objective == "throughput":
            return times.slowest_ms + 1e-4 * times.total_ms  # among equals, the one with less delay
        return times.total_ms if self.goal.objective == "latency" else times.energy_mj(self._power(now.link))

    def _power(self, link: Link) -> Power:
        return (
            power_on(link, self.goal.power_w)
            if self.goal.objective == "energy" and self.goal.power_w
            else _TIME
        )

    def best(self, now: Conditions) -> Plan:
        """Returns the best plan. If none is allowed, it raises NoPlan and names the limit that binds."""
        score = partial(self.score, now=now)
        best = min(self.allowed, key=score, default=None)
        if self._pinned_cut is None and self.costs.offered is None and self._codecs[0].exact:
            # `pixels` differs from `zstd` only on images.
            twins = PIXELS in self._codecs and not self._branches.hold_images
            for codec in (one for one in self._codecs if one is not SOURCE and not (twins and one is ZSTD)):
                best = self._across_branches(codec, now, best)
        best = min([*filter(None, [best]), *self._drafted(now, best)], key=score, default=None)
        if best is None:
            raise self._nothing_fits()
        return best

    def _across_branches(self, codec: Codec, now: Conditions, best: Plan | None) -> Plan | None:
        for cut in self._branches.better_cuts(codec, now, self._power(now.link), lambda: best):  # noqa: B023
            plan = self.plan_at(cut, codec)
            if not self.breaks(plan) and (best is None or self.score(plan, now) < self.score(best, now)):
                best = plan
        return best

    def plans(self, now: Conditions, admits: Test = lambda plan: True) -> list[Plan]:
        """Lists the allowed plans at prefixes and calibrated cuts, whose passes all satisfy `admits`."""
        return [*filter(admits, self.allowed), *self._drafted(now, None, admits)]

    def _drafted(
        self, now: Conditions, rival: Plan | None, admits: Test = lambda plan: True
    ) -> Iterator[Plan]:
        """Yields each draft that could beat `rival`, with its best redo."""
        score, goal = partial(self.score, now=now), self.goal
        bound = score(rival) if rival else math.inf
        drafts = [draft.first for draft in self.drafts if admits(draft) and score(draft) < bound]
        if not drafts or goal.min_agreement is None:
            return
        redos = list(filter(admits, [*self._redos, *filter(None, [rival])]))

        @cache
        def redos_at(cut: str | None) -> list[Pass]:
            return list(worthwhile_redos((one for one in redos if cut in (None, one.first.cut)), score))

        for draft in drafts:
            # Engines do not share weights, so under a memory limit both passes stop at one cut.
            surer = redos_at(draft.cut) + ([] if goal.max_memory_mb else redos_at(None) + redos_at(OUTPUT))
            plans = filter(None, (with_redo(self.costs, draft, one, goal.min_agreement) for one in surer))
            if found := min((p for p in plans if not self.breaks(p) and admits(p)), key=score, default=None):
                yield found

    @cached_property
    def alone(self) -> Plan:
        """The best plan that needs no server, whatever the limits."""
        now = Conditions(LINKS["lan"])
        known = self.plans(now, lambda one: one.first.local) or [self.local]
        return min(known, key=lambda one: plan_times(one, now).total_ms)

    @cached_property
    def alone_ms(self) -> float:
        return plan_times(self.alone, Conditions(LINKS["lan"])).total_ms

    def _nothing_fits(self) -> NoPlan:
        goal = self.goal
        order = ["keep_input", "earliest_cut", "max_memory_mb", "the device's profile", "min_agreement"]
        plan = min(self.candidates, key=lambda c: (-order.index(self.breaks(c) or ""), c.memory_bytes))
        limit, nearest = self.breaks(plan), plan.first
        detail = {
            "keep_input": "would send the input, or what it can be rebuilt from",
            "earliest_cut": f"lies before {goal.earliest_cut!r}",
            "max_memory_mb": f"needs {nearest.memory_bytes / 1e6:.2f} MB on the device",
            "min_agreement": f"was not calibrated to agree that well with the codec {nearest.codec}; "
            "name them in cutline calibrate --cuts and --codecs, or choose a finer codec",
        }.get(limit or "", "has layers that the device did not measure; run cutline profile there")
        setting = f"{limit}={getattr(goal, limit)}" if limit in Goal.model_fields else limit
        masks = [
            name for name in self.costs.input_names if "mask" in name and name not in (goal.may_send or ())
        ]
        hint = (
            f" If the mask may leave the device, add may_send={masks}." if goal.keep_input and masks else ""
        )
        if self.costs.private and self.costs.leaks is None:
            hint = f" {UNKNOWN_LEAKS}"
        return NoPlan(f"No plan fits within {setting}. The nearest, the cut {nearest.cut!r}, {detail}.{hint}")
