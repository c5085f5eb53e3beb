"""Multiplies matrices on the calling thread alone, so that BLAS's threads do not take the model's cores.

A large one would wake the threads of NumPy's BLAS, which then spin for a tenth of a second and take the model's cores.
"""

from __future__ import annotations

import numpy as np

_MOST_PRODUCTS = 2**18  # up to this many multiplications, OpenBLAS stays on one thread


def product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Multiplies two matrices in float32, one small tile at a time."""
    (height, depth), width = first.shape, second.shape[1]
    side = 32 if 32 * 32 * depth <= _MOST_PRODUCTS else 16
    rows = np.pad(first, ((0, -height % side), (0, 0))).reshape(-1, side, depth)
    columns = np.pad(second, ((0, 0), (0, -width % side))).reshape(depth, -1, 1, side)
    made = np.empty((len(rows), side, columns.shape[1], side), np.float32)
    np.matmul(rows, columns.transpose(1, 2, 0, 3).copy(), out=made.transpose(2, 0, 1, 3))
    return made.reshape(len(rows) * side, -1)[:height, :width]
