"""The planner's choice as `/partition/best` returns it: with its reason and its rivals."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial

from dag.graph.cuts import Cut, layer_states, resolve_cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.costs import UNKNOWN_LEAKS, Costs
from dag.planning.energy import power_on
from dag.planning.plan import Plan
from dag.planning.planner import Planner
from dag.planning.timing import Conditions, plan_times, redo_shares, sent_bytes
from shared.calibration import FLOAT32
from shared.messages import Choice, Crossing, PassSummary, PlanReport, RedoPass, Stages
from shared.options import Goal

_ENDS = {OUTPUT: "all on the device", INPUT: "all on the server"}


def plans_by_cut(planner: Planner, now: Conditions) -> dict[str, Plan]:
    """Returns the best plan at each cut that the planner knows, best first. Cuts that a limit rules out come last."""
    score, found = partial(planner.score, now=now), dict[str, Plan]()
    for plan in (planner.best(now), *sorted(planner.plans(now), key=score)):
        found.setdefault(plan.first.cut, plan)
    barred = [
        one for one in planner.candidates if one.first.cut not in found and one.first.device_ms < math.inf
    ]
    for plan in sorted(barred, key=lambda one: (one.first.trial is not None, score(one))):
        found.setdefault(plan.first.cut, plan)
    return found


def make_plan(planner: Planner, now: Conditions, runners_up: int = 3) -> PlanReport:
    """Returns the best plan with `runners_up` other cuts, and with both ends even if a limit rules them out."""
    best, *others = plans_by_cut(planner, now).values()
    ends = [plan for plan in others if plan.first.cut in _ENDS]
    rivals = [
        plan
        for rank, plan in enumerate(others)
        if plan.first.cut in _ENDS or (rank < runners_up and not planner.breaks(plan))
    ]
    graph = planner.costs.graph
    cut = resolve_cut(graph, best.first.cut)
    return PlanReport(
        **dict(_choice(planner, best, now)),
        model=planner.costs.model,
        edge=planner.costs.edge,
        objective=planner.goal.objective,
        link=now.link,
        slowdown=now.device_factor,
        server_speedup=float(f"{1 / now.server_factor:.12g}"),
        reason=_reason(planner, best, ends, now),
        layer_states=layer_states(graph, cut),
        crossing=_crossing(planner.costs, cut),
        runners_up=[_choice(planner, plan, now) for plan in rivals],
    )


def _crossing(costs: Costs, cut: Cut) -> list[Crossing]:
    return [
        Crossing(
            layer=value[0],
            output=value[1],
            size_bytes=round(costs.payloads[value].size_bytes),
            users=[
                user for user in costs.graph.consumers[value] if user not in cut.device and user != OUTPUT
            ],
        )
        for value in cut.crossing
    ]


def _choice(planner: Planner, plan: Plan, now: Conditions) -> Choice:
    times, power_w, redo = plan_times(plan, now), planner.goal.power_w, None
    if plan.redo and plan.check:
        redo = RedoPass(
            **dict(plan.redo.summary()), margin=plan.check.margin, on_server=plan.redoes_on_server
        )
    return Choice(
        **dict(plan.first.summary()),
        redo=redo,
        redo_share=redo_shares(plan, now)[1],
        predicted_ms=Stages(**times.stages()),
        bytes_sent=round(sent_bytes(plan, now)),
        memory_mb=plan.memory_bytes / 1e6,
        frames_per_s=1000 / max(times.slowest_ms, 1e-6),
        estimated_energy_j=times.energy_mj(power_on(now.link, power_w)) / 1000 if power_w else None,
        agreement=plan.agreement,
        sure_agreement=plan.sure_agreement,
        breaks=planner.breaks(plan),
    )


def in_words(one: PassSummary, names: Mapping[str, str]) -> str:
    """Returns a pass in words, such as "a cut after layer2, sending zstd". `names` has other names for cuts."""
    ends = {"device": one.device_precision, "server": one.server_precision}
    lower = {end: precision for end, precision in ends.items() if precision != FLOAT32}
    if one.cut in _ENDS:
        words = _ENDS[one.cut] + "".join(f" in {precision}" for precision in lower.values())
    else:
        words = f"a cut after {names.get(one.cut, one.cut)}"
        words += "".join(f", with {precision} on the {end}" for end, precision in lower.items())
    return words if one.cut == OUTPUT else f"{words}, sending {one.codec}"


def capitalised(words: str) -> str:
    return words[0].upper() + words[1:]


def about_agreement(plan: Plan, redo_share: float, goal: Goal, names: Mapping[str, str]) -> Iterator[str]:
    """Yields the sentences that say how often a plan's answers differ from the model's. An exact plan has none."""
    if plan.agreement is None:
        yield "Its codec is lossy and was not calibrated, so answers may differ from the model's."
    elif plan.first.trial:
        level = f", and at least {goal.min_agreement * 100:g}% must" if goal.min_agreement else ""
        yield (
            f"It is a draft, so answers may differ from the model's: {plan.agreement:.2%} are predicted to agree{level}."
        )
    if plan.redo:
        yield (
            f"Close calls are redone ({in_words(plan.redo.summary(), names)}). "
            f"They are {redo_share:.0%} of the calls, and the figures include them."
        )


def caveats(planner: Planner) -> Iterator[str]:
    """Yields the warnings that hold for all of a planner's plans, on any link."""
    costs = planner.costs
    if costs.private and costs.leaks is None:
        yield UNKNOWN_LEAKS
    if costs.offered is not None and OUTPUT not in costs.offered:
        yield "The device was measured without the model's code; to offer it cuts, add --source to cutline profile."
    if planner.goal.min_agreement is not None:
        if costs.calibration is None:
            yield "Lossy codecs were not considered: run cutline calibrate on the bundle first."
        elif costs.offered is None and costs.calibration.answers and len(costs.device.times) == 1:
            yield "The device's profile has no int8 times; on a CPU, cutline profile adds them."
    yield from costs.warnings


def _reason(planner: Planner, best: Plan, ends: list[Plan], now: Conditions) -> str:
    """Returns the sentences that compare the best plan with both ends, and then any caveats."""
    goal, costs = planner.goal, planner.costs
    unit = {"latency": "ms", "throughput": "ms per frame", "energy": "mJ (an estimate)"}[goal.objective]

    def outcome(plan: Plan) -> str:
        words, limit = capitalised(in_words(plan.first.summary(), {})), planner.breaks(plan)
        taken = f"is ruled out by {limit}" if limit else f"takes {planner.cost(plan, now):.1f} {unit}"
        return f"{words}{',' * (', ' in words)} {taken}."

    sentences = [
        outcome(best),
        *about_agreement(best, redo_shares(best, now)[1], goal, {}),
        *map(outcome, ends),
    ]
    if costs.private and costs.leaks is not None:
        sentences.append("Cuts that do not hide the input are ruled out.")
    if now.device_factor != 1:
        sentences.append(f"The device is taken to be {now.device_factor:g} times slower than its profile.")
    if now.server_factor != 1:
        sentences.append(
            f"The server is taken to be {1 / now.server_factor:g} times faster than its profile."
        )
    return " ".join([*sentences, *caveats(planner)])
