"""Scores a model's outputs: error against labels, and agreement with the unsplit model."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from cutline.accuracy.datasets import Sample
from cutline.calibration.boxes import sure_score
from dag.bundle.manifest import Meaning
from dag.tasks.agreement import agreement, count_sure_boxes
from dag.tasks.answers import postprocess
from dag.tasks.detections import detections_in
from dag.tasks.scores import MIN_SCORE, class_scores, ranked
from shared.errors import BadInput


def label_rank(output: Any, meaning: Meaning, sample: Sample) -> int:
    """Returns how many classes the output puts before the sample's label."""
    scores = class_scores(output, meaning, both_sides=True)
    if len(scores) != 1 or sample.label is None:
        raise BadInput(f"{sample.source} holds a batch of {len(scores)}, but has one label. Split it up.")
    return ranked(scores[0]).index(sample.label)


def errors(ranks: Sequence[int]) -> dict[str, float]:
    """Returns the top-1 and top-5 error as shares from 0 to 1, or nothing if there were no labels."""
    return {f"top{k}_error": fmean(rank >= k for rank in ranks) for k in (1, 5) if ranks}


def compared_part(output: Any, meaning: Meaning, metric: str) -> Any:
    """Returns the part of an output that the metric reads, since a detector's or a segmenter's can take tens of MB."""
    if metric == "boxes":
        return [found._replace(masks=None) for found in detections_in(output, meaning)]
    masks = postprocess(output, meaning, MIN_SCORE) if metric == "pixels" else None
    return masks if masks and masks.arrays else output


def total_agreement(
    exact: Sequence[Any], other: Sequence[Any], meaning: Meaning, metric: str
) -> float | None:
    """Returns the agreement over all samples, from their compared parts. It is None if no answer has a sure box."""
    if metric != "boxes":
        return fmean(agreement(metric, meaning, *pair) for pair in zip(exact, other, strict=True))
    sure = sure_score(chain(*exact))
    counts = [count_sure_boxes(*pair, sure) for pair in zip(chain(*exact), chain(*other), strict=True)]
    agreeing, boxes = map(sum, zip(*counts, strict=True))
    return agreeing / boxes if boxes else None
