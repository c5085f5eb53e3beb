"""How well the drafts do on the live inputs. docs/drafts.md explains the method and its figures."""

from __future__ import annotations

import math
import random
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

import numpy as np

from dag.planning.plan import Plan
from shared.calibration import CLOSE_SHARE, Calibration, Drift, Trial
from shared.messages import Audited

_AUDITED_SHARE = 0.02  # of the accepted drafts
_TRIAL_CALLS = 12  # after a change, this many drafts are compared before they are trusted again
_TRY_EVERY, _TRY_AT_LEAST_EVERY = 6, 48  # calls, while the drafts are stopped
_FORGET_AFTER = 300  # calls with no draft at all
_COMPARISONS, _MARGINS, _REPORTED = 24, 48, 500  # how many of each are remembered
_LARGER_ERRORS, _MORE_CROWDED = 1.4, 1.5  # less than these may be chance
_STRAY_ERROR = 8  # times the present mean
_STEP = 1.3  # a drift is a power of this, so that it seldom changes
# A trait's distance from its mean, in spreads: what is ignored, the most that one call adds, and what sets off the alarm.
_USUAL, _MOST, _ALARM, _AT_ONCE = 1.0, 3.0, 5.5, 8.0


class _Traits:
    """A cumulative sum for each trait and direction, which grows while the inputs stay to one side of what they were."""

    def __init__(self, calibrated: Sequence[tuple[float, float]]) -> None:
        self._mean, self._least_spread = np.reshape(calibrated, (-1, 2)).T
        self._spread = self._least_spread = np.maximum(self._least_spread, 0.02)
        self._sums = np.zeros((2, len(self._mean)))
        self._fresh: list[Sequence[float]] | None = (
            None  # those since a change, until they are the new normal
        )

    def have_changed(self, traits: Sequence[float]) -> bool:
        if len(traits) != len(self._mean) or not traits:
            return False
        if self._fresh is not None:
            self._fresh.append(traits)
            if len(self._fresh) >= _TRIAL_CALLS:
                self._mean, self._spread = (
                    np.mean(self._fresh, 0),
                    np.maximum(np.std(self._fresh, 0), self._least_spread),
                )
                self._fresh, self._sums = None, 0 * self._sums
            return False
        away = (traits - self._mean) / self._spread
        self._sums = np.maximum(self._sums + np.clip([away, -away], -_MOST, _MOST) - _USUAL, 0)
        if self._sums.max() > _ALARM or np.abs(away).max() > _AT_ONCE:
            self._fresh = []
        return self._fresh is not None


def _stepped(factor: float) -> float:
    return _STEP ** math.ceil(math.log(min(max(factor, 1), 1e6), _STEP) - 1e-9)


