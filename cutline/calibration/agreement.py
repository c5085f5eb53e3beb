"""Agreement with the unsplit model, and how sure of it a set of samples can make us."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from dag.answers import class_scores, main_tensor
from dag.detections import detections_in
from dag.graph.structure import flatten
from shared.calibration import Check

Metric = Literal["top1", "pixels", "boxes", "l2", "none"]

USELESS_BELOW = 0.9  # a pass that agrees less is dropped
_RESAMPLES = 500
_INTERVAL = (0.025, 0.975)


class Estimate(NamedTuple):
    observed: float
    agreement: float
    low: float
    high: float
    checks: Sequence[Check] = ()


def most_certifiable(samples: int) -> float:
    """One input in n + 1 may be unlike all of n samples, however small the errors on those."""
    return samples / (samples + 1)


def guess_metric(output: Any, inputs: Sequence[torch.Tensor], classifies: bool) -> Metric:
    """Class scores look like an embedding or a regression, so `classifies` must say that they are."""
    if detections_in(output, None):
        return "boxes"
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


class Tally(ABC):
    """What one pass did, sample by sample."""

    @abstractmethod
    def add(self, reference: Any, output: Any) -> None: ...

    @abstractmethod
    def useless(self) -> bool: ...

    @abstractmethod
    def estimate(self) -> Estimate: ...

    def settled(self, next_margin: float) -> bool:
        """Whether the remaining samples can no longer change the result."""
        return False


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
        found = bootstrapped(scores, np.ones(len(scores)))
        # As if one more sample had been ten times as bad as the worst.
        doubt = min(10 * (1 - scores.min()), 1) / (len(scores) + 1)
        return found._replace(low=max(found.low - doubt, 0))


def bootstrapped(scores: np.ndarray, weights: np.ndarray) -> Estimate:
    picks = np.random.default_rng(0).choice(len(scores), (_RESAMPLES, len(scores)))
    low, high = np.quantile(np.average(scores[picks], 1, weights[picks]), _INTERVAL)
    mean = float(np.average(scores, weights=weights))
    return Estimate(mean, mean, low, high)


def _pixel_agreement(reference: Any, output: Any) -> float:
    exact, lossy = (main_tensor(result).argmax(1) for result in (reference, output))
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
