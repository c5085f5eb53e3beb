"""Top-1 and top-5 error, counted the same way for a split model and for a pruned one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutline.accuracy.classes import Classes
from cutline.accuracy.datasets import Sample
from dag.bundle.manifest import Meaning
from dag.tasks.scores import chosen, class_scores, ranked
from shared.errors import BadInput, BadOption


class Verdict(NamedTuple):
    best_five: list[int]
    chosen: list[int]  # the top class, or a multi-label model's set


def classes_of(meaning: Meaning) -> Classes:
    """One logit has two, for no and for yes."""
    if meaning.task not in ("classification", "multi-label") or not meaning.classes:
        raise BadOption(f"Error needs a classifier, and this model's task is {meaning.task or 'unknown'}.")
    labels = meaning.labels
    return Classes(
        max(meaning.classes, 2), [f"not {labels[0]}", *labels] if labels and len(labels) == 1 else labels
    )


def verdict_on(output: Any, meaning: Meaning, sample: Sample) -> Verdict:
    scores = class_scores(output, meaning, both_sides=True)
    if len(scores) != 1:
        raise BadInput(f"{sample.source} holds a batch of {len(scores)}, but has one label. Split it up.")
    return Verdict(ranked(scores[0], 5), chosen(scores, meaning)[0].nonzero()[0].tolist())


def errors(answers: Sequence[Verdict], samples: Sequence[Sample]) -> dict[str, float]:
    """Shares from 0 to 1."""
    pairs = list(zip(answers, samples, strict=True))
    return {
        f"top{k}_error": sum(sample.label not in answer.best_five[:k] for answer, sample in pairs)
        / len(pairs)
        for k in (1, 5)
    }
