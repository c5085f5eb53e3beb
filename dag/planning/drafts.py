"""The passes that calibration measured, and the redo and margin that bring one to the agreement that was asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial

from dag.graph.cuts import resolve_cut
from dag.planning.candidates import Candidate, Redo, candidate_for, with_codec, with_trial
from dag.planning.costs import Costs
from shared.calibration import Precisions, sure_agreement
from shared.codecs import CODECS, RAW, Codec


def calibrated_passes(
    costs: Costs,
    cuts: Collection[str] | None,
    pinned: Codec | None,
    codecs: Sequence[Codec],
    earliest: frozenset[str],
) -> Iterator[Candidate]:
    """The inexact passes that these two machines can run, at `cuts` or with None at any.

    `codecs` are those that the planner tries everywhere. If it has `pinned` one, it knows that one's plain trials.
    """
    if (calibration := costs.calibration) is None:
        return
    cut_named = cache(partial(resolve_cut, costs.graph))

    @cache
    def unsent(cut: str, precisions: Precisions) -> Candidate | None:
        at = costs if precisions == Precisions() else costs.at(precisions)
        found = at and candidate_for(at, cut_named(cut), RAW, earliest)
        return found if found and found.device_ms < math.inf else None

    for trial in (*([] if pinned else calibration.trials), *calibration.precision_trials):
        codec = CODECS.get(trial.codec)
        if not (
            codec and (cuts is None or trial.cut in cuts) and (base := unsent(trial.cut, trial.precisions))
        ):
            continue
        if codec.exact and not base.local:
            suitable = [one for one in codecs if one.exact]
        else:
            suitable = [codec] * (base.local or pinned in (None, codec))
        yield from (with_trial(with_codec(costs, base, cut_named(trial.cut), one), trial) for one in suitable)


def worthwhile_redos(passes: Iterable[Candidate], score: Callable[[Candidate], float]) -> Iterator[Candidate]:
    """The cheapest pass, then each that is surer than all cheaper ones. A surer one lets the draft keep more rows."""
    least = math.inf
    for candidate in sorted(passes, key=score):
        if candidate.trial is None:
            yield candidate
            return
        if candidate.trial.checks and (missed := candidate.trial.checks[0].most_missed) < least:
            least = missed
            yield candidate


def with_redo(costs: Costs, draft: Candidate, surer: Candidate, level: float) -> Candidate | None:
    """With the smallest margin at which the two passes' misses together stay within `level`, if there is one."""
    assert draft.trial and costs.calibration
    theirs = surer.trial.checks[:1] if surer.trial else []
    for check in draft.trial.checks[1:]:
        if (sure := sure_agreement([check, *theirs], costs.calibration.rows)) >= level:
            shares_head = (draft.cut, draft.precisions.device) == (surer.cut, surer.precisions.device)
            memory_bytes = draft.memory_bytes + (0 if shares_head else surer.memory_bytes)
            return draft._replace(redo=Redo(surer, check, sure, costs.by_row), memory_bytes=memory_bytes)
    return None
