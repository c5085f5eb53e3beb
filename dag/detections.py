"""The boxes in a detector's result, and the class of each pixel in a segmenter's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dag.values import is_array, is_tensor, to_numpy

MIN_SCORE = 0.5  # as in Hugging Face's pipeline


class Detections(NamedTuple):
    """One picture's, the surest first."""

    boxes: np.ndarray  # rows of x0, y0, x1, y1
    scores: np.ndarray
    classes: np.ndarray
    relative: bool  # the boxes are in shares of the input's sides, and not in its pixels
    masks: np.ndarray | None = None  # of the input's size


def softmax(scores: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        grown = np.exp(scores - scores.max(-1, keepdims=True))
        return np.nan_to_num(grown / grown.sum(-1, keepdims=True))


def _has(output: Any, *fields: str) -> bool:
    return isinstance(output, Mapping) and all(
        is_tensor(output.get(f)) or is_array(output.get(f)) for f in fields
    )


def detections_in(output: Any, classes: int | None, min_score: float = MIN_SCORE) -> list[Detections] | None:
    """For each picture, or None if this is not the result of a detector of Hugging Face's or torchvision's kind."""
    if _has(output, "logits", "pred_boxes"):
        pairs = zip(to_numpy(output["logits"]), to_numpy(output["pred_boxes"]), strict=True)
        return [_from_queries(logits, boxes, classes, min_score) for logits, boxes in pairs]
    if isinstance(output, list) and output and all(_has(one, "boxes", "scores", "labels") for one in output):
        return [
            _from_lists({key: to_numpy(value) for key, value in one.items()}, min_score) for one in output
        ]
    return None


def _surest(scores: np.ndarray, min_score: float) -> np.ndarray:
    order = np.argsort(-scores, kind="stable")
    return order[scores[order] >= min_score]


def _from_queries(
    logits: np.ndarray, centred: np.ndarray, classes: int | None, min_score: float
) -> Detections:
    """DETR has one more score than classes, for no object. Its successors score each class by itself."""
    logits = logits.astype(float)
    if logits.shape[1] == classes:
        scores = (0.5 + 0.5 * np.tanh(logits / 2)).ravel()
        queries, found = np.divmod(kept := _surest(scores, min_score), logits.shape[1])
    else:
        shares = softmax(logits)[:, :-1]
        queries = kept = _surest(scores := shares.max(1), min_score)
        found = shares.argmax(1)[kept]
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


def pixel_scores(output: Any, classes: int | None) -> np.ndarray | None:
    """A segmenter's (batch, classes, height, width) scores, or None for any other result."""
    named = next((output[field] for field in ("out", "logits") if _has(output, field)), None)
    scores = named if named is not None else output if is_tensor(output) or is_array(output) else None
    if scores is None or len(scores.shape) != 4 or scores.shape[1] < 2:
        return None
    return to_numpy(scores) if named is not None or scores.shape[1] == classes else None
