"""Measures a detector's agreement, which is the share of each answer's sure boxes that the other answer has too."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from cutline.calibration.agreement import USELESS_BELOW, Estimate, Tally, bootstrapped, most_certifiable
from dag.bundle.manifest import Meaning
from dag.tasks.agreement import count_sure_boxes
from dag.tasks.detections import Detections, detections_in
from shared.calibration import SURE_SCORE

_LEAST_SURE = 0.6
_HOPELESS_BELOW, _FEW_BOXES, _MANY_BOXES = 0.6, 20, 100


def sure_score(pictures: Iterable[Detections]) -> float:
    """Returns the score from which a box counts as sure. It follows the median, as some detectors seldom score 0.9."""
    scores = [score for found in pictures for score in found.scores]
    return round(float(np.clip(np.median(scores), _LEAST_SURE, SURE_SCORE)), 2) if scores else SURE_SCORE


class BoxTally(Tally):
    """Tallies a detector's draft. A photo in which neither answer has a sure box is not counted."""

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
        least = USELESS_BELOW if boxes >= _MANY_BOXES else _HOPELESS_BELOW
        return bool(np.average(self._scores, weights=self._boxes) < least)

    def estimate(self) -> Estimate:
        if not self._boxes:
            return Estimate(0, 0, 0, 1)
        # The lower end is at most what one more photo with every box wrong would leave.
        found = bootstrapped(np.array(self._scores), np.array(self._boxes))
        return found._replace(low=min(found.low, found.observed * most_certifiable(len(self._scores))))
