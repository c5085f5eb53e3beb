"""Reads a model's result for one sample as classes, boxes, segments or an embedding, as its bundle says."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from dag.bundle.manifest import Meaning
from dag.bundle.tasks import has_rows
from dag.tasks.detections import Detections, detections_in
from dag.tasks.scores import MIN_SCORE, chosen, class_scores, embedding_in, main_tensor, ranked
from shared.media.preprocess import Preprocess, Window

FOUND_TASKS = ("detection", "segmentation")


class View(NamedTuple):
    """Says where a model's input lies in the upright photo."""

    photo: tuple[int, int]  # its height and width
    window: Window

    @classmethod
    def of(cls, height: int, width: int, preprocess: Preprocess | None) -> View:
        """Returns the view of a photo of this size. Without preprocessing, the input is the whole photo."""
        size = height, width
        return cls(size, preprocess.window(*size) if preprocess else Window(size, (0, 0), size))

    def in_photo(self, boxes: np.ndarray, relative: bool) -> np.ndarray:
        """Converts boxes from the input's pixels, or from shares of its sides if `relative`, to the photo's pixels."""
        photo, resized, start, size = (np.tile(pair[::-1], 2) for pair in (self.photo, *self.window))
        return (boxes * (size if relative else 1) + start) * photo / resized


@dataclass(frozen=True)
class ClassScore:
    """A class and its score."""

    index: int
    label: str
    score: float


@dataclass(frozen=True)
class Box(ClassScore):
    """An object that a detector found."""

    box: list[float]  # x0, y0, x1, y1 in the upright photo's pixels
    mask: np.ndarray | None = field(default=None, repr=False, compare=False)  # over the model's input


@dataclass(frozen=True)
class Segment:
    """The pixels that a segmenter gave to one class."""

    index: int
    label: str
    share: float  # of the pixels
    mask: np.ndarray = field(repr=False, compare=False)  # over the model's input


@dataclass(frozen=True)
class Answer:
    """What a model found in one sample, with the best first. What the task does not give is None, or for `top` empty."""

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


class Postprocessed(NamedTuple):
    """A detector's or a segmenter's output for one picture, cut down to what its answer needs."""

    arrays: list[Any]  # those of `Detections`, or the classes that are present and their masks


def postprocess(output: Any, meaning: Meaning, min_score: float) -> Postprocessed:
    """Cuts a detector's or a segmenter's output down to its boxes or masks. A batch of several gives no arrays."""
    if meaning.task == "detection":
        found, *others = detections_in(output, meaning, min_score)
        return Postprocessed([] if others else [np.asarray(part) for part in found if part is not None])
    if len(scores := class_scores(output, meaning)) != 1:
        return Postprocessed([])
    masks = chosen(scores, meaning)[0]
    present = np.flatnonzero(masks.any((1, 2)))
    return Postprocessed([present, masks[present]])


def read_answer(
    output: Any,
    meaning: Meaning,
    view: View | None = None,
    top: int | None = 5,
    min_score: float = MIN_SCORE,
    mask: np.ndarray | None = None,
    classes: Collection[int] | None = None,
) -> Answer:
    """Returns the answer in one sample's output. A detector needs the `view`, and pooled tokens their `mask`.

    With `classes`, only those are listed. The answer is empty for a batch of several, and where the task is unknown.
    """

    def is_listed(index: int) -> bool:
        return classes is None or index in classes

    if meaning.task in FOUND_TASKS:
        (arrays,) = output if isinstance(output, Postprocessed) else postprocess(output, meaning, min_score)
        if not arrays:
            return Answer()
        if meaning.task == "segmentation":
            return Answer(segments=[one for one in _segments(meaning, *arrays) if is_listed(one.index)])
        assert view is not None
        boxes = _boxes(meaning, Detections(*arrays), view)
        return Answer(boxes=[one for one in boxes if one.score >= min_score and is_listed(one.index)])
    if meaning.task == "embedding":
        return Answer(embedding=embedding_in(output, meaning, mask))
    if meaning.task is None or not has_rows(main_tensor(output, meaning)):
        return Answer()
    if len(scores := class_scores(output, meaning)) != 1:
        return Answer()
    best = islice(filter(is_listed, ranked(scores[0])), None if meaning.task == "regression" else top)
    return Answer(top=[ClassScore(index, meaning.label(index), scores[0, index].item()) for index in best])


def _boxes(meaning: Meaning, found: Detections, view: View) -> list[Box]:
    boxes = view.in_photo(found.boxes, bool(found.relative))
    if meaning.grid:  # its boxes may reach into the padding
        boxes = boxes.clip(0, np.tile(view.photo[::-1], 2))
    masks = [None] * len(boxes) if found.masks is None else found.masks
    rows = zip(found.classes.tolist(), found.scores.tolist(), boxes.round(2).tolist(), masks, strict=True)
    return [Box(index, meaning.label(index), score, box, mask) for index, score, box, mask in rows]


def _segments(meaning: Meaning, classes: np.ndarray, masks: np.ndarray) -> list[Segment]:
    shares, indices = masks.mean((1, 2)), classes.tolist()
    return [
        Segment(indices[at], meaning.label(indices[at]), shares[at].item(), masks[at])
        for at in ranked(shares)
    ]
