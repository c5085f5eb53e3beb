"""The planner's choice as `/partition/best` returns it: with its reason and its rivals."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from dag.graph.cuts import Cut, layer_states, resolve_cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.candidates import Candidate
from dag.planning.costs import Costs
from dag.planning.energy import power_on
from dag.planning.planner import Planner
from dag.planning.timing import (
    Conditions,
    predict,
    redo_shares,
    sent_bytes,
    slowest_stage_ms,
    stage_times,
    weighted,
)
from shared.calibration import FLOAT32, INT8
from shared.messages import Choice, Crossing, Pass, PlanReport, RedoPass


def make_plan(planner: Planner, now: Conditions, runners_up: int = 3) -> PlanReport:
    """`runners_up` other cuts are listed with their best codec, and both end cuts even if a limit bars them."""
    score = partial(planner.score, now=now)
    ranked, best = sorted(planner.plans(now), key=score), planner.best(now)
    ends = (c for c in planner.candidates if c.cut in (INPUT, OUTPUT) and c.device_ms < math.inf)
    ends = (c for c in ends if planner.goal.min_agreement is None or c.trial is None)
    by_cut: dict[str, Candidate] = {}
    for candidate in (*ranked, *sorted(ends, key=score)):
        by_cut.setdefault(candidate.cut, candidate)
    by_cut.pop(best.cut, None)
    rivals = [c for rank, c in enumerate(by_cut.values()) if rank < runners_up or c.cut in (INPUT, OUTPUT)]
    graph = planner.costs.graph
    cut = resolve_cut(graph, best.cut)
    return PlanReport(
        **dict(_choice(planner, best, now)),
        model=planner.costs.model,
        edge=planner.costs.edge,
        objective=planner.goal.objective,
        link=now.link,
        slowdown=now.device_factor,
        reason=_reason(planner, best, [c for c in rivals if c.cut in (INPUT, OUTPUT)], now),
        layer_states=layer_states(graph, cut),
        crossing=_crossing(planner.costs, cut),
        runners_up=[_choice(planner, candidate, now) for candidate in rivals],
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


def describe(candidate: Candidate) -> Pass:
    device, server = candidate.precisions
    return Pass(
        cut=candidate.cut, codec=candidate.codec.name, device_precision=device, server_precision=server
    )


def _redo(candidate: Candidate) -> RedoPass | None:
    if (redo := candidate.redo) is None:
        return None
    return RedoPass(
        **dict(describe(redo.plan)), margin=redo.check.margin, on_server=candidate.redoes_on_server
    )


def _choice(planner: Planner, candidate: Candidate, now: Conditions) -> Choice:
    times, power_w = stage_times(candidate, now), planner.goal.power_w
    return Choice(
        **dict(describe(candidate)),
        redo=_redo(candidate),
        redo_share=redo_shares(candidate, now)[1],
        predicted_ms=predict(candidate, now),
        bytes_sent=round(sent_bytes(candidate, now)),
        memory_mb=candidate.memory_bytes / 1e6,
        frames_per_s=1000 / max(slowest_stage_ms(times), 1e-6),
        estimated_energy_j=weighted(times, power_on(now.link, power_w)) / 1000 if power_w else None,
        agreement=candidate.agreement,
        sure_agreement=candidate.sure_agreement,
        breaks=planner.breaks(candidate),
    )


def _name(candidate: Candidate) -> str:
    ends = {OUTPUT: "running everything on the device", INPUT: f"sending the input as {candidate.codec}"}
    name = ends.get(candidate.cut, f"cutting at {candidate.cut} with {candidate.codec}")
    pairs = zip(("device", "server"), candidate.precisions, strict=True)
    lower = [f"{precision} on the {end}" for end, precision in pairs if precision != FLOAT32]
    return f"{name} ({' and '.join(lower)})" if lower else name


def _reason(planner: Planner, best: Candidate, ends: list[Candidate], now: Conditions) -> str:
    goal = planner.goal
    unit = {"latency": "ms", "throughput": "ms per frame", "energy": "mJ (an estimate)"}[goal.objective]
    first = _name(best)
    clauses = [f"{first[0].upper()}{first[1:]} takes {planner.score(best, now):.1f} {unit}"]
    for end in ends:
        limit = planner.breaks(end)
        clauses.append(
            f"{_name(end)} "
            + (f"is ruled out by {limit}" if limit else f"takes {planner.score(end, now):.1f}")
        )
    return " ".join(["; ".join(clauses) + ".", *_remarks(planner, best, now), *planner.costs.warnings])


def _remarks(planner: Planner, best: Candidate, now: Conditions) -> Iterator[str]:
    costs = planner.costs
    if best.redo:
        how = "on the server, in float32" if best.redoes_on_server else f"by {_name(best.redo.plan)}"
        yield (
            f"The first pass is a draft: {redo_shares(best, now)[1]:.0%} of calls are too close to call and are "
            f"redone {how}. The time includes them, and only then is the agreement {best.agreement:.2%}."
        )
    elif best.trial and best.agreement != 1:
        yield f"The plan's agreement is {best.agreement:.2%} ({best.trial.low:.2%} to {best.trial.high:.2%})."
    if now.device_factor != 1:
        yield f"The device is taken to be {now.device_factor:g} times slower than its profile."
    if costs.offered is not None and OUTPUT not in costs.offered:
        yield "The device was measured without the model's code; to offer it cuts, add --source to cutline profile."
    if planner.goal.min_agreement is None:
        return
    if costs.calibration is None:
        yield "Lossy codecs were not considered: run cutline calibrate on the bundle first."
    elif costs.calibration.int8 and costs.offered is None and INT8 not in costs.device_ms_at:
        yield "The device's profile has no int8 times; on a CPU, cutline profile adds them."
