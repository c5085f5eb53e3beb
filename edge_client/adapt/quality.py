"""Audits how well lower precisions, lossy codecs and reused frames agree with exact passes on the live inputs."""

from __future__ import annotations

import logging
import math
import statistics
from bisect import bisect_left
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dag.bundle.manifest import Meaning
from dag.planning.plan import Plan
from dag.tasks.agreement import agreement, margin_errors
from dag.tasks.scores import main_tensor
from edge_client.adapt.alarm import SETTLING_CALLS, Alarm
from edge_client.adapt.estimates import ALIKE
from edge_client.adapt.records import Comparison, Record, Use
from shared.calibration import CLOSE_SHARE, SURE_SCORE, Calibration, Drift, Trial
from shared.messages import Audited

log = logging.getLogger("cutline")

AUDITED_SHARE = 0.02  # of the accepted drafts and of the reused frames. Exact calls earn as many trials.
_MOST_CREDIT = 2 * SETTLING_CALLS  # in trials, so enough for a change and for its end
_FIRST_TRIALS = 2  # among a stream's frames in flight, since their results may spare the rest
_REPORTED = 500  # audits
_CHANCE = 0.5  # by this share, errors or close calls may exceed the calibration's through chance
_STRAY_ERROR = 8  # times the present mean
_METRICS = {"classification": "top1", "multi-label": "labels", "detection": "boxes", "segmentation": "pixels"}


class AuditPolicy(NamedTuple):
    """Tells calls which drafts to use and how often to audit them, so that `min_agreement` holds."""

    level: float
    meaning: Meaning
    calibration: Calibration | None
    alarm: Alarm
    share: float  # of calls, whose other pass is run too
    trial: Plan | None  # the draft to run beside an exact answer
    proven_at: int | None  # the count of alarms for which the drafts are proven
    may_reuse: bool  # the audits leave room in the level for the answers of earlier frames

    @property
    def is_doubted(self) -> bool:
        """Whether answers must be exact, because the drafts have not been compared on the present inputs."""
        return self.proven_at is None or self.proven_at < self.alarm.count

    def compare(self, exact: Any, draft: Any, trial: Trial | None, was_accepted: bool) -> Comparison:
        """Measures how one call's draft differs from its exact output."""
        calibration, meaning = self.calibration, self.meaning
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
    """Rounds a factor up to one of a few values, so that a drift seldom changes."""
    return ALIKE ** math.ceil(math.log(min(factor, 1e6), ALIKE)) if factor > 1 else 1


def _beyond_chance(factor: float) -> float:
    return max(factor - _CHANCE, 1)


