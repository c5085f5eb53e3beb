"""Entropy coding for a matrix of small integers whose rows, and whose columns, differ in size.

Each level's size is predicted from the means of its row and its column, and levels are sorted by that. The low bits
that the prediction leaves to chance are sent as they are. The rest are counted out in unary, which zstd then shortens.
"""

from __future__ import annotations

import numpy as np

from shared.codecs.entropy import expand_up_to, squeeze, squeeze_blocks

LARGEST = 2**15 - 1
_ONE = 24  # the grade of a mean size of 1. Each grade is half an octave.
_GRADES = 64
_MOST_BYTES = 4  # of unary, for each level on average
# How many of a level's low bits are sent as they are, by the sum of its row's grade and its column's.
_LOW_BITS = ((np.arange(2 * _GRADES) - 2 * _ONE - 1) // 2).clip(0, 14).astype(np.uint8)
_BLOCK_STARTS = 2 * _ONE + np.array([-7, -4, -2, 0, 3])  # each block gets a Huffman table of its own


def _grades(means: np.ndarray) -> np.ndarray:
    return np.rint(2 * np.log2(means + 1e-9) + _ONE).clip(0, _GRADES - 1).astype(np.uint8)


def _sorting(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the levels' order by rising grade, and where in that order each grade starts."""
    counts = np.convolve(np.bincount(rows, minlength=_GRADES), np.bincount(columns, minlength=_GRADES))
    return np.argsort(rows[:, None] + columns, axis=None, kind="stable"), np.append(0, counts.cumsum())


def _plane_starts(starts: np.ndarray) -> list[int]:
    """Returns, for each low bit from the lowest, the first level in the order that has that bit."""
    firsts = starts[np.searchsorted(_LOW_BITS, np.arange(1, _LOW_BITS[-1] + 1))]
    return firsts[firsts < starts[-1]].tolist()


def pack_levels(levels: np.ndarray) -> list[bytes] | None:
    """Packs a matrix of whole float32 values up to LARGEST. Returns None if their sizes are far from any prediction."""
    sizes = np.abs(levels)
    means = sizes.mean(1)
    weights = 1 / (means + 1)  # or the few large rows would decide every column's grade
    rows, columns = _grades(means), _grades(np.einsum("i,ij", weights, sizes) / max(weights @ means, 1e-9))
    order, starts = _sorting(rows, columns)
    ordered = levels.astype(np.int16).take(order)
    high, bits = np.abs(ordered), [np.compress(ordered != 0, ordered) < 0]
    for start in _plane_starts(starts):
        bits.append((high[start:] & 1).astype(bool))
        high[start:] >>= 1
    ends = np.cumsum(high + np.int32(1)) - 1
    if ends[-1] >= 8 * _MOST_BYTES * levels.size:
        return None
    unary = np.zeros(ends[-1] + 1, bool)
    unary[ends] = True
    blocks = np.split(np.packbits(unary), ends.take(starts[_BLOCK_STARTS], mode="clip") // 8)
    plain = np.packbits(np.concatenate([*bits[1:], bits[0]]))
    return [squeeze(np.append(rows, columns)), squeeze_blocks(blocks), plain.tobytes()]


def unpack_levels(parts: list[bytes], most_rows: int, width: int) -> np.ndarray:
    grade_frame, unary_frame, plain = parts
    grades = expand_up_to(grade_frame, most_rows + width)
    if (height := len(grades) - width) < 1:
        raise ValueError(f"it grades fewer than the {width} blocks that its shape needs")
    count = height * width
    unary = np.unpackbits(expand_up_to(unary_frame, _MOST_BYTES * count)).view(bool)
    if grades.max() >= _GRADES or np.count_nonzero(unary) != count:
        raise ValueError(f"its levels are not the {count} that its shape needs")
    order, starts = _sorting(grades[:height], grades[height:])
    sizes = (np.diff(np.flatnonzero(unary), prepend=-1) - 1).astype(np.float32)
    planes = _plane_starts(starts)
    plane_ends = np.cumsum([count - start for start in planes], dtype=int)
    *lows, signs = np.split(np.unpackbits(np.frombuffer(plain, np.uint8)), plane_ends)
    for start, low in zip(reversed(planes), reversed(lows), strict=True):
        sizes[start:] = 2 * sizes[start:] + low
    signed = np.flatnonzero(sizes != 0)
    if not 0 <= len(signs) - len(signed) < 8 or sizes.max() > LARGEST:
        raise ValueError("its levels' low bits and signs do not fit their sizes")
    sizes[signed] *= 1 - 2 * signs[: len(signed)].astype(np.float32)
    levels = np.empty(count, np.float32)
    levels[order] = sizes
    return levels.reshape(height, width)
