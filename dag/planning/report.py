"""The planner's choice as `/partition/best` returns it: with its reason and its rivals."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from dag.graph.cuts import Cut, layer_states, resolve_cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.costs import UNKNOWN_LEAKS, Costs
from dag.planning.energy import power_on
from dag.planning.plan import Pass, Plan
from dag.planning.planner import Planner
from dag.planning.timing import Conditions, plan_times, redo_shares, sent_bytes
from shared.calibration import FLOAT32
from shared.messages import Choice, Crossing, PlanReport, RedoPass, Stages


def make_plan(planner: Planner, now: Conditions, runners_up: int = 3) -> PlanReport:
    """`runners_up` other cuts are listed with their best codec, and both end cuts even if a limit bars them."""
    score = partial(planner.score, now=now)
    ranked, best = sorted(planner.plans(now), key=score), planner.best(now)
    by_cut: dict[str, Plan] = {}
    for plan in (*ranked, *sorted(planner.ends(), key=score)):
        by_cut.setdefault(plan.first.cut, plan)
    by_cut.pop(best.first.cut, None)
    ends = {cut: plan for cut, plan in by_cut.items() if cut in (INPUT, OUTPUT)}
    rivals = [plan for rank, (cut, plan) in enumerate(by_cut.items()) if rank < runners_up or cut in ends]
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
        reason=_reason(planner, best, list(ends.values()), now),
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


def _name(one: Pass) -> str:
    ends = {OUTPUT: "running everything on the device", INPUT: f"sending the input as {one.codec}"}
    name = ends.get(one.cut, f"cutting at {one.cut} with {one.codec}")
    lower = [
        f"{precision} on the {end}"
        for end, precision in one.precisions._asdict().items()
        if precision != FLOAT32
    ]
    return f"{name} ({' and '.join(lower)})" if lower else name


def _reason(planner: Planner, best: Plan, ends: list[Plan], now: Conditions) -> str:
    goal = planner.goal
    unit = {"latency": "ms", "throughput": "ms per frame", "energy": "mJ (an estimate)"}[goal.objective]
    first = _name(best.first)
    clauses = [f"{first[0].upper()}{first[1:]} takes {planner.cost(best, now):.1f} {unit}"]
    for end in ends:
        limit = planner.breaks(end)
        clauses.append(
            f"{_name(end.first)} "
            + (f"is ruled out by {limit}" if limit else f"takes {planner.cost(end, now):.1f}")
        )
    return " ".join(["; ".join(clauses) + ".", *_remarks(planner, best, now), *planner.costs.warnings])


def _remarks(planner: Planner, best: Plan, now: Conditions) -> Iterator[str]:
    costs, trial = planner.costs, best.first.trial
    if best.redo:
        how = (
            f"on the server, in {best.redo.precisions.server}"
            if best.redoes_on_server
            else f"by {_name(best.redo)}"
        )
        yield (
            f"The first pass is a draft: {redo_shares(best, now)[1]:.0%} of calls are too close to call and are "
            f"redone {how}. The time includes them, and only then is the agreement {best.agreement:.2%}."
        )
    elif trial and best.agreement != 1:
        yield f"The plan's agreement is {best.agreement:.2%} ({trial.low:.2%} to {trial.high:.2%})."
    if costs.private:
        yield UNKNOWN_LEAKS if costs.leaks is None else "Cuts that do not hide the input are ruled out."
    if now.device_factor != 1:
        yield f"The device is taken to be {now.device_factor:g} times slower than its profile."
    if now.server_factor != 1:
        yield f"The server is taken to be {1 / now.server_factor:g} times faster than its profile."
    if costs.offered is not None and OUTPUT not in costs.offered:
        yield "The device was measured without the model's code; to offer it cuts, add --source to cutline profile."
    if planner.goal.min_agreement is None:
        return
    if costs.calibration is None:
        yield "Lossy codecs were not considered: run cutline calibrate on the bundle first."
    elif costs.offered is None and costs.calibration.answers and len(costs.device.times) == 1:
        yield "The device's profile has no int8 times; on a CPU, cutline profile adds them."
