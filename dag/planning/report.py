"""The planner's choice as `/partition/best` returns it: with its reason and its rivals."""

from __future__ import annotations

import math
from functools import partial

from dag.graph.cuts import layer_states, resolve_cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.candidates import Candidate
from dag.planning.energy import power_on
from dag.planning.planner import Conditions, Planner, predict, slowest_stage_ms, stage_times, weighted
from shared.messages import Choice, PlanReport


def make_plan(planner: Planner, now: Conditions, runners_up: int = 3) -> PlanReport:
    """`runners_up` other cuts are listed with their best codec, and both end cuts even if a limit bars them."""
    score = partial(planner.score, now=now)
    ranked = sorted(planner.allowed, key=score)
    best = planner.improve(ranked[0] if ranked else None, now)
    ends = (c for c in planner.candidates if c.cut in (INPUT, OUTPUT) and c.device_ms < math.inf)
    by_cut: dict[str, Candidate] = {}
    for candidate in (*ranked, *sorted(ends, key=score)):
        by_cut.setdefault(candidate.cut, candidate)
    by_cut.pop(best.cut, None)
    rivals = [c for rank, c in enumerate(by_cut.values()) if rank < runners_up or c.cut in (INPUT, OUTPUT)]
    graph = planner.costs.graph
    return PlanReport(
        **dict(_choice(planner, best, now)),
        model=planner.costs.model,
        edge=planner.costs.edge,
        objective=planner.goal.objective,
        link=now.link,
        reason=_reason(planner, best, [c for c in rivals if c.cut in (INPUT, OUTPUT)], now),
        layer_states=layer_states(graph, resolve_cut(graph, best.cut)),
        runners_up=[_choice(planner, candidate, now) for candidate in rivals],
    )


def _choice(planner: Planner, candidate: Candidate, now: Conditions) -> Choice:
    times, power_w = stage_times(candidate, now), planner.goal.power_w
    return Choice(
        cut=candidate.cut,
        codec=candidate.codec.name,
        predicted_ms=predict(candidate, now),
        bytes_sent=round(candidate.up.size_bytes * now.size_factor),
        memory_mb=candidate.memory_bytes / 1e6,
        frames_per_s=1000 / max(slowest_stage_ms(times), 1e-6),
        estimated_energy_j=weighted(times, power_on(now.link, power_w)) / 1000 if power_w else None,
        agreement=candidate.agreement,
        breaks=planner.breaks(candidate),
    )


def _reason(planner: Planner, best: Candidate, ends: list[Candidate], now: Conditions) -> str:
    goal = planner.goal
    unit = {"latency": "ms", "throughput": "ms per frame", "energy": "mJ (an estimate)"}[goal.objective]

    def name(candidate: Candidate) -> str:
        ends = {OUTPUT: "running everything on the device", INPUT: f"sending the input as {candidate.codec}"}
        return ends.get(candidate.cut, f"cutting at {candidate.cut} with {candidate.codec}")

    first = name(best)
    clauses = [f"{first[0].upper()}{first[1:]} takes {planner.score(best, now):.1f} {unit}"]
    for end in ends:
        limit = planner.breaks(end)
        clauses.append(
            f"{name(end)} "
            + (f"is ruled out by {limit}" if limit else f"takes {planner.score(end, now):.1f}")
        )
    reason = "; ".join(clauses) + "."
    if best.trial and best.agreement != 1:
        trial = best.trial
        reason += f" The plan's agreement is {trial.agreement:.2%} ({trial.low:.2%} to {trial.high:.2%})."
    if goal.min_agreement is not None and planner.costs.calibration is None:
        reason += " Lossy codecs were not considered: run cutline calibrate on the bundle first."
    return reason
