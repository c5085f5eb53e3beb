"""A model's result for one sample as classes, boxes, segments or an embedding, whichever its bundle says it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dag.bundle.manifest import Meaning
from dag.bundle.tasks import has_rows
from dag.detections import detections_in
from dag.scores import MIN_SCORE, chosen, class_scores, main_tensor, ranked
from shared.preprocess import Preprocess, Window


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


@dataclass(frozen=True)
class ClassScore:
    index: int
    label: str
    score: float


@dataclass(frozen=True)
class Box(ClassScore):
    box: list[float]  # x0, y0, x1, y1 in the upright photo's pixels
    mask: np.ndarray | None = field(default=None, repr=False, compare=False)  # over the model's input


@dataclass(frozen=True)
class Segment:
    index: int
    label: str
    share: float  # of the pixels
    mask: np.ndarray = field(repr=False, compare=False)  # over the model's input


@dataclass(frozen=True)
class Answer:
    """Each list has the best first. What the task does not give is None, or for `top` empty."""

    top: Sequence[ClassScore] = ()
    boxes: Sequence[Box] | None = None
    segments: Sequence[Segment] | None = None
    embedding: np.ndarray | None = None

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"top": [vars(one) | {"score": round(one.score, 6)} for one in self.top]}
        if self.boxes is not None:
            fields["boxes"] = [
                {"label": b.label, "score": round(b.score, 6), "box": b.box} for b in self.boxes
            ]
        if self.segments is not None:
            fields["segments"] = [{"label": s.label, "share": round(s.share, 6)} for s in self.segments]
        if self.embedding is not None:
            fields["embedding"] = self.embedding.tolist()
        return fields


def read_answer(
    output: Any, meaning: Meaning, view: View | None = None, top: int | None = 5, min_score: float = MIN_SCORE
) -> Answer:
    """Only a detector needs the `view`. The answer is empty for a batch of several, and where the task is unknown."""
    if meaning.task == "detection":
        found, *others = detections_in(output, meaning, min_score)
        assert view is not None
        boxes = view.in_photo(found.boxes, found.relative).round(2).tolist()
        masks = [None] * len(boxes) if found.masks is None else found.masks
        rows = zip(found.classes.tolist(), found.scores.tolist(), boxes, masks, strict=True)
        listed = [Box(index, meaning.label(index), score, box, mask) for index, score, box, mask in rows]
        return Answer() if others else Answer(boxes=listed)
    if meaning.task is None or not (meaning.task == "segmentation" or has_rows(main_tensor(output, meaning))):
        return Answer()
    if len(scores := class_scores(output, meaning)) != 1:
        return Answer()
    if meaning.task == "embedding":
        return Answer(embedding=scores[0].astype(np.float32))
    if meaning.task == "segmentation":
        masks = chosen(scores, meaning)[0]
        shares = masks.mean((1, 2))
        present = [index for index in ranked(shares) if shares[index]]
        return Answer(segments=[Segment(i, meaning.label(i), shares[i].item(), masks[i]) for i in present])
    best = ranked(scores[0], None if meaning.task == "regression" else top)
    return Answer(top=[ClassScore(index, meaning.label(index), scores[0, index].item()) for index in best])
