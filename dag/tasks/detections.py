"""Reads the boxes in a detector's result."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dag.bundle.manifest import Meaning
from dag.tasks.scores import MIN_SCORE, main_tensor, named_tensors, probabilities
from dag.values import to_numpy

_MOST_CANDIDATES, _MOST_BOXES = 30_000, 300
_SAME_OBJECT = {True: 0.45, False: 0.7}  # the overlap at which v5, which has objectness, and v8 drop a box


class Detections(NamedTuple):
    """The boxes of one picture, with the surest first."""

    boxes: np.ndarray  # rows of x0, y0, x1, y1
    scores: np.ndarray
    classes: np.ndarray
    relative: bool  # the boxes are in shares of the input's sides, and not in its pixels
    masks: np.ndarray | None = None  # of the input's size


def detections_in(output: Any, meaning: Meaning, min_score: float = MIN_SCORE) -> list[Detections]:
    """Returns each picture's boxes, from a YOLO head, torchvision's lists or Hugging Face's queries."""
    if meaning.grid:
        read = _from_rows if meaning.grid.end_to_end else _from_grid
        return [read(cells, meaning, min_score) for cells in to_numpy(main_tensor(output, meaning))]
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
    return Detections(_corners(centred[queries]), scores[kept], found, relative=True)


def _corners(centred: np.ndarray) -> np.ndarray:
    centres, sides = centred[:, :2].astype(float), centred[:, 2:4]
    return np.hstack([centres - sides / 2, centres + sides / 2])


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the intersection over union of each box in `first` with each in `second`."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(0).prod(-1)
    one, other = ((boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (first, second))
    return shared / np.maximum(one[:, None] + other - shared, 1e-12)


def _from_grid(cells: np.ndarray, meaning: Meaning, min_score: float) -> Detections:
    """Reads a YOLO grid. Neighbouring cells find the same object, so a box drops less sure ones of its class under it."""
    assert meaning.grid is not None
    objectness, cells = meaning.grid.objectness, cells.T if meaning.grid.cells_last else cells
    scores = probabilities(cells[:, 4 + objectness :].max(1), meaning)
    scores = scores * probabilities(cells[:, 4], meaning) if objectness else scores
    order = _surest(scores, min_score)[:_MOST_CANDIDATES]
    boxes, classes = _corners(cells[order]), cells[order, 4 + objectness :].argmax(1)
    left, kept = np.arange(len(order)), list[int]()
    while len(left) and len(kept) < _MOST_BOXES:
        kept.append(best := left[0])
        left = left[1:]
        is_same = (overlaps(boxes[best, None], boxes[left])[0] > _SAME_OBJECT[objectness]) & (
            classes[left] == classes[best]
        )
        left = left[~is_same]
    return Detections(boxes[kept], scores[order][kept], classes[kept], relative=False)


def _from_rows(rows: np.ndarray, meaning: Meaning, min_score: float) -> Detections:
    """Reads an end-to-end head, which finds each object once and pads its list with rows of zeros."""
    assert meaning.grid is not None
    rows = rows[_surest(rows[:, 4], min_score)].astype(float)
    rows = rows[rows.any(1)]
    boxes = _corners(rows) if meaning.grid.relative else rows[:, :4]
    return Detections(boxes, rows[:, 4], rows[:, 5].round().astype(int), meaning.grid.relative)


def _from_lists(one: dict[str, np.ndarray], min_score: float) -> Detections:
    kept = _surest(one["scores"], min_score)
    masks = one["masks"][kept, 0] > 0.5 if "masks" in one else None
    return Detections(
        one["boxes"][kept].astype(float), one["scores"][kept], one["labels"][kept].astype(int), False, masks
    )
