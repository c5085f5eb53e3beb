"""The one auditor: how well lower precisions, lossy codecs and reused frames agree with exact passes on the live inputs."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dag.bundle.manifest import Meaning
from dag.planning.plan import Plan
from dag.tasks.agreement import agreement, margin_errors
from dag.tasks.scores import main_tensor
from edge_client.adapt.alarm import SETTLING_CALLS, Alarm
from edge_client.adapt.records import Comparison, Record, Use
from shared.calibration import CLOSE_SHARE, SURE_SCORE, Calibration, Drift, Trial
from shared.messages import Audited

AUDITED_SHARE = 0.02  # of the accepted drafts and of the reused frames
_REPORTED = 500  # audits
_CHANCE = 1.5  # errors or close calls that are up to this many times the calibration's may be chance
_STRAY_ERROR = 8  # times the present mean
_STEP = 1.3  # a drift is a power of this, so that it seldom changes
_METRICS = {"classification": "top1", "multi-label": "labels", "detection": "boxes", "segmentation": "pixels"}


class AuditPolicy(NamedTuple):
    """What calls are to do so that the level holds."""

    level: float
    calibration: Calibration | None
    alarm: Alarm
    share: float  # of calls, whose other pass is run too
    trial: Plan | None  # the draft to run beside an exact answer
    is_doubted: bool  # answers are exact until the drafts have been compared on the new inputs
    has_stopped: bool  # the live inputs have ruled the drafts out
    may_reuse: bool  # the audits leave room in the level for the answers of earlier frames

    def compare(
        self, meaning: Meaning, exact: Any, draft: Any, trial: Trial | None, was_accepted: bool
    ) -> Comparison:
        """How one call's draft differs from its exact output."""
        calibration = self.calibration
        is_calibrated = calibration and calibration.metric != "none"
        metric = (
            calibration.metric if calibration and is_calibrated else _METRICS.get(meaning.task or "", "l2")
        )
        ours, theirs = (scores_in(one, meaning) if metric == "top1" else None for one in (exact, draft))
        errors = [] if ours is None else margin_errors(ours, theirs).tolist()
        found = agreement(
            metric, meaning, exact, draft, calibration.sure_score if calibration else SURE_SCORE
        )
        return Comparison(trial, errors, found, was_accepted)


def scores_in(output: Any, meaning: Meaning) -> Any:
    """An output's class scores, with a row for each input. None if it has no two to compare."""
    scores = main_tensor(output, meaning)
    return None if scores is None or scores.shape[-1:] < (2,) else scores.reshape(-1, scores.shape[-1])


def _stepped(factor: float) -> float:
    return _STEP ** math.ceil(math.log(min(factor, 1e6), _STEP)) if factor > 1 else 1


def _beyond_chance(factor: float) -> float:
    return factor if factor > _CHANCE else 1


