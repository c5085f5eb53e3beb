"""The check of a draft, and the redo of the rows that fail it. Both ends use this."""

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

    margins: list[float]  # of each row
    errors: list[float]  # of the margins of the rows that were too close to call


def redo_close_rows(
    bundle: Bundle,
    values: Sequence[Value],
    shapes: Shapes,
    drafted: list[Any],
    scores: int,
    margin: float,
    redo: Callable[[Rows], Sequence[Any]],
) -> tuple[list[Any], Checked]:
    """A draft's outputs, with the rows replaced that are too close to call. `scores` says which output has those.

    `values` are those that `redo` takes rows of, or makes.
    """
    margins = margins_in(drafted[scores])
    if not (close := np.flatnonzero((margins < margin) | (margins == 0)).tolist()):
        return drafted, Checked(margins.tolist(), [])
    rows = Rows.of(bundle, values, shapes, close)
    merged = rows.put(drafted, redo(rows))
    errors = margin_errors(merged[scores][close], drafted[scores][close])
    return merged, Checked(margins.tolist(), errors.tolist())


class Rows(NamedTuple):
    """Some rows of a call, or with None all of it."""

    indices: list[int] | None
    shapes: Shapes  # of the model's inputs

    @classmethod
    def of(cls, bundle: Bundle, values: Sequence[Value], shapes: Shapes, indices: list[int]) -> Rows:
        """All of the call, unless each row of `values` depends on that row of the inputs alone."""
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
