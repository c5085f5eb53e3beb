"""Resizing with torch's arithmetic, which differs from Pillow's by a grey level here and there."""

from __future__ import annotations

import math

import numpy as np

_MAX_BITS = 22


def _filter(distance: np.ndarray, interpolation: str) -> np.ndarray:
    if interpolation == "bilinear":
        return np.maximum(1 - distance, 0)
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _taps(
    old: int, new: int, interpolation: str, real: type, antialias: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel, the old ones that it reads and their weights, computed in the type `real`."""
    scale = real(old) / real(new)
    stretch = max(scale, real(1)) if antialias else real(1)
    reach = stretch * real(1 if interpolation == "bilinear" else 2)
    centres = (scale * (np.arange(new)[:, None] + 0.5)).astype(real)
    first = np.maximum((centres - reach + 0.5).astype(int), 0)
    end = np.minimum((centres + reach + 0.5).astype(int), old)
    places = first + np.arange(2 * math.ceil(reach) + 1)
    distance = np.abs((places.astype(real) - centres + 0.5) * (real(1) / stretch))
    weights = _filter(distance, interpolation) * (places < end)
    return np.minimum(places, old - 1), weights / weights.sum(1, keepdims=True)


def resampled(
    pixels: np.ndarray, size: int, crop: slice, interpolation: str, in_bytes: bool, antialias: bool = True
) -> np.ndarray:
    """The part `crop` of `pixels` with their first axis resized. In bytes, the weights are 16-bit integers."""
    if len(pixels) == size:
        return pixels[crop]
    if interpolation == "nearest":
        centres = (np.float32(len(pixels)) / np.float32(size) * (np.arange(size) + 0.5)).astype(np.float32)
        return pixels[np.minimum(centres.astype(int), len(pixels) - 1)[crop]]
    pixels = np.ascontiguousarray(pixels)
    places, weights = _taps(
        len(pixels), size, interpolation, np.float64 if in_bytes else np.float32, antialias
    )
    if in_bytes:
        bits = next(
            (n for n in range(_MAX_BITS) if int(0.5 + weights.max() * 2 ** (n + 1)) >= 2**15), _MAX_BITS
        )
        weights = (weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    taps = zip(places[crop].T, weights[crop].T[:, :, None, None], strict=True)
    total = np.zeros((len(places[crop]), *pixels.shape[1:]), weights.dtype)
    for place, weight in taps:
        total += pixels[place] * weight
    return ((total + (1 << bits - 1)) >> bits).clip(0, 255).astype(np.uint8) if in_bytes else total
