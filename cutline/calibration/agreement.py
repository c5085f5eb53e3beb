"""Agreement with the unsplit model, and how sure of it a set of samples can make us.

Top-1 flips are rare, so counting them is noisy, and the luckiest of many candidates would look best. A
flip needs an error larger than the margin between the best classes, and both can be measured on every
sample. So the expected flip rate is the chance that a measured error exceeds a measured margin.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from cutline.answers import class_scores, main_tensor
from dag.graph.structure import flatten

Metric = Literal["top1", "pixels", "l2", "none"]

USELESS_BELOW = 0.9  # a codec that agrees less is dropped
_RIVALS = 3  # the runners-up that are watched for overtaking the best class
_CLOSE_CALLS = 48  # errors are taken from at least this many of the smallest margins
_FIRST_LOOK = 12  # errors seen before a codec can be dropped
_RESAMPLES = 500
_INTERVAL = (0.05, 0.95)


class Estimate(NamedTuple):
    observed: float
    agreement: float
    low: float
    high: float


def most_certifiable(samples: int) -> float:
    """One input in n + 1 may be unlike all of n samples, however small the errors on those."""
    return samples / (samples + 1)


def guess_metric(output: Any, inputs: Sequence[torch.Tensor], classifies: bool) -> Metric:
    """Class scores look like an embedding or a regression, so `classifies` must say that they are."""
    if "box" in str(flatten(output)[1]):
        return "none"
    if class_scores(output) is not None:
        return "top1" if classifies or (isinstance(output, dict) and "logits" in output) else "l2"
    main = main_tensor(output)
    if main is not None and main.ndim == inputs[0].ndim == 4 and main.is_floating_point():
        named = isinstance(output, dict) and {"out", "logits"} & output.keys()
        if main.shape[1] > 1 and (
            named or (main.shape[2:] == inputs[0].shape[2:] and main.shape[1] != inputs[0].shape[1])
        ):
            return "pixels"
    return "l2"


def margins_of(scores: torch.Tensor) -> np.ndarray:
    """Per row, how far each rival is behind the best class."""
    best = scores.double().topk(min(_RIVALS + 1, scores.shape[1])).values
    return (best[:, :1] - best[:, 1:]).numpy()


class Tally(ABC):
    """What one cut and codec did, sample by sample."""

    @abstractmethod
    def add(self, reference: Any, output: Any) -> None: ...

    @abstractmethod
    def useless(self) -> bool: ...

    @abstractmethod
    def estimate(self) -> Estimate: ...

    def settled(self, next_margin: float) -> bool:
        """Whether the remaining samples can no longer change the result."""
        return False


class FlipTally(Tally):
    """Samples must arrive in order of rising margin. `margins` are those of every sample's every row."""

    def __init__(self, margins: np.ndarray) -> None:
        self._margins = margins[np.argsort(margins[:, 0])]
        self._errors: list[np.ndarray] = []  # per row, the change in each rival's margin
        self._largest = 0.0
        self._flips = 0
        self._hopeless = False

    def add(self, reference: Any, output: Any) -> None:
        exact, lossy = (main_tensor(result).double() for result in (reference, output))  # type: ignore[union-attr]
        ranked = exact.topk(self._margins.shape[1] + 1).indices
        change = (lossy - exact).nan_to_num(1e30).gather(1, ranked)
        errors = (change[:, :1] - change[:, 1:]).abs().numpy()
        self._errors.extend(errors)
        self._largest = max(self._largest, errors.max())
        self._flips += int((lossy.argmax(1) != exact.argmax(1)).sum())

    def useless(self) -> bool:
        if not self._hopeless and len(self._errors) >= _FIRST_LOOK:
            self._hopeless = _flip_rate(self._margins, np.array(self._errors)) > 1 - USELESS_BELOW
        return self._hopeless

    def settled(self, next_margin: float) -> bool:
        return len(self._errors) >= _CLOSE_CALLS and next_margin > 1.25 * self._largest

    def estimate(self) -> Estimate:
        count, errors = len(self._margins), np.array(self._errors)
        observed = 1 - self._flips / count
        generator = np.random.default_rng(0)
        rates = [
            _flip_rate(generator.choice(self._margins, count), generator.choice(errors, len(errors)))
            for _ in range(_RESAMPLES)
        ]
        fewest, most = np.quantile(rates, _INTERVAL)
        low = min(1 - most, observed, most_certifiable(count))
        return Estimate(
            observed, max(min(1 - _flip_rate(self._margins, errors), 1), low), low, max(1 - fewest, observed)
        )


def _flip_rate(margins: np.ndarray, errors: np.ndarray) -> float:
    """Half of the errors that exceed a margin point the wrong way. Summing over rivals errs on the safe side."""
    count = len(margins)
    # Too few margins are tiny to count, so their density is taken as even up to the smallest eighth.
    knee = min(max(count // 8, 5), count)
    rate = 0.0
    for rival in range(margins.shape[1]):
        ordered = np.sort(margins[:, rival])
        # A third or fourth class is seldom close, so there the even density would be far too high.
        first = knee - 1 if rival == 0 else 0
        shares = np.arange(first + 1, count + 1) / count
        rate += np.interp(errors[:, rival], [0, *ordered[first:]], [0, *shares]).mean() / 2
    return min(rate, 1.0)


class MeanTally(Tally):
    """For metrics that give every sample a score of its own."""

    def __init__(self, metric: Metric) -> None:
        self._score = _pixel_agreement if metric == "pixels" else _l2_agreement
        self._scores: list[float] = []

    def add(self, reference: Any, output: Any) -> None:
        self._scores.append(self._score(reference, output))

    def useless(self) -> bool:
        return len(self._scores) >= 4 and np.mean(self._scores) < USELESS_BELOW  # type: ignore[return-value]

    def estimate(self) -> Estimate:
        scores = np.array(self._scores)
        means = np.random.default_rng(0).choice(scores, (_RESAMPLES, len(scores))).mean(axis=1)
        low, high = np.quantile(means, _INTERVAL)
        # As if one more sample had been ten times as bad as the worst.
        doubt = min(10 * (1 - scores.min()), 1) / (len(scores) + 1)
        return Estimate(scores.mean(), scores.mean(), max(low - doubt, 0), high)


def _pixel_agreement(reference: Any, output: Any) -> float:
    exact, lossy = (main_tensor(result).argmax(1) for result in (reference, output))  # type: ignore[union-attr]
    return (exact == lossy).double().mean().item()


def _l2_agreement(reference: Any, output: Any) -> float:
    """Of the output tensor that agrees least, so that a large one cannot hide a small one's error."""
    worst = 1.0
    for first, second in zip(flatten(reference)[0], flatten(output)[0], strict=True):
        if first.shape != second.shape:
            return 0.0
        exact, lossy = (
            leaf.to(torch.complex128 if leaf.is_complex() else torch.float64) for leaf in (first, second)
        )
        error = torch.where((exact == lossy) | (exact.isnan() & lossy.isnan()), 0, exact - lossy).abs().norm()
        size = exact.abs().nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
        worst = min(worst, 1 - (error / size).nan_to_num(1).clamp(max=1).item())
    return worst
