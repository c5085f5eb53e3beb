"""Recognising YOLO's output, which has no names to go by."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dag.bundle.manifest import Grid, Meaning
from shared.errors import BadOption
from shared.preprocess import Preprocess

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_GREY = (114, 114, 114)


def grid_meaning(
    outputs: Mapping[str, np.ndarray], input_shape: Sequence[int], labels: list[str] | None, is_named: bool
) -> Meaning | None:
    """Unless the task `is_named`, the first output must have a box for each cell of YOLO's usual grids."""
    name, values = next(iter(outputs.items()), ("", np.zeros(0)))
    if values.ndim != 3 or values.dtype.kind != "f" or len(input_shape) != 4:
        return None
    counts = [
        sum(math.ceil(input_shape[2] / s) * math.ceil(input_shape[3] / s) for s in one) for one in _STRIDES
    ]
    usual = {anchors * count for count in counts for anchors in (1, 3)}
    fitting = [
        (Grid(objectness=objectness, cells_last=last), width - 4 - objectness, cells)
        for last, (cells, width) in ((False, values.shape[1:]), (True, values.shape[:0:-1]))
        for objectness in (not last, last)  # the usual layout first
        if width - 4 - objectness >= 1 and (is_named or cells in usual)
    ]
    fitting.sort(key=lambda one: (one[2] not in usual, -one[2]))
    if not fitting:
        return None
    grid, classes, _ = next((one for one in fitting if labels and one[1] == len(labels)), fitting[0])
    cells = values[0].T if grid.cells_last else values[0]
    is_scored = bool(((cells[:, 4:] >= 0) & (cells[:, 4:] <= 1)).all())
    if not (is_named or (is_scored and cells[:, :4].max() > 2)):
        return None
    if labels and len(labels) != classes:
        raise BadOption(f"There are {len(labels)} labels, but the model scores {classes} classes.")
    return Meaning(
        task="detection",
        output=name,
        scoring="sigmoid",
        scored=is_scored,
        classes=classes,
        labels=labels or None,
        grid=grid,
    )


def letterboxed(preprocess: Preprocess | None) -> Preprocess | None:
    """As YOLO is trained: the photo keeps its shape inside a grey frame. One that says how to resize is left as it is."""
    if (
        preprocess is None
        or preprocess.resize
        or preprocess.aspect
        or "interpolation" in preprocess.model_fields_set
    ):
        return preprocess
    changes = {
        "resize": preprocess.size,
        "fit": "inside",
        "fill": _GREY,
        "resampler": "torch_float",
        "antialias": False,
    }
    return preprocess.model_copy(update=changes)
