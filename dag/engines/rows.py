"""Redoing only the rows of a batch that a draft could not call, which either end may do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dag.bundle.calls import check_shapes
from dag.bundle.reader import Bundle
from dag.graph.nodes import Value
from dag.graph.sizes import Shapes
from dag.values import copied, is_tensor, to_numpy
from shared.calibration import close_rows
from shared.errors import BadInput


def doubtful(scores: Any, margin: float) -> list[int]:
    return close_rows(to_numpy(scores).astype(np.float32, copy=False), margin)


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


def row_by_row(
    run: Callable[[Sequence[Any], Shapes], list[Any]], inputs: Sequence[Any], shapes: Shapes
) -> list[Any]:
    single = [(1, *shape[1:]) for shape in shapes]
    rows = [run([leaf[row : row + 1] for leaf in inputs], single) for row in range(shapes[0][0])]
    return [np.concatenate(column) for column in zip(*rows, strict=True)]
