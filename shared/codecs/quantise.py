"""The `qN` codecs: uniform N-bit levels per channel (per token for sequences), then entropy coding."""

from __future__ import annotations

import math

import numpy as np

from shared.codecs.entropy import expand, squeeze

_MIN_GROUP = 16  # below this, a group's range would cost more bytes than its own scale saves


def _group_size(shape: tuple[int, ...]) -> int:
    """Returns how many consecutive values share one range."""
    first = min(2, len(shape) - 1)
    while first > 0 and math.prod(shape[first:]) < _MIN_GROUP:
        first -= 1
    return math.prod(shape[first:])


def quantise(array: np.ndarray, bits: int) -> list[bytes]:
    groups = array.reshape(-1, _group_size(array.shape))
    low = groups.min(axis=1, keepdims=True)
    step = np.maximum((groups.max(axis=1, keepdims=True) - low) / np.float32(2**bits - 1), np.float32(1e-30))
    scaled = groups - low
    scaled /= step
    scaled += 0.5
    levels = scaled.astype(np.uint8).reshape(-1)
    if bits <= 4:  # Huffman spends a whole bit on even the commonest symbol, so code pairs
        pairs = np.append(levels, levels[: len(levels) % 2]).view("<u2")
        levels = (pairs << 4 | pairs >> 8).astype(np.uint8)
    return [squeeze(low), squeeze(step), squeeze(levels)]


def dequantise(parts: list[bytes], shape: tuple[int, ...], bits: int) -> np.ndarray:
    count, size = math.prod(shape), _group_size(shape)
    low_frame, step_frame, level_frame = parts
    low, step = (expand(frame, count // size * 4).view("<f4")[:, None] for frame in (low_frame, step_frame))
    if bits <= 4:
        pairs = expand(level_frame, (count + 1) // 2).astype("<u2")
        levels = (pairs >> 4 | (pairs & 15) << 8).view(np.uint8)[:count]
    else:
        levels = expand(level_frame, count)
    values = levels.reshape(-1, size) * step
    values += low
    return values.reshape(shape)
