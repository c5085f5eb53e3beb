"""Measures how far one answer is from another, for calibration, the audits and `evaluate`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dag.bundle.manifest import Meaning
from dag.graph.structure import flatten
from dag.tasks.answers import Postprocessed, postprocess
from dag.tasks.detections import Detections, overlaps
from dag.tasks.scores import MIN_SCORE, chosen, class_scores
from dag.values import to_numpy
from shared.calibration import SURE_SCORE

_SAME_BOX = 0.5  # intersection over union
_SAMPLED_ROWS = 24


def agreement(metric: str, meaning: Meaning, exact: Any, other: Any, sure_score: float = SURE_SCORE) -> float:
    """Returns how well one call's two outputs agree, from 0 to 1. For boxes and pixels, either may be postprocessed."""
    if metric == "l2":
        return l2_agreement(exact, other)
    if metric == "pixels":
        meaning = meaning.model_copy(update={"task": "segmentation"})
    if metric == "boxes" or isinstance(exact, Postprocessed) or isinstance(other, Postprocessed):
        pair = [
            one if isinstance(one, Postprocessed) else postprocess(one, meaning, MIN_SCORE)
            for one in (exact, other)
        ]
        if not all(one.arrays for one in pair):
            return 1.0
        if metric != "boxes":
            return mask_agreement(*(dict(zip(*one.arrays, strict=True)) for one in pair))
        agreeing, sure = count_sure_boxes(
            Detections(*pair[0].arrays), Detections(*pair[1].arrays), sure_score
        )
        return agreeing / sure if sure else 1.0
    if metric == "top1":
        meaning = meaning.model_copy(update={"task": "classification"})
    first, second = (chosen(class_scores(one, meaning), meaning) for one in (exact, other))
    return float((first == second).all(1).mean())


def mask_agreement(first: dict[int, np.ndarray], second: dict[int, np.ndarray]) -> float:
    """Returns the share of pixels that have the same classes in both sets of masks."""
    differing = [
        first.get(index, False) != second.get(index, False) for index in first.keys() | second.keys()
    ]
    return 1 - float(np.any(differing, axis=0).mean()) if differing else 1.0


def count_sure_boxes(first: Detections, second: Detections, sure_score: float) -> tuple[int, int]:
    """Returns how many of the two answers' sure boxes the other answer has too, and how many are sure in all."""
    agreeing = sure = 0
    for ours, theirs in ((first, second), (second, first)):
        shares = (
            overlaps(ours.boxes, theirs.boxes)
            * (ours.classes[:, None] == theirs.classes)
            * (theirs.scores >= MIN_SCORE)
        )
        for at in np.flatnonzero(ours.scores >= sure_score):
            sure += 1
            if shares.shape[1] and shares[at].max() >= _SAME_BOX:
                shares[:, shares[at].argmax()], agreeing = 0, agreeing + 1
    return agreeing, sure


def l2_agreement(reference: Any, output: Any) -> float:
    """Returns 1 minus the relative L2 error of the worst output tensor, so that a large one cannot hide a small one."""
    worst = 1.0
    for pair in zip(flatten(reference, arrays=True)[0], flatten(output, arrays=True)[0], strict=True):
        exact, lossy = (np.asarray(leaf, np.result_type(leaf, np.float64)) for leaf in map(to_numpy, pair))
        if exact.shape != lossy.shape:
            return 0.0
        with np.errstate(all="ignore"):
            error = np.linalg.norm(
                np.where((exact == lossy) | (np.isnan(exact) & np.isnan(lossy)), 0, exact - lossy)
            )
            share = error / max(float(np.linalg.norm(exact[np.isfinite(exact)])), 1e-30)
        worst = min(worst, 1 - float(share) if share < 1 else 0.0)
    return worst


def margins_in(scores: Any) -> np.ndarray:
    """Returns how far each row's best class leads the next. It is 0 where the scores are not numbers."""
    best = np.partition(to_numpy(scores).astype(np.float32, copy=False), -2, axis=1)[:, -2:]
    with np.errstate(invalid="ignore"):
        return np.minimum(np.fmax(best[:, 1] - best[:, 0], 0), np.finfo(np.float32).max)


def margin_errors(exact: Any, draft: Any) -> np.ndarray:
    """Returns how far a draft moved each row's best class against the runner-up, or the class that it chose instead."""
    exact, draft = (to_numpy(one).astype(np.float64) for one in (exact, draft))
    second, best = np.argpartition(exact, -2, axis=1)[:, -2:].T
    rows, rival = np.arange(len(exact)), np.where(draft.argmax(1) == best, second, draft.argmax(1))
    with np.errstate(invalid="ignore"):
        change = draft - exact
        return np.nan_to_num(np.abs(change[rows, rival] - change[rows, best]), nan=1e30, posinf=1e30)


def input_traits(leaves: Sequence[Any]) -> list[float]:
    """Returns an input's level, contrast, grain, sharpness and colour, which move when the kind of input does."""
    first = to_numpy(leaves[0][:1] if leaves[0].shape else leaves[0])
    if first.dtype.kind != "f" or first.ndim < 2 or first.shape[-1] < 8 or not first.size:
        return []
    planes = first.reshape(-1, first.shape[-2], first.shape[-1])[:3]
    sample = planes[:, :: max(planes.shape[1] // _SAMPLED_ROWS, 1)].astype(np.float32)
    with np.errstate(all="ignore"):
        steps = sample[0, :, 1:] - sample[0, :, :-1]
        grain, fine = (_mean(np.abs(one)) + 1e-6 for one in (steps, steps[:, 1:] - steps[:, :-1]))
        spread = _spread(sample[0]) + 1e-6
        colour = _spread(sample[0] - sample[-1]) / spread + 0.01
        return _finite([_mean(sample), *np.log([spread, grain / spread, fine / grain, colour]).tolist()])


def score_traits(scores: Any) -> list[float]:
    """Returns the log of the spread of the first row's class scores, which also moves with the kind of input."""
    with np.errstate(all="ignore"):
        return _finite([math.log(_spread(to_numpy(scores)[0].astype(float)) + 1e-9)])


# These replace NumPy's `mean`, `std` and `nan_to_num`, which in every call would cost a tenth of a small model's time.


def _mean(values: np.ndarray) -> float:
    return float(np.add.reduce(values, None)) / values.size


def _spread(values: np.ndarray) -> float:
    away = values - _mean(values)
    return math.sqrt(_mean(away * away))


def _finite(traits: list[float]) -> list[float]:
    return [0.0 if math.isnan(one) else min(max(one, -1e9), 1e9) for one in traits]
