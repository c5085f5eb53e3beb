"""A detector's agreement: the share of the confident boxes, of both answers, that the other answer has too."""

from __future__ import annotations

from typing import Any

import numpy as np

from cutline.calibration.agreement import USELESS_BELOW, Estimate, Tally, bootstrapped, most_certifiable
from dag.bundle.manifest import Meaning
from dag.detections import Detections, detections_in, overlaps

_MIN_OVERLAP = 0.75  # intersection over union
_HOPELESS_BELOW, _FEW_BOXES, _MANY_BOXES = 0.6, 20, 100


def count_matches(first: Detections, second: Detections) -> int:
    """Each box, from the surest on, takes the free one of its class that it overlaps most."""
    shares = overlaps(first.boxes, second.boxes) * (first.classes[:, None] == second.classes)
    matches = 0
    for row in shares:
        if row.size and row.max() >= _MIN_OVERLAP:
            shares[:, row.argmax()], matches = 0, matches + 1
    return matches


class BoxTally(Tally):
    """A photo in which neither answer has a box shows nothing, and is not counted."""

    def __init__(self, meaning: Meaning) -> None:
        self._meaning = meaning
        self._scores: list[float] = []
        self._boxes: list[int] = []

    def add(self, reference: Any, output: Any) -> None:
        exact, lossy = (detections_in(result, self._meaning) for result in (reference, output))
        for first, second in zip(exact, lossy, strict=True):
            if boxes := len(first.boxes) + len(second.boxes):
                self._scores.append(2 * count_matches(first, second) / boxes)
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
        # As for class scores, the count must vouch for it too, with one more photo that is all wrong.
        found = bootstrapped(np.array(self._scores), np.array(self._boxes))
        return found._replace(low=min(found.low, found.observed * most_certifiable(len(self._scores))))
