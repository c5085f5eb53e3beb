"""Estimates how often a draft changes the top class, both with and without redoing the calls that have close scores.

Flips are rare, so counting them is noisy, and the luckiest of many drafts would look best. A flip needs an error
larger than the margin between the best classes, and both can be measured on every sample. So the expected rate is
the chance that a measured error exceeds a measured margin. To pass a check, it must exceed the check's margin too.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from cutline.calibration.agreement import Estimate, Tally
from dag.bundle.manifest import Meaning
from dag.tasks.scores import main_tensor
from shared.calibration import Threshold, short, sure_agreement

_RIVALS = 3  # the runners-up that are watched for overtaking the best class
_CLOSE_CALLS = 48  # errors are taken from at least this many of the smallest margins
_FIRST_LOOK = 12  # errors seen before a draft can be dropped
_FAR = 3  # times the largest error
_MANY_FLIPS = 0.03  # of all rows
_MOST_FLIPS, _MOST_REDONE = 0.2, 0.6  # beyond these shares a draft saves nothing
_SIGMAS = 1.96  # to each end of a 95% interval
# A check is kept for each of these rates of misses. Those under a caller's level leave room for a lossy redo.
_MISS_RATES = (0.1, 0.05, 0.03, 0.02, 0.015, 0.01, 0.008, 0.005, 0.003, 0.001)


def margins_of(scores: torch.Tensor) -> np.ndarray:
    """Returns, for each row, how far each runner-up is behind the best class."""
    best = scores.double().topk(min(_RIVALS + 1, scores.shape[1])).values
    return (best[:, :1] - best[:, 1:]).nan_to_num(0).numpy()


class FlipTally(Tally):
    """Tallies a classifier's draft. Samples arrive by rising margin, and `margins` are those of every row."""

    def __init__(self, margins: np.ndarray, meaning: Meaning | None = None) -> None:
        self._meaning = meaning
        self._margins = np.sort(margins, axis=0)
        # Too few margins are tiny to count, so their density is taken as even up to the smallest eighth.
        self._knee = min(max(len(margins) // 8, 5), len(margins))
        self._errors: list[np.ndarray] = []  # per row, how much each rival gained on the best class
        self._flips: list[float] = []  # the draft's own margin, wherever it was wrong
        self._largest = 0.0
        self._hopeless = False

    def add(self, reference: Any, output: Any) -> None:
        exact, draft = (main_tensor(result, self._meaning).double() for result in (reference, output))
        self._hopeless |= bool(exact.isfinite().all() and not draft.isfinite().all())
        ranked = exact.topk(self._margins.shape[1] + 1).indices
        change = (draft - exact).nan_to_num(1e30).gather(1, ranked)
        errors = (change[:, 1:] - change[:, :1]).numpy()
        self._errors.extend(errors)
        self._largest = max(self._largest, np.abs(errors).max())
        self._flips.extend(margins_of(draft)[(draft.argmax(1) != exact.argmax(1)).numpy(), 0])
        if len(self._errors) >= _FIRST_LOOK:
            self._hopeless |= self._miss_rates(np.zeros(1))[0][0] > _MOST_FLIPS

    def useless(self) -> bool:
        return self._hopeless

    def settled(self, next_margin: float) -> bool:
        """Returns whether more samples would change nothing, since their margins are too wide for this draft's errors.

        A draft with large errors is used only behind a check, which a sample with a wide margin cannot wrongly pass.
        """
        if len(self._errors) < _CLOSE_CALLS:
            return len(self._errors) >= _FIRST_LOOK and next_margin > _FAR * self._largest
        return (
            next_margin
            > (1.25 if len(self._flips) < _MANY_FLIPS * len(self._margins) else 0.25) * self._largest
        )

    def _miss_rates(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each threshold's rate of misses and its standard error. Half of the errors point the wrong way."""
        count, errors = len(self._margins), np.abs(self._errors)
        chances = np.zeros((len(thresholds), len(errors)))
        for rival, ordered in enumerate(self._margins.T):  # summing over rivals errs on the safe side
            first = self._knee - 1 if rival == 0 else 0  # a third or fourth class is seldom close
            shares = np.arange(first + 1, count + 1) / count
            excess = errors[:, rival] - thresholds[:, None]
            chances += np.interp(excess, [0, *ordered[first:]], [0, *shares]) * (excess > 0) / 2
        rates = chances.mean(1)
        # The margins that an error of typical weight is compared with.
        counted = np.maximum(2 * count * (chances**2).mean(1) / np.maximum(rates, 1e-30), self._knee)
        return np.minimum(rates, 1), np.sqrt(chances.var(1) / len(errors) + rates**2 / counted)

    def _redo_share(self, threshold: float) -> float:
        """Returns the chance that a measured error brings a measured margin within the threshold of zero."""
        errors, margins = np.array(self._errors)[:, 0], self._margins[:, 0]
        within = np.searchsorted(margins, errors + threshold) - np.searchsorted(margins, errors - threshold)
        # Never none, or redos would seem free.
        return max(float(within.mean()), float(threshold > 0)) / len(margins)

    def estimate(self) -> Estimate:
        count, flips = len(self._margins), np.array(self._flips)
        thresholds = np.unique([*np.linspace(0, self._largest, 100), *(flips * 1.001 + 1e-9)])
        rates, spreads = self._miss_rates(thresholds)
        most, misses = np.minimum(rates + _SIGMAS * spreads, 1), (flips >= thresholds[:, None]).sum(1)
        places = {0}
        for rate in _MISS_RATES:
            allowed = max(math.floor(rate * (count + 1)) - 1, 0)
            places.update(np.flatnonzero((most < rate - 1e-5) & (misses <= allowed))[:1])
        checks = [
            Threshold(
                short(thresholds[at] * 1.0005),
                round(self._redo_share(thresholds[at]), 5),
                int(misses[at]),
                round(rates[at], 5),
                round(most[at], 5),
            )
            for at in sorted(places)
        ]
        observed, low = 1 - len(flips) / count, sure_agreement(checks[:1], count)
        high = max(min(1 - rates[0] + _SIGMAS * spreads[0], 1), observed)
        kept = [check for check in checks if check.redo_share <= _MOST_REDONE]
        error = short(np.abs(self._errors)[:, 0].mean())
        return Estimate(observed, max(1 - rates[0], low), low, high, kept, error)
