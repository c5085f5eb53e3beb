"""Pairing a draft with the redo, and the margin, that bring it to the agreement which was asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

from dag.planning.candidates import Candidate, Redo
from dag.planning.costs import Costs
from shared.calibration import sure_agreement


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
