"""Noticing, within a call or a few, that the inputs have become of another kind."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

SETTLING_CALLS = 12  # after a change, this many show what the new inputs are like
_LEAST_SPREAD = 0.02
# A trait's distance from its mean, in spreads: what is ignored, the most that one call adds, and what sets off the alarm.
_USUAL, _MOST, _ALARM, _AT_ONCE = 1.0, 3.0, 5.5, 8.0


class Alarm:
    """Detects a change of the inputs with a cumulative sum for each trait, which grows while it stays high or low.

    Calls use it with no lock. When two do so at once, the sums only miss one of them.
    """

    def __init__(self, calibrated: Sequence[tuple[float, float]]) -> None:
        self._mean, spread = np.reshape(calibrated, (-1, 2)).T
        self._spread = self._least_spread = np.maximum(spread, _LEAST_SPREAD)
        self._calibrated = self._mean
        self._sums = np.zeros((2, len(self._mean)))
        self._fresh: list[Sequence[float]] | None = None  # those since a change
        self.count = 0  # of the times that it has gone off

    @property
    def is_like_calibration(self) -> bool:
        """Whether the inputs since the last change have the traits of the calibration's samples."""
        return bool((abs(self._mean - self._calibrated) <= _USUAL * self._least_spread).all())

    def goes_off(self, traits: Sequence[float]) -> bool:
        """Adds one call's traits, and returns whether the inputs have now clearly changed."""
        if len(traits) != len(self._mean) or not traits:
            return False
        if (fresh := self._fresh) is not None:
            fresh.append(traits)
            if len(fresh) >= SETTLING_CALLS:
                self._mean, self._spread = np.mean(fresh, 0), np.maximum(np.std(fresh, 0), self._least_spread)
                self._fresh, self._sums = None, 0 * self._sums
            return False
        away = (traits - self._mean) / self._spread
        self._sums = np.maximum(self._sums + np.minimum([away, -away], _MOST) - _USUAL, 0)
        if has_changed := bool(self._sums.max() > _ALARM or abs(away).max() > _AT_ONCE):
            self._fresh, self.count = [], self.count + 1
        return has_changed
