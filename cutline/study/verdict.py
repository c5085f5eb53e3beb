"""The answer for one link: the best plan in words, what it gains, and where that changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cutline.study.links import Scenario
from cutline.study.result import figure
from dag.graph.nodes import INPUT, OUTPUT
from shared.messages import Choice, PassSummary, PlanReport
from shared.options import Link

Ask = Callable[[Link], PlanReport]

_SLOWEST_MBPS, _FASTEST_MBPS = 0.01, 10_000
_CLOSE_ENOUGH = 1.03
_ENDS = {OUTPUT: "all on the device", INPUT: "all on the server"}


@dataclass(frozen=True)
class Verdict:
    """An end that the limits rule out has no time and no gain. The gains are in what the objective counts."""

    link: str
    plan: str  # in words
    cut: str
    codec: str
    time_ms: float
    measured: bool  # or else predicted
    local_ms: float | None
    remote_ms: float | None
    gain_on_local: float | None
    gain_on_remote: float | None
    below_mbps: float | None  # under this bandwidth, at the same round trip, another cut is predicted to win
    above_mbps: float | None
    text: str


def in_words(plan: PassSummary, names: Mapping[str, str]) -> str:
    """`names` has the blocks that cuts are the ends of."""
    ends = {"device": plan.device_precision, "server": plan.server_precision}
    lower = {end: precision for end, precision in ends.items() if precision != "float32"}
    if plan.cut in _ENDS:
        words = _ENDS[plan.cut] + "".join(f" in {precision}" for precision in lower.values())
    else:
        words = f"a cut after {names.get(plan.cut, plan.cut)}"
        words += "".join(f", with {precision} on the {end}" for end, precision in lower.items())
    return words if plan.cut == OUTPUT else f"{words}, sending {plan.codec}"


def _change(ask: Ask, link: Link, cut: str, limit_mbps: float) -> tuple[float, PlanReport] | None:
    """The bandwidth, on the way to this limit, at which another cut wins."""

    def at(rate: float) -> PlanReport:
        return ask(link.model_copy(update={"bandwidth_mbps": rate}))

    same, other, found = link.bandwidth_mbps, limit_mbps, at(limit_mbps)
    if found.cut == cut:
        return None
    while max(same, other) > _CLOSE_ENOUGH * min(same, other):
        if (plan := at(middle := math.sqrt(same * other))).cut == cut:
            same = middle
        else:
            other, found = middle, plan
    return float(f"{other:.2g}"), found


def _cost(choice: Choice, objective: str) -> float:
    if objective == "throughput":
        return 1 / choice.frames_per_s
    return choice.estimated_energy_j or 0 if objective == "energy" else choice.predicted_ms.total


def verdict_for(
    scenario: Scenario,
    ask: Ask,
    names: Mapping[str, str],
    winner: PassSummary | None = None,
    measured_ms: Mapping[str, float] | None = None,
) -> Verdict:
    """`measured_ms` is by cut, and `winner` is the plan that was quickest when they were measured."""
    report, measured_ms = ask(scenario.link), measured_ms or {}
    best, choices = winner or report, {choice.cut: choice for choice in (*report.runners_up, report)}
    objective = report.objective

    def time_of(cut: str) -> float:
        return measured_ms[cut] if cut in measured_ms else choices[cut].predicted_ms.total

    def timed(cut: str) -> str:
        return f"{figure(time_of(cut))} ms" + ", as predicted" * (
            bool(measured_ms) and cut not in measured_ms
        )

    def cost(cut: str) -> float:
        return max(time_of(cut) if objective == "latency" else _cost(choices[cut], objective), 1e-9)

    allowed = [cut for cut in _ENDS if cut in choices and not choices[cut].breaks]
    gains = {cut: cost(cut) / cost(best.cut) for cut in allowed}
    words, quality = in_words(best, names), "thrifty" if objective == "energy" else "fast"
    aim = {
        "throughput": f" a call and {report.frames_per_s:.3g} frames a second",
        "energy": f" and an estimated {report.estimated_energy_j or 0:.3g} J",
    }.get(objective, "")
    sentences = [f"{scenario.name}: {words[0].upper()}{words[1:]}, in {timed(best.cut)}{aim}."]
    if compared := [
        f"{gain:.{1 if gain >= 2 else 2}f}\u00d7 as {quality} as {_ENDS[cut]} ({timed(cut)})"
        for cut, gain in gains.items()
        if cut != best.cut
    ]:
        sentences.append(f"That is {' and '.join(compared)}.")
    sentences += [
        f"{_ENDS[cut].capitalize()} is ruled out by {choices[cut].breaks}."
        for cut in _ENDS
        if cut in choices and cut not in allowed
    ]
    rate = scenario.link.bandwidth_mbps
    below, above = (
        _change(ask, scenario.link, report.cut, limit)
        for limit in (min(_SLOWEST_MBPS, rate), max(_FASTEST_MBPS, rate))
    )
    if best.cut != report.cut:
        sentences.append(
            f"The planner had expected the best to be {in_words(report, names)} ({timed(report.cut)})."
        )
        below = above = None
    elif not (below or above):
        sentences.append(f"At a round trip of {scenario.link.rtt_ms:g} ms, no bandwidth changes the cut.")
    for side, change in (("Below", below), ("Above", above)):
        if change:
            sentences.append(f"{side} {change[0]:g} Mbit/s the best is {in_words(change[1], names)}.")
    return Verdict(
        link=scenario.name,
        plan=words,
        cut=names.get(best.cut, best.cut),
        codec=best.codec,
        time_ms=time_of(best.cut),
        measured=best.cut in measured_ms,
        local_ms=time_of(OUTPUT) if OUTPUT in allowed else None,
        remote_ms=time_of(INPUT) if INPUT in allowed else None,
        gain_on_local=gains.get(OUTPUT),
        gain_on_remote=gains.get(INPUT),
        below_mbps=below[0] if below else None,
        above_mbps=above[0] if above else None,
        text=" ".join(sentences),
    )
