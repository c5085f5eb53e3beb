"""Lists the calibrated drafts, and pairs each with a redo and a margin that bring it up to `min_agreement`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial

from dag.graph.cuts import resolve_cut
from dag.graph.nodes import INPUT
from dag.planning.costs import Costs
from dag.planning.passes import pass_at, with_codec, with_trial
from dag.planning.plan import Check, Pass, Plan
from shared.calibration import Precisions, sure_agreement
from shared.codecs import CODECS, RAW, SOURCE, Codec


def calibrated_passes(
    costs: Costs,
    cuts: Collection[str] | None,
    pinned: bool,
    codecs: Sequence[Codec],
    earliest: frozenset[str],
) -> Iterator[Pass]:
    """Yields the inexact passes that these two machines can run, at `cuts` or with None at any cut.

    `codecs` are those that the planner tries everywhere. If they are `pinned`, it knows their float32 trials.
    """
    cut_named = cache(partial(resolve_cut, costs.graph))

    @cache
    def unsent(cut: str, precisions: Precisions) -> Pass | None:
        at = costs.at(precisions)
        found = at and pass_at(at, cut_named(cut), RAW, earliest)
        return found if found and found.device_ms < math.inf else None

    for trial in costs.calibration.trials if costs.calibration else ():
        codec = CODECS.get(trial.codec)
        is_wanted = (cuts is None or trial.cut in cuts) and not (pinned and trial.precisions == Precisions())
        if not (codec and is_wanted and (base := unsent(trial.cut, trial.precisions))):
            continue
        if codec.exact and not base.local:
            suitable = [one for one in codecs if one.exact and (one is not SOURCE or trial.cut == INPUT)]
        else:
            suitable = [codec] * (base.local or not pinned or codec in codecs)
        yield from (
            with_trial(costs, with_codec(costs, base, cut_named(trial.cut), one), trial) for one in suitable
        )


def worthwhile_redos(plans: Iterable[Plan], score: Callable[[Plan], float]) -> Iterator[Pass]:
    """Yields the cheapest redo, then each that misses less than all cheaper ones and so lets a draft keep more rows."""
    least = math.inf
    for one in (plan.first for plan in sorted(plans, key=score)):
        if one.trial is None:
            yield one
            return
        if one.trial.checks and (missed := one.trial.checks[0].most_missed) < least:
            least = missed
            yield one


def with_redo(costs: Costs, draft: Pass, surer: Pass, level: float) -> Plan | None:
    """Pairs a draft with a redo, at the smallest margin that keeps their misses within `level`, or returns None."""
    calibration = costs.calibration
    assert draft.trial and calibration and calibration.scores is not None
    theirs = surer.trial.checks[:1] if surer.trial else []
    for one in draft.trial.checks[1:]:
        if (sure := sure_agreement([one, *theirs], calibration.rows)) >= level:
            check = Check(calibration.scores, one.margin, one.redo_share, one.miss_rate, sure, costs.by_row)
            return Plan(draft, surer, check)
    return None