class Auditor:
    """Misses are too rare to count quickly, so it rescales the calibration by what calls show: errors and margins."""

    def __init__(self, calibration: Calibration | None, level: float) -> None:
        self.calibration, self._level = calibration, level
        self._alarm = Alarm(calibration.traits if calibration else [])
        self._trials = calibration.by_pass if calibration else {}
        # Since the inputs last changed: margins' errors over the calibration's, or else losses beside the calibration's.
        self._errors: deque[float] = deque(maxlen=2 * SETTLING_CALLS)
        self._losses: deque[tuple[float, float]] = deque(maxlen=2 * SETTLING_CALLS)
        self._margins: deque[float] = deque(maxlen=4 * SETTLING_CALLS)
        self._audits: deque[float] = deque(maxlen=_REPORTED)
        self._drafts: dict[Use, Plan] = {}  # the last that the planner chose
        self._drift, self._crowding, self._has_stopped = Drift(), 1.0, False
        self._unproven = 0  # comparisons that are still needed
        self._calls = math.inf  # since the inputs changed or the drafts stopped

    @property
    def is_doubted(self) -> bool:
        return self._unproven > 0

    def _start_afresh(self) -> None:
        for evidence in (self._errors, self._losses, self._margins):
            evidence.clear()
        self._unproven, self._calls = SETTLING_CALLS, 0

    def add(self, record: Record) -> None:
        if record.has_alarm:
            self._start_afresh()
        self._margins.extend(record.margins)
        self._calls += record.is_answered
        for trial, errors, agrees, was_accepted in record.comparisons:
            if was_accepted and agrees is not None:
                self._audits.append(agrees)
            if trial is None:
                continue
            trial = self._trials[trial.key]
            if trial.checks and (usual := trial.usual_error):
                if not self._unproven and max(errors, default=0) > _STRAY_ERROR * usual * self._drift.errors:
                    self._start_afresh()
                    continue  # it was picked for its size, so it is no fair sample of the errors
                self._errors.extend(error / usual for error in errors)
            elif agrees is not None:
                self._losses.append((1 - agrees, max(1 - trial.agreement, (1 - trial.low) / 2)))
            self._unproven = max(self._unproven - 1, 0)

    def update(self) -> Drift:
        """How many times worse the drafts do than on the samples. While they are in doubt, only the margins tell."""
        if len(self._margins) >= SETTLING_CALLS:
            self._crowding = self._live_crowding()
        errors = losses = 1.0
        if not self._unproven:
            found = list(self._errors)
            usual, lately = (
                sum(part) / max(len(part), SETTLING_CALLS) for part in (found, found[-SETTLING_CALLS:])
            )
            errors = _beyond_chance(
                lately if lately < usual / _CHANCE**2 else usual
            )  # a clear fall is not waited out
            lost, expected = (
                sum(one) + 2 * (1 - self._level) for one in zip((0, 0), *self._losses, strict=True)
            )
            losses = _beyond_chance(lost / expected if expected else 1)
        self._drift = Drift(_stepped(errors), _stepped(max(errors * self._crowding, losses)))
        return self._drift

    def _live_crowding(self) -> float:
        """How many times more close calls there are than among the samples."""
        assert self.calibration is not None
        margins = sorted(self._margins)
        # One place further up, so that a few close calls by chance are no evidence.
        close = margins[round(CLOSE_SHARE * len(margins)) + 1]
        crowding = self.calibration.close_margin / max(close, 1e-30) / _CHANCE
        # A camera's margins bunch together, so nearly all may fall below a threshold that the closest barely do.
        for draft in self._drafts.values():
            if (check := draft.check) and draft.first.trial and statistics.median(margins) < check.margin:
                usual = self._trials[draft.first.trial.key].checks
                expected = np.interp(
                    check.margin, [one.margin for one in usual], [one.redo_share for one in usual]
                )
                share = bisect_left(margins, check.margin) / len(margins)
                crowding = max(crowding, _beyond_chance(share / expected) if expected else 1)
        return max(crowding, 1)

    def policy(self, use: Use, plan: Plan, is_ready: Callable[[Plan], bool]) -> AuditPolicy:
        """For calls that follow this plan."""
        draft, trial, share = self._drafts.get(use), None, AUDITED_SHARE
        # Audits are many after a change, and thin out as it recedes.
        extra = max(SETTLING_CALLS / (self._calls + SETTLING_CALLS) / self._crowding, share)
        if plan.first.trial:
            self._drafts[use], self._has_stopped = plan, self._has_stopped and self.is_doubted
            trial = Plan(plan.first) if self._unproven else None
            share = 1 if self._unproven else share if plan.check else max(extra / 4, share)
        elif draft and self._drift != Drift():
            self._calls, self._has_stopped = self._calls if self._has_stopped else 0, True
            # Exact calls show by themselves when the margins are no longer crowded. Only a draft shows its errors.
            if (self._drift.errors > 1 or self._losses) and is_ready(Plan(draft.first)):
                trial, share = Plan(draft.first), extra
        may_reuse = sum(self._audits) >= self._level * len(self._audits)
        return AuditPolicy(
            self._level,
            self.calibration,
            self._alarm,
            share,
            trial,
            self.is_doubted,
            self._has_stopped,
            may_reuse,
        )

    def report(self, is_drafting: bool) -> Audited | None:
        """The agreement of the last audits, with Wilson's interval. None if there has been no draft."""
        if not (count := len(self._audits)):
            return (
                Audited(audits=0, agreement=None, low=0, high=1, drafting=is_drafting)
                if self._drafts
                else None
            )
        mean, extra = sum(self._audits) / count, 1.96**2 / count
        middle = (mean + extra / 2) / (1 + extra)
        reach = math.sqrt(extra * mean * (1 - mean) + extra**2 / 4) / (1 + extra)
        low, high = max(middle - reach, 0), min(middle + reach, 1)
        return Audited(audits=count, agreement=mean, low=low, high=high, drafting=is_drafting)
