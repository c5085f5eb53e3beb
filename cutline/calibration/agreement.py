"""Tallies a draft's agreement with the unsplit model, with a confidence interval from the samples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dag.bundle.manifest import Meaning
from dag.graph.structure import flatten
from dag.tasks.agreement import agreement, count_sure_boxes
from dag.tasks.detections import Detections, detections_in
from dag.tasks.scores import main_tensor
from shared.calibration import SURE_SCORE, Threshold
from shared.errors import BadOption

Metric = Literal["top1", "labels", "pixels", "boxes", "l2", "none"]

_METRICS: dict[str | None, Metric] = {
    "multi-label": "labels",
    "segmentation": "pixels",
    "detection": "boxes",
}
_USELESS_BELOW = 0.9  # a pass that agrees less is dropped
_FEWEST_VERDICTS = 50  # a set of labels is right or wrong, so a few say little
_LEAST_SURE = 0.6
_HOPELESS_BELOW, _FEW_BOXES, _MANY_BOXES = 0.6, 20, 100
_RESAMPLES = 500
_INTERVAL = (0.025, 0.975)


class Estimate(NamedTuple):
    observed: float
    agreement: float
    low: float
    high: float
    checks: Sequence[Threshold] = ()
    error: float = 0


def most_certifiable(samples: int) -> float:
    """Returns the highest agreement that n samples can show, since one input in n + 1 may be unlike them all."""
    return samples / (samples + 1)


def metric_for(meaning: Meaning, output: Any, wanted: Metric | None = None) -> Metric:
    """Returns the measure of agreement: `wanted`, if the output allows it, or else the task's own."""
    shape = list(getattr(main_tensor(output, meaning), "shape", ()))
    suits = {
        "top1": len(shape) == 2 and shape[1] > 1,  # a close call can be told only in a plain table of classes
        "labels": meaning.task in ("classification", "multi-label"),
        "pixels": len(shape) >= 3,
        "boxes": meaning.task == "detection",
    }
    if wanted:
        if not suits.get(wanted, True):
            raise BadOption(f"The metric {wanted} does not suit this model, whose task is {meaning}. Use l2.")
        return wanted
    if not suits["boxes"] and "box" in str(flatten(output, arrays=True)[1]):
        return "none"
    if meaning.task == "classification":  # one that is only assumed may be an embedding
        return "l2" if meaning.assumed else "top1" if suits["top1"] else "labels"
    return _METRICS.get(meaning.task, "l2")


class Tally(ABC):
    """Collects how well one pass agreed with the exact one, sample by sample."""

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
    """A tally for the measures that give every sample a score of its own."""

    def __init__(self, metric: Metric, meaning: Meaning | None = None) -> None:
        self._metric, self._meaning = metric, meaning or Meaning()
        self._scores: list[float] = []

    def add(self, reference: Any, output: Any) -> None:
        self._scores.append(agreement(self._metric, self._meaning, reference, output))

    def useless(self) -> bool:
        least = _FEWEST_VERDICTS if self._metric == "labels" else 4
        return len(self._scores) >= least and np.mean(self._scores) < _USELESS_BELOW  # type: ignore[return-value]

    def estimate(self) -> Estimate:
        scores = np.array(self._scores)
        found = _bootstrapped(scores, np.ones(len(scores)))
        # As if one more sample had been ten times as bad as the worst, or had other labels.
        worst = 1 if self._metric == "labels" else min(10 * (1 - scores.min()), 1)
        doubt = worst / (len(scores) + 1)
        return found._replace(low=max(found.low - doubt, 0))


def sure_score(pictures: Iterable[Detections]) -> float:
    """Returns the score from which a box counts as sure. It follows the median, as some detectors seldom score 0.9."""
    scores = [score for found in pictures for score in found.scores]
    return round(float(np.clip(np.median(scores), _LEAST_SURE, SURE_SCORE)), 2) if scores else SURE_SCORE


class BoxTally(Tally):
    """Tallies the share of each answer's sure boxes that the other has too. A photo with none is not counted."""

    def __init__(self, meaning: Meaning, sure_score: float = SURE_SCORE) -> None:
        self._meaning, self._sure_score = meaning, sure_score
        self._scores: list[float] = []
        self._boxes: list[int] = []

    def add(self, reference: Any, output: Any) -> None:
        exact, lossy = (detections_in(result, self._meaning) for result in (reference, output))
        for first, second in zip(exact, lossy, strict=True):
            agreeing, boxes = count_sure_boxes(first, second, self._sure_score)
            if boxes:
                self._scores.append(agreeing / boxes)
                self._boxes.append(boxes)

    def useless(self) -> bool:
        boxes = sum(self._boxes)
        if len(self._boxes) < 4 or boxes < _FEW_BOXES:
            return False
        least = _USELESS_BELOW if boxes >= _MANY_BOXES else _HOPELESS_BELOW
        return bool(np.average(self._scores, weights=self._boxes) < least)

    def estimate(self) -> Estimate:
        if not self._boxes:
            return Estimate(0, 0, 0, 1)
        # The lower end is at most what one more photo with every box wrong would leave.
        found = _bootstrapped(np.array(self._scores), np.array(self._boxes))
        return found._replace(low=min(found.low, found.observed * most_certifiable(len(self._scores))))


def _bootstrapped(scores: np.ndarray, weights: np.ndarray) -> Estimate:
    picks = np.random.default_rng(0).choice(len(scores), (_RESAMPLES, len(scores)))
    low, high = np.quantile(np.average(scores[picks], 1, weights[picks]), _INTERVAL)
    mean = float(np.average(scores, weights=weights))
    return Estimate(mean, mean, low, high)
