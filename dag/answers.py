"""Reading a model's result, of tensors or of arrays: its main tensor, and its best classes, boxes or segments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dag.bundle.manifest import Outline
from dag.detections import detections_in, pixel_scores, softmax
from dag.graph.structure import tensors_in
from dag.values import is_array, is_tensor, to_numpy
from shared.arrays import FLOATS, dtype_name
from shared.preprocess import Preprocess, Window


def main_tensor(output: Any) -> Any:
    logits = output.get("logits") if isinstance(output, Mapping) else None
    return logits if is_tensor(logits) or is_array(logits) else next(tensors_in(output, arrays=True), None)


def class_scores(output: Any) -> Any:
    """The (batch, classes) scores of a classifier, or None for any other result."""
    is_detection = isinstance(output, list) and output and isinstance(output[0], Mapping)
    scores = None if is_detection else main_tensor(output)
    if scores is None or scores.ndim != 2 or dtype_name(scores.dtype) not in FLOATS:
        return None
    return scores if scores.shape[1] > 1 else None


def ranked(row: Any, count: int) -> list[int]:
    return np.argsort(-to_numpy(row), kind="stable")[:count].tolist()


def top_classes(row: Any, labels: Sequence[str] | None, count: int) -> list[dict[str, Any]]:
    row = to_numpy(row).astype(float)
    scores = row if row.min() >= 0 and abs(row.sum() - 1) < 1e-3 else softmax(row)
    return [
        {
            "index": index,
            "label": labels[index] if labels and len(labels) == len(row) else str(index),
            "score": round(float(scores[index]), 6),
        }
        for index in ranked(row, count)
    ]


class View(NamedTuple):
    """Where a model's input lies in the upright photo."""

    photo: tuple[int, int]  # its height and width
    window: Window

    @classmethod
    def of(cls, height: int, width: int, preprocess: Preprocess | None) -> View:
        """Without preprocessing, the input is the photo."""
        size = height, width
        return cls(size, preprocess.window(*size) if preprocess else Window(size, (0, 0), size))

    def in_photo(self, boxes: np.ndarray, relative: bool) -> np.ndarray:
        photo, resized, start, size = (np.tile(pair[::-1], 2) for pair in (self.photo, *self.window))
        return (boxes * (size if relative else 1) + start) * photo / resized


class Legend(NamedTuple):
    """What a model's classes are."""

    labels: Sequence[str] | None
    classes: int | None

    @classmethod
    def of(cls, labels: Sequence[str] | None, outline: Outline) -> Legend:
        return cls(labels, len((outline.config or {}).get("id2label") or labels or ()) or None)

    def label(self, index: int) -> str:
        return self.labels[index] if self.labels and 0 <= index < len(self.labels) else str(index)


def describe_answer(
    output: Any, legend: Legend, view: Callable[[], View], count: int, min_score: float
) -> dict[str, Any]:
    """The answer for one photo or sample, as JSON. Only a detector asks for the `view`."""
    if (found := detections_in(output, legend.classes, min_score)) and len(found) == 1:
        boxes = view().in_photo(found[0].boxes, found[0].relative).round(2).tolist()
        rows = zip(found[0].classes.tolist(), found[0].scores.tolist(), boxes, strict=True)
        return {
            "top": [],
            "boxes": [
                {"label": legend.label(i), "score": round(score, 6), "box": box} for i, score, box in rows
            ],
        }
    if (pixels := pixel_scores(output, legend.classes)) is not None and len(pixels) == 1:
        shares = np.bincount(best := pixels[0].argmax(0).ravel()) / len(best)
        present = [index for index in ranked(shares, len(shares)) if shares[index]]
        return {
            "top": [],
            "segments": [{"label": legend.label(i), "share": round(shares[i].item(), 6)} for i in present],
        }
    scores = class_scores(output)
    return {
        "top": top_classes(scores[0], legend.labels, count) if scores is not None and len(scores) == 1 else []
    }