class Auditor:
    """Rescales the calibration by the errors and margins that calls show, since misses are too rare to count quickly.

    After a change, answers are exact until trials have proven the drafts again. The trials end as soon as their errors
    rule the drafts out. Each is paid for from a credit, which calls earn by the time that their drafts save.
    """

    def __init__(self, calibration: Calibration | None, meaning: Meaning, level: float) -> None:
        self.calibration, self._meaning, self._level = calibration, meaning, level
        self._alarm, self._alarms = Alarm(calibration.traits if calibration else []), 0
        self._trials = calibration.by_pass if calibration else {}
        # Since the inputs last changed: margins' errors over the calibration's, or else losses beside the calibration's.
        self._errors: deque[float] = deque(maxlen=2 * SETTLING_CALLS)
        self._losses: deque[tuple[float, float]] = deque(maxlen=2 * SETTLING_CALLS)
        self._margins: deque[float] = deque(maxlen=4 * SETTLING_CALLS)
        self._audits: deque[float] = deque(maxlen=_REPORTED)
        self._drafts: dict[Use, Plan] = {}  # the last that the planner chose
        self._drift, self._crowding, self._stopped = Drift(), 1.0, set[Use]()
        self._unproven, self._credit = 0, float(_MOST_CREDIT)  # trials that are needed, and that are paid for

    @property
    def is_doubted(self) -> bool:
        return self._unproven > 0

    def _start_afresh(self) -> None:
        for evidence in (self._errors, self._losses, self._margins):
            evidence.clear()
        self._unproven = SETTLING_CALLS

    def add(self, record: Record, saving: float) -> None:
        """Learns from a record. `saving` is the share of an exact call's time that the present plan saves."""
        if record.has_alarm:
            self._alarms += 1
            self._start_afresh()
        self._margins.extend(record.margins)
        if record.is_answered:
            earned = max(0 if self.is_doubted else saving, AUDITED_SHARE)
            self._credit = min(self._credit + earned - record.has_trial, _MOST_CREDIT)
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
        is_ruled_out = record.use in self._stopped and self._drift != Drift()
        if is_ruled_out and self._credit == _MOST_CREDIT and (self._errors or self._losses):
            self._start_afresh()  # only a draft can show that its errors have fallen

    def update(self) -> Drift:
        """Returns how many times worse drafts do now than in calibration. Trials not yet run count as having no error."""
        if len(self._margins) >= SETTLING_CALLS:
            self._crowding = self._live_crowding()
        errors = sum(self._errors) / max(len(self._errors), SETTLING_CALLS)
        # Slightly larger errors make many more misses, so they pass for chance only on inputs like the samples.
        errors = _beyond_chance(errors) if self._alarm.is_like_calibration else max(errors, 1)
        lost, expected = map(math.fsum, zip((0, 0), *self._losses, strict=True))
        expected *= max(SETTLING_CALLS / max(len(self._losses), 1), 1)
        slack = 2 * (1 - self._level)
        losses = _beyond_chance((lost + slack) / (expected + slack)) if expected else 1
        self._drift = Drift(_stepped(errors), _stepped(max(errors * self._crowding, losses)))
        return self._drift

    def _live_crowding(self) -> float:
        """How many times more close calls there are than among the samples."""
        assert self.calibration is not None
        margins = sorted(self._margins)
        # One place further up, so that a few close calls by chance are no evidence.
        close = margins[round(CLOSE_SHARE * len(margins)) + 1]
        crowding = self.calibration.close_margin / max(close, 1e-30)
        # A camera's margins bunch together, so nearly all may fall below a threshold that the closest barely do.
        for draft in self._drafts.values():
            if (check := draft.check) and draft.first.trial and statistics.median(margins) < check.margin:
                usual = self._trials[draft.first.trial.key].checks
                expected = np.interp(
                    check.margin, [one.margin for one in usual], [one.redo_share for one in usual]
                )
                share = bisect_left(margins, check.margin) / len(margins)
                crowding = max(crowding, share / expected if expected else 1)
        return _beyond_chance(crowding)

    def policy(self, use: Use, plan: Plan, in_flight: int) -> AuditPolicy:
        """Returns the policy for calls that follow this plan, of which `in_flight` are under way at once."""
        trial, share = None, AUDITED_SHARE
        if plan.first.trial:
            self._drafts[use] = plan
            if self.is_doubted and self._credit >= self._unproven:
                under_way = min(_FIRST_TRIALS + SETTLING_CALLS - self._unproven, self._unproven)
                trial, share = Plan(plan.first), under_way / in_flight
            else:
                self._note(use, has_stopped=self.is_doubted)
        elif use in self._drafts and self._drift != Drift():
            self._note(use, has_stopped=True)
        may_reuse = sum(self._audits) >= self._level * len(self._audits)
        proven_at = None if self.is_doubted else self._alarms
        return AuditPolicy(
            self._level, self._meaning, self.calibration, self._alarm, share, trial, proven_at, may_reuse
        )

    def _note(self, use: Use, has_stopped: bool) -> None:
        """Logs when the live inputs first stop the drafts, and when all are back."""
        had_stopped = bool(self._stopped)
        self._stopped = self._stopped | {use} if has_stopped else self._stopped - {use}
        if self._stopped and not had_stopped:
            log.warning(
                "Drafts have stopped, since the inputs are unlike the calibration's. Answers are exact meanwhile."
            )
        elif had_stopped and not self._stopped:
            log.warning("Drafts have resumed.")

    def report(self, is_drafting: bool) -> Audited | None:
        """The agreement of the last audits, with Wilson's interval. None if drafts are possible and none was made."""
        why: Any = "uncalibrated" if not self.calibration else "unlike_inputs" if self._stopped else None
        audited = partial(Audited, drafting=is_drafting, level=self._level, why_no_drafts=why)
        if not (count := len(self._audits)):
            return audited(audits=0, agreement=None, low=0, high=1) if self._drafts or why else None
        mean, extra = sum(self._audits) / count, 1.96**2 / count
        middle = (mean + extra / 2) / (1 + extra)
        reach = math.sqrt(extra * mean * (1 - mean) + extra**2 / 4) / (1 + extra)
        return audited(audits=count, agreement=mean, low=max(middle - reach, 0), high=min(middle + reach, 1))
