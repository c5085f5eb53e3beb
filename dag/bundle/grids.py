"""Recognises YOLO's output by its shape and values, since it has no names. What is not certain is refused."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from dag.bundle.manifest import Grid, Meaning
from shared.errors import BadOption
from shared.media.preprocess import Preprocess

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_GREY = (114, 114, 114)
_LIST_WIDTH = 6  # a box, its score and its class
_EXTRAS = "has more than scores after each box, such as a mask's weights, keypoints or an angle"


class _UnknownHead(Exception):
    """An output that cannot be read as boxes. The message continues a sentence that starts with the output's name."""


def grid_meaning(
    outputs: Mapping[str, np.ndarray],
    input_shape: Sequence[int],
    labels: list[str] | None,
    is_named: bool,
    head_classes: int | None = None,
) -> Meaning | None:
    """Reads the first output as a grid of cells, or as an end-to-end head's list of boxes. Returns None for neither.

    `is_named` says that the user asked for detection. An unreadable head is then an error, and otherwise a warning.
    """
    name, values = next(iter(outputs.items()), ("", np.zeros(0)))
    if values.ndim != 3 or values.dtype.kind != "f" or len(input_shape) != 4 or not values.size:
        return None
    rows, size = values[0], input_shape[2:]
    is_list = _is_list(rows, size)
    cells_last = not is_list and _has_cells_last(rows.shape, size)
    cells = rows.T if cells_last else rows
    if cells.shape[1] < 5:
        return None
    is_like_yolo = is_list or (anchors_in(len(cells), size) and _are_shares(cells[:, 4]))
    if not (is_named or (is_like_yolo and (is_list or _are_pixels(cells)))):
        return None
    try:
        if is_list:
            meaning = _list_meaning(cells, labels, head_classes)
        else:
            meaning = _cells_meaning(cells, cells_last, size, labels, head_classes)
    except _UnknownHead as error:
        cause = f"Cutline cannot read boxes from this head: {name} of shape {values.shape} {error}."
        if is_named:
            raise BadOption(f"{cause} Prepare it without --task to get its tensors.") from error
        logging.getLogger("cutline").warning("%s", cause)
        return None
    if labels and meaning.classes not in (None, len(labels)):
        raise BadOption(
            f"There are {len(labels)} labels, but the model scores {meaning.classes} classes. Name each once."
        )
    return meaning.model_copy(update={"output": name, "labels": labels or None})


def anchors_in(count: int, size: Sequence[int]) -> int | None:
    """Returns how many boxes each cell has, if `count` boxes fill YOLO's usual grids for an input of this size."""
    cells = [sum(math.ceil(size[0] / s) * math.ceil(size[1] / s) for s in strides) for strides in _STRIDES]
    return next((anchors for anchors in (1, 3) if count / anchors in cells), None)


def _has_cells_last(shape: Sequence[int], size: Sequence[int]) -> bool:
    """Whether the cells lie along the last axis. Theirs is the axis that fits the usual grids, or else the longer."""
    first, last = ((anchors_in(count, size) is not None, count) for count in shape)
    return last > first


