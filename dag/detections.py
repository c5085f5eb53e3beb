"""The boxes in a detector's result."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dag.bundle.manifest import Meaning
from dag.scores import MIN_SCORE, named_tensors, probabilities
from dag.values import to_numpy


class Detections(NamedTuple):
    """One picture's, the surest first."""

    boxes: np.ndarray  # rows of x0, y0, x1, y1
    scores: np.ndarray
    classes: np.ndarray
    relative: bool  # the boxes are in shares of the input's sides, and not in its pixels
    masks: np.ndarray | None = None  # of the input's size


def detections_in(output: Any, meaning: Meaning, min_score: float = MIN_SCORE) -> list[Detections]:
    """For each picture. Hugging Face's detectors score a fixed number of queries, and torchvision's list their boxes."""
    if meaning.scoring == "none":
        return [
            _from_lists({key: to_numpy(value) for key, value in one.items()}, min_score) for one in output
        ]
    named = named_tensors(output)
    pairs = zip(probabilities(named["logits"], meaning, -1), to_numpy(named["pred_boxes"]), strict=True)
    return [_from_queries(shares, boxes, meaning, min_score) for shares, boxes in pairs]


def _surest(scores: np.ndarray, min_score: float) -> np.ndarray:
    order = np.argsort(-scores, kind="stable")
    return order[scores[order] >= min_score]


def _from_queries(shares: np.ndarray, centred: np.ndarray, meaning: Meaning, min_score: float) -> Detections:
    if meaning.scoring == "sigmoid":
        queries, found = np.divmod(kept := _surest(scores := shares.ravel(), min_score), shares.shape[1])
    else:  # the last class is "no object"
        queries = kept = _surest(scores := shares[:, :-1].max(1), min_score)
        found = shares[kept, :-1].argmax(1)
    centres, sides = centred[queries, :2].astype(float), centred[queries, 2:]
    return Detections(
        np.hstack([centres - sides / 2, centres + sides / 2]), scores[kept], found, relative=True
    )


def _from_lists(one: dict[str, np.ndarray], min_score: float) -> Detections:
    kept = _surest(one["scores"], min_score)
    masks = one["masks"][kept, 0] > 0.5 if "masks" in one else None
    return Detections(
        one["boxes"][kept].astype(float), one["scores"][kept], one["labels"][kept].astype(int), False, masks
    )
