"""Reading a model's result: its main tensor, and for a classifier its best classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dag.graph.structure import tensors_in


def main_tensor(output: Any) -> torch.Tensor | None:
    if isinstance(output, Mapping) and isinstance(output.get("logits"), torch.Tensor):
        return output["logits"]
    return next(tensors_in(output), None)


def class_scores(output: Any) -> torch.Tensor | None:
    """The (batch, classes) scores of a classifier, or None for any other result."""
    scores = (
        None
        if isinstance(output, list) and output and isinstance(output[0], Mapping)
        else main_tensor(output)
    )
    is_classifier = (
        scores is not None and scores.ndim == 2 and scores.is_floating_point() and scores.shape[1] > 1
    )
    return scores if is_classifier else None


def top_classes(row: torch.Tensor, labels: Sequence[str] | None, count: int) -> list[dict[str, Any]]:
    row = row.detach().float().cpu()
    is_probability = bool(row.min() >= 0) and abs(float(row.sum()) - 1) < 1e-3
    scores = (row if is_probability else row.softmax(0)).nan_to_num(0)
    return [
        {
            "index": index,
            "label": labels[index] if labels and len(labels) == len(row) else str(index),
            "score": round(float(scores[index]), 6),
        }
        for index in row.topk(min(count, len(row))).indices.tolist()
    ]