def _are_shares(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _are_pixels(rows: np.ndarray) -> bool:
    """Whether the boxes are in pixels. Shares of the input's sides and raw offsets stay below the size of a cell."""
    return bool(rows[:, :4].max() > _STRIDES[0][0])


def _are_corners(rows: np.ndarray, share: float = 0.5) -> bool:
    """Whether over this share of the boxes end to the right of and below their start. Unsure boxes need not."""
    boxes = rows[rows[:, :4].any(1), :4]
    return bool((boxes[:, 2:] > boxes[:, :2]).all(1).mean() > share)


def _is_list(rows: np.ndarray, size: Sequence[int]) -> bool:
    """Whether each row is a final box, with a score and a class's index. If it may be a grid, the rows must be ranked."""
    if rows.shape[1] < _LIST_WIDTH or not _are_shares(scores := rows[:, 4]):
        return False
    has_indices = (rows[:, 5] == np.abs(rows[:, 5].round())).all()
    is_ranked = scores[0] > scores[-1] and (np.diff(scores) <= 0).all()
    is_no_grid = rows[:, 5].max() > 1 or (rows.shape[1] == _LIST_WIDTH and not anchors_in(len(rows), size))
    return bool(has_indices and (is_ranked or is_no_grid) and not anchors_in(rows.shape[1], size))


def _list_meaning(rows: np.ndarray, labels: list[str] | None, classes: int | None) -> Meaning:
    """Describes a list of boxes. YOLO lists corners in pixels, and RT-DETR centres and sides in shares of the input."""
    if rows.shape[1] > _LIST_WIDTH:
        raise _UnknownHead(_EXTRAS)
    if not rows[:, :4].any():
        raise _UnknownHead("has no box for the example. Give --example with a photo in which it finds one")
    is_relative = _are_shares(rows[:, :4]) and not _are_corners(rows)
    if not (is_relative or (_are_pixels(rows) and _are_corners(rows))):
        raise _UnknownHead("lists neither corners in pixels, nor centres and sides in shares of the input")
    if labels and not classes and (highest := int(rows[:, 5].max())) >= len(labels):
        raise BadOption(
            f"There are {len(labels)} labels, but the model scores {highest + 1} classes or more. Name each once."
        )
    grid = Grid(objectness=False, cells_last=False, end_to_end=True, relative=is_relative)
    return Meaning(task="detection", scoring="sigmoid", scored=True, classes=classes, grid=grid)


def _cells_meaning(
    cells: np.ndarray, cells_last: bool, size: Sequence[int], labels: list[str] | None, stated: int | None
) -> Meaning:
    """Describes a grid. Where the layout shows an objectness, a wrong number of labels cannot change that."""
    scores, anchors = cells[:, 4:], anchors_in(len(cells), size)
    if not _are_pixels(cells):
        raise _UnknownHead("has boxes that are not in the input's pixels")
    middles = (cells[:, :2] + cells[:, 2:4]) / 2 / size[::-1]
    if _are_corners(cells, 0.9) and (middles.min(0) < 1 / 4).all() and (middles.max(0) > 3 / 4).all():
        raise _UnknownHead("has each box's corners, where a grid has its centre and sides")
    if _are_shares(scores[:, 0]) and not _are_shares(scores):
        raise _UnknownHead(_EXTRAS)
    if anchors == 1 and not cells_last:
        objectness = _has_objectness(scores, labels, stated)
    else:
        objectness = scores.shape[1] > 1 and (anchors == 3 or not cells_last)
    classes = scores.shape[1] - objectness
    if stated and stated < classes:
        raise _UnknownHead(f"{_EXTRAS}, since its head has only {stated} classes")
    grid = Grid(objectness=objectness, cells_last=cells_last)
    scored = _are_shares(scores)
    return Meaning(task="detection", scoring="sigmoid", scored=scored, classes=classes, grid=grid)


def _has_objectness(scores: np.ndarray, labels: list[str] | None, stated: int | None) -> bool:
    """Tells YOLOX's grid, which has an objectness, from a transposed v8's, which has the same layout and has none."""
    width, sure = scores.shape[1], scores > 0.5
    if width == 1 or (stated and stated <= width):
        return (stated or 1) < width
    if not labels:
        raise _UnknownHead(f"may score {width} classes, or an objectness and {width - 1}. Give --labels")
    if _are_shares(scores) and sure.any():  # an object then scores high twice
        return bool((sure[:, 0] & sure[:, 1:].any(1)).any())
    return len(labels) < width


def as_trained(preprocess: Preprocess | None, grid: Grid) -> Preprocess | None:
    """Adds the resize that the detector was trained with, unless one is set: a grey frame, or RT-DETR's stretch."""
    if not preprocess or preprocess.resize or preprocess.aspect:
        return preprocess
    if "interpolation" in preprocess.model_fields_set:
        return preprocess
    letterbox = {} if grid.relative else {"resize": preprocess.size, "fit": "inside", "fill": _GREY}
    return preprocess.model_copy(update={"resampler": "torch_float", "antialias": False, **letterbox})
