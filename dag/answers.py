"""Reading a model's result, of tensors or of arrays: its main tensor, and for a classifier its best classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dag.graph.structure import tensors_in
from dag.values import is_array, is_tensor, to_numpy
from shared.arrays import FLOATS, dtype_name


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


def softmax(scores: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        grown = np.exp(scores - scores.max(-1, keepdims=True))
        return np.nan_to_num(grown / grown.sum(-1, keepdims=True))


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


def describe_answer(output: Any, labels: Sequence[str] | None, count: int) -> dict[str, Any]:
    """The answer for one photo or sample, as JSON."""
    scores = class_scores(output)
    return {"top": top_classes(scores[0], labels, count) if scores is not None and len(scores) == 1 else []}
