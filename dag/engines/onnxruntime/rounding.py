"""The arithmetic that rounds values and weights to the levels of int8."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shared.calibration import Range


def step_and_zero(values: Range) -> tuple[np.ndarray, np.ndarray]:
    """Returns the step between the 256 unsigned levels that span a range and zero, and the level of zero."""
    low, high = min(values.low, 0), max(values.high, 0)
    step = max(high - low, 1e-12) / 255
    return np.array(step, np.float32), np.array(round(-low / step), np.uint8)


def channel_scales(values: Range) -> np.ndarray:
    """Returns a scale for each of a value's channels, or a single 1 if they share one range."""
    return np.array(values.scales or [1], np.float32)


def rounded(weight: np.ndarray, top: int, least_step: Any = 0) -> tuple[np.ndarray, np.ndarray]:
    """Rounds a weight to signed levels up to `top`. Returns those, and a step for each index of the first axis."""
    rows = weight.reshape(len(weight), -1)
    step = np.maximum(np.maximum(rows.max(1), -rows.min(1)) / top, least_step + 1e-20)
    step = step.astype(np.float32)  # NumPy 1 would widen it
    exact = np.divide(rows, step[:, None], order="C")
    levels = np.rint(exact)
    if (taps := math.prod(weight.shape[2:])) > 1:
        _cancel_errors(levels.reshape(-1, taps), (exact - levels).reshape(-1, taps))
    return levels.clip(-top, top, out=levels).astype(np.int8).reshape(weight.shape), step


def _cancel_errors(kernels: np.ndarray, errors: np.ndarray) -> None:
    """Rounds each kernel's closest calls the other way, until its errors add up to under half a level.

    Neighbouring inputs are alike, so that sum is most of what reaches the output (Guo et al., SQuant, ICLR 2022).
    This halves ResNet-18's error.
    """
    owed = np.rint(errors @ np.ones(errors.shape[1], errors.dtype))
    rows = np.flatnonzero(owed)
    while len(rows):
        sign = np.sign(owed[rows])
        taps = (errors[rows] * sign[:, None]).argmax(1)
        kernels[rows, taps] += sign
        errors[rows, taps] -= sign
        owed[rows] -= sign
        rows = rows[np.abs(owed[rows]) > 0]


def rounded_filters(
    weight: np.ndarray,
    bias: np.ndarray,
    groups: int,
    source: Range,
    source_step: np.ndarray,
    result: Range,
    top: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a convolution's levels, each filter's step, and the bias in the units of the filter's sums.

    `source_step` does not follow from `source` after pooling, whose result keeps the step of its input.
    """
    theirs, ours, taps = channel_scales(source), channel_scales(result), [1] * (weight.ndim - 2)
    if len(theirs) > 1 or len(ours) > 1:
        gains = _by_filter(theirs, groups, len(weight)) / ours[:, None]
        weight, bias = weight * gains.reshape(len(weight), -1, *taps), bias / ours
    # A channel whose weights are nearly zero needs a step at which its bias still fits 32 bits.
    levels, step = rounded(weight, top, least_step=np.abs(bias) / source_step / 2**30)
    if source.means:  # the bias takes back what rounding adds on average
        errors = (levels * step.reshape(-1, 1, *taps) - weight).reshape(*weight.shape[:2], -1)
        errors = errors @ np.ones(errors.shape[2], np.float32)
        bias = bias - (errors * _by_filter(source.means / theirs, groups, len(weight))).sum(1)
    return levels, step, np.rint(bias / step / source_step).astype(np.int32)


def _by_filter(channels: np.ndarray, groups: int, filters: int) -> np.ndarray:
    """Takes a figure for each input channel, or one for all, and returns those that each filter reads."""
    rows = channels.reshape(groups if len(channels) > 1 else 1, -1)
    return rows.repeat(filters // len(rows), axis=0)
