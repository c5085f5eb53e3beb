"""Checks a draft's answer, and redoes the rows of its batch that are too close to call. Both ends use this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dag.bundle.calls import check_shapes
from dag.bundle.reader import Bundle
from dag.graph.nodes import Value
from dag.graph.sizes import Shapes
from dag.tasks.agreement import margin_errors, margins_in
from dag.values import copied, is_tensor
from shared.errors import BadInput


class Checked(NamedTuple):
    """What a draft's check showed."""

    margins: list[float]  # between the two best scores of each row
    errors: list[float]  # how far off the draft's margin was, for each row that was redone


def redo_close_rows(
    bundle: Bundle,
    values: Sequence[Value],
    shapes: Shapes,
    drafted: list[Any],
    scores: int,
    margin: float,
    redo: Callable[[Rows], Sequence[Any]],
) -> tuple[list[Any], Checked]:
    """Replaces a draft's rows whose two best scores are closer than `margin` with what `redo` gives for them.

    `scores` is the index of the output that has the scores. `values` are those that `redo` takes rows of, or makes.
    """
    margins = margins_in(drafted[scores])
    if not (close := np.flatnonzero((margins < margin) | (margins == 0)).tolist()):
        return drafted, Checked(margins.tolist(), [])
    rows = Rows.of(bundle, values, shapes, close)
    merged = rows.put(drafted, redo(rows))
    errors = margin_errors(merged[scores][close], drafted[scores][close])
    return merged, Checked(margins.tolist(), errors.tolist())


class Rows(NamedTuple):
    """The rows of a batch to redo. With no `indices`, it stands for the whole call."""

    indices: list[int] | None
    shapes: Shapes  # of the model's inputs

    @classmethod
    def of(cls, bundle: Bundle, values: Sequence[Value], shapes: Shapes, indices: list[int]) -> Rows:
        """Picks these rows, or the whole call if the model mixes rows or cannot take the smaller batch."""
        if not bundle.by_row(values) or len(indices) == shapes[0][0]:
            return cls(None, shapes)
        fewer = [(len(indices), *shape[1:]) for shape in shapes]
        try:
            check_shapes(bundle.manifest, fewer)
        except BadInput:
            return cls(None, shapes)
        return cls(indices, fewer)

    def take(self, leaves: Sequence[Any]) -> list[Any]:
        return list(leaves) if self.indices is None else [leaf[self.indices] for leaf in leaves]

    def put(self, drafted: Sequence[Any], redone: Sequence[Any]) -> list[Any]:
        if self.indices is None:
            return list(redone)
        merged = list(map(copied, drafted))
        for leaf, rows in zip(merged, redone, strict=True):
            leaf[self.indices] = rows.to(leaf) if is_tensor(leaf) else rows
        return merged
