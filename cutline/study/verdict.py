"""The answer for one link: the best plan in words, what it gains, and where that changes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cutline.study.predictor import Predictor
from cutline.study.result import figure
from cutline.study.rows import AUTO, Row
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.plan import Plan
from dag.planning.report import about_agreement, capitalised, in_words
from shared.options import WhatIf

_SLOWEST_MBPS, _FASTEST_MBPS = 0.01, 10_000
_CLOSE_ENOUGH = 1.02
_PHRASES = {  # before the best plan's figure, and after its gain
    "latency": ("in", "as fast as"),
    "throughput": ("for a throughput of", "the throughput of"),
    "energy": ("for an estimated energy of", "as energy-efficient as"),
}


@dataclass(frozen=True)
class Verdict:
    """The best plan on one link. Its gains are in what the objective counts, and an end that a limit rules out has none."""

    link: str
    plan: str  # in words
    cut: str
    codec: str
    time_ms: float
    measured: bool  # whether the plan was run
    basis: str  # measured, scaled or predicted
    local_ms: float | None
    remote_ms: float | None
    gain_on_local: float | None
    gain_on_remote: float | None
    below_mbps: float | None  # under this bandwidth, at the same round trip, another cut is predicted to win
    above_mbps: float | None
    text: str


def other_machines(what_if: WhatIf) -> str:
    """Returns a clause such as ", with a device 5 times slower", or nothing for the machines as they are."""
    factors = {
        "a device {:g} times slower": what_if.slowdown,
        "a server {:g} times faster": what_if.server_speedup,
    }
    asked = " and ".join(words.format(factor) for words, factor in factors.items() if factor != 1)
    return asked and f", with {asked}"


def _change(predictor: Predictor, best: Row, limit_mbps: float) -> tuple[float, Plan] | None:
    """Returns the bandwidth on the way to this limit at which another cut is predicted to win, and its plan."""

    def at(rate: float) -> Plan:
        link = best.scenario.link.model_copy(update={"bandwidth_mbps": rate})
        return predictor.planner.best(predictor.conditions(link))

    same, other, found = best.scenario.link.bandwidth_mbps, limit_mbps, at(limit_mbps)
    if found.first.cut == best.first.cut:
        return None
    while max(same, other) > _CLOSE_ENOUGH * min(same, other):
        if (plan := at(middle := math.sqrt(same * other))).first.cut == best.first.cut:
            same = middle
        else:
            other, found = middle, plan
    return float(f"{other:.3g}"), found


def _quoted(row: Row) -> str:
    return f"{row.words} ({row.score}, {row.basis})"


def verdict_for(
    predictor: Predictor, rows: Sequence[Row], names: Mapping[str, str], trusts_planner: bool
) -> Verdict:
    """Sums up one link's rows. It says at which bandwidths the answer changes only if it `trusts_planner`."""
    best = next(row for row in rows if row.chosen)
    expected = next(row for row in rows if row.planned)
    ends = {cut: row for cut in (OUTPUT, INPUT) for row in rows if row.first.cut == cut}
    allowed = {cut: row for cut, row in ends.items() if not row.breaks}
    gains = {cut: row.cost / best.cost for cut, row in allowed.items()}
    (lead, quality), link = _PHRASES[best.objective], best.scenario.link
    delay = f" and {figure(best.total_ms)} ms a call" * (best.objective != "latency")
    sentences = [
        f"{best.scenario.name}: {capitalised(best.words)}, {lead} {best.score}{delay} ({best.basis})"
        f"{other_machines(best.what_if)}."
    ]
    if compared := [
        f"{gain:,.{1 if gain >= 2 else 2}f}\u00d7 {quality} {_quoted(ends[cut])}"
        for cut, gain in gains.items()
        if ends[cut] is not best
    ]:
        sentences.append(f"That is {' and '.join(compared)}.")
    sentences += [
        f"{capitalised(row.words.partition(',')[0])} is ruled out by {row.breaks}."
        for row in ends.values()
        if row.breaks
    ]
    sentences += about_agreement(best.plan, best.redo_share or 0, predictor.goal, names)
    quickest = min(
        (row for row in rows if not row.breaks and row.first.cut != AUTO), key=lambda row: row.cost
    )
    if expected is not best:
        sentences.append(f"The planner had expected the best to be {_quoted(expected)}.")
    elif not best.measured and best.objective == "latency" and quickest.cost < best.cost:
        sentences.append(f"The planner passed over {_quoted(quickest)}, since its redone calls are slow.")
    if best.measured and quickest.cost < best.cost:
        sentences.append(f"It may be worth running {_quoted(quickest)} too.")
    limits = min(_SLOWEST_MBPS, link.bandwidth_mbps), max(_FASTEST_MBPS, link.bandwidth_mbps)
    below, above = (_change(predictor, best, limit) if trusts_planner else None for limit in limits)
    changes = [
        f"{side} {change[0]:g} Mbit/s the best is predicted to be {in_words(change[1].first.summary(), names)}"
        for side, change in (("below", below), ("above", above))
        if change
    ]
    if trusts_planner:
        changed = "; ".join(changes) or "no bandwidth is predicted to change the cut"
        sentences.append(f"At this link's round trip of {link.rtt_ms:g} ms, {changed}.")
    return Verdict(
        link=best.scenario.name,
        plan=best.words,
        cut=best.cut,
        codec=best.first.codec,
        time_ms=best.total_ms,
        measured=best.measured,
        basis=best.basis,
        local_ms=allowed[OUTPUT].total_ms if OUTPUT in allowed else None,
        remote_ms=allowed[INPUT].total_ms if INPUT in allowed else None,
        gain_on_local=gains.get(OUTPUT),
        gain_on_remote=gains.get(INPUT),
        below_mbps=below[0] if below else None,
        above_mbps=above[0] if above else None,
        text=" ".join(sentences),
    )
