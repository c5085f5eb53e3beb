"""Top-1 and top-5 error, counted the same way for a split model and for a pruned one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutline.accuracy.datasets import Sample
from dag.answers import class_scores, ranked
from shared.errors import BadInput, BadOption


def scores_of(output: Any) -> Any:
    scores = class_scores(output)
    if scores is None:
        raise BadOption("The model does not return (batch, classes) scores. Error needs a classifier.")
    return scores


def best_five(output: Any, sample: Sample) -> list[int]:
    scores = scores_of(output)
    if len(scores) != 1:
        raise BadInput(f"{sample.source} holds a batch of {len(scores)}, but has one label. Split it up.")
    return ranked(scores[0], 5)


def errors(answers: Sequence[list[int]], samples: Sequence[Sample]) -> dict[str, float]:
    """Shares from 0 to 1. Each answer lists classes, the best first."""
    pairs = list(zip(answers, samples, strict=True))
    return {
        f"top{k}_error": sum(sample.label not in answer[:k] for answer, sample in pairs) / len(pairs)
        for k in (1, 5)
    }