class Auditor:
    """Its owner guards it."""

    def __init__(self, calibration: Calibration, level: float) -> None:
        self.calibration, self._level, self.drift = calibration, level, Drift()
        self.draft: Plan | None = None  # the last one that the planner chose
        self._trials = calibration.by_pass
        self._traits, self._chance = _Traits(calibration.traits), random.Random()
        self._errors: deque[float] = deque(maxlen=_COMPARISONS)  # over the calibration's
        self._losses: deque[tuple[float, float]] = deque(maxlen=_COMPARISONS)  # each with the calibration's
        self._margins: deque[float] = deque(maxlen=_MARGINS)
        self._audits: deque[float] = deque(maxlen=_REPORTED)
        self._unproven = self._exact_calls = 0
        self._crowding = 1.0
        self._trusted_calls = self._steady_calls = math.inf

    def _calibrated(self, plan: Plan) -> Trial:
        assert plan.first.trial is not None
        return self._trials[plan.first.trial.key]

    def _start_afresh(self) -> None:
        for evidence in (self._errors, self._losses, self._margins):
            evidence.clear()
        self._unproven, self._trusted_calls, self._steady_calls = _TRIAL_CALLS, 0, math.inf

    def draft_to_try(self, chosen: Plan) -> Plan | None:
        """While drift has stopped the drafts, a few calls still run one, to see when they can come back."""
        self.draft = chosen if chosen.first.trial else self.draft
        self._exact_calls = 0 if chosen.first.trial else self._exact_calls + 1
        if chosen.first.trial or self.draft is None or self.drift == Drift():
            return None
        # Exact calls show by themselves when the margins are no longer crowded. Until then, errors matter little.
        is_turn = self._exact_calls % min(_TRY_EVERY * int(self._crowding), _TRY_AT_LEAST_EVERY) == 0
        is_due = is_turn and (self.drift.errors > 1 or bool(self._losses))
        return Plan(self.draft.first) if self._unproven or is_due else None

    def give_up_trying(self) -> None:
        """That draft cannot be run now. In the end only a fresh start can show how it does."""
        if self._exact_calls > _FORGET_AFTER:
            self._start_afresh()
            self.drift = Drift()

    def notice(self, traits: Sequence[float], margins: Sequence[float]) -> None:
        """After each call's first pass."""
        if self._traits.have_changed(traits):
            self._start_afresh()
        self._margins.extend(margins)
        self._trusted_calls += 1

    @property
    def is_unproven(self) -> bool:
        """Then a draft is compared with an exact pass before its call is answered."""
        return self._unproven > 0

    def wants_audit(self) -> bool:
        """Where there is no margin to check, only audits show anything, so there are more of them after a change."""
        extra = 0 if self.calibration.scores is not None else 4 / (self._trusted_calls + 8)
        return self._chance.random() < max(_AUDITED_SHARE, extra)

    def add(self, plan: Plan, errors: Sequence[float], agreement: float | None, was_accepted: bool) -> None:
        """A comparison with a surer pass: the errors of a draft's margins, or else its agreement."""
        trial, was_trusted = self._calibrated(plan), not self._unproven
        self._unproven = max(self._unproven - 1, 0)
        if was_accepted and agreement is not None:
            self._audits.append(agreement)
        if trial.checks and (usual := trial.usual_error):
            if was_trusted and errors and max(errors) > _STRAY_ERROR * usual * self.drift.errors:
                self._start_afresh()
            self._errors.extend(error / usual for error in errors)
        elif agreement is not None:
            self._losses.append((1 - agreement, max(1 - trial.agreement, (1 - trial.low) / 2)))

    def _live_crowding(self) -> float:
        """How many times more close calls there are than among the samples."""
        margins, close_margin = sorted(self._margins), self.calibration.close_margin
        if len(margins) < _TRIAL_CALLS or not close_margin:
            return 1
        # One place further up, so that a few close calls by chance are no evidence.
        close = margins[round(CLOSE_SHARE * len(margins)) + 1]
        crowding = max(close_margin / max(close, 1e-30) / _MORE_CROWDED, 1)
        # A camera's margins bunch together, so nearly all may fall below a threshold that the closest barely do.
        if self.draft and (check := self.draft.check) and margins[len(margins) // 2] < check.margin:
            usual = np.array([(one.margin, one.redo_share) for one in self._calibrated(self.draft).checks])
            expected = float(np.interp(check.margin, usual[:, 0], usual[:, 1]))
            if (share := bisect_left(margins, check.margin) / len(margins)) > _MORE_CROWDED * expected > 0:
                return max(crowding, share / expected)
        return crowding

    def update(self) -> None:
        """Planning again is dear, so `drift` falls only after a while, and by two steps or to none."""
        self._steady_calls += 1
        if self._unproven:
            return
        errors = sum(self._errors) / max(len(self._errors), _TRIAL_CALLS)
        errors = errors if errors > _LARGER_ERRORS else 1
        self._crowding = crowding = self._live_crowding()
        lost, expected = (
            sum(one) + 2 * (1 - self._level) for one in zip((0.0, 0.0), *self._losses, strict=True)
        )
        losses = lost / expected if lost > _LARGER_ERRORS * expected > 0 else 1
        found, before = Drift(_stepped(errors), _stepped(max(errors * crowding, losses))), self.drift
        pairs = list(zip(found, before, strict=True))
        has_fallen = found == Drift() or any(new * _STEP**1.5 < old for new, old in pairs)
        if any(new > old for new, old in pairs) or (has_fallen and self._steady_calls >= _MARGINS):
            self.drift, self._steady_calls = found, self._steady_calls if found == before else 0

    def report(self, is_drafting: bool) -> Audited | None:
        """With Wilson's interval."""
        if not (count := len(self._audits)):
            return (
                Audited(audits=0, agreement=None, low=0, high=1, drafting=is_drafting) if self.draft else None
            )
        mean, extra = sum(self._audits) / count, 1.96**2 / count
        middle, reach = (
            (mean + extra / 2) / (1 + extra),
            math.sqrt(extra * mean * (1 - mean) + extra**2 / 4) / (1 + extra),
        )
        return Audited(
            audits=count,
            agreement=mean,
            low=max(middle - reach, 0),
            high=min(middle + reach, 1),
            drafting=is_drafting,
        )
