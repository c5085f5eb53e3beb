"""The `fitted` codec: a tensor's blocks as rounded components, in a basis that was fitted to the model."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from shared.codecs.entropy import expand, squeeze
from shared.codecs.levels import LARGEST, pack_levels, unpack_levels

PROBES = 4  # an encoder's last rows, which are random sums of the components that it leaves out
WEAK = 0.25  # of a step. A component with less spread is nearly always rounded to zero.
_SPARE = 0.7  # of that. A component with more is measured, since a busy input may need it.
_STEPS_PER_OCTAVE = 4
# A block's step grows as this power of its contrast, since an error matters less in a busy one.
_MASKING = 0.3
_FAINT = 0.5  # of the samples' contrast. Below it, all steps shrink with the input.
_STRANGE = 8  # times the samples' spread, in the components that are left out
_MOST_PADDING = 4  # times the tensor's own size
_MOST_PRODUCTS = 2**18  # up to this many multiplications, OpenBLAS stays on one thread

Shape = tuple[int, ...]


def product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Multiplies two matrices in float32, one small tile at a time, so that only the calling thread works.

    A large product would wake BLAS's threads, which then spin for a tenth of a second and take the model's cores.
    """
    (height, depth), width = first.shape, second.shape[1]
    side = 32 if 32 * 32 * depth <= _MOST_PRODUCTS else 16
    rows = np.pad(first, ((0, -height % side), (0, 0))).reshape(-1, side, depth)
    columns = np.pad(second, ((0, 0), (0, -width % side))).reshape(depth, -1, 1, side)
    made = np.empty((len(rows), side, columns.shape[1], side), np.float32)
    np.matmul(rows, columns.transpose(1, 2, 0, 3).copy(), out=made.transpose(2, 0, 1, 3))
    return made.reshape(len(rows) * side, -1)[:height, :width]


def to_blocks(array: np.ndarray, block: Shape) -> np.ndarray:
    """Cuts an array into blocks, one in each column. An axis that ends within a block is padded with its last values."""
    padding = [(0, -size % side) for size, side in zip(array.shape, block, strict=True)]
    array = np.pad(array, padding, "edge") if any(more for _, more in padding) else array
    counts = block_counts(array.shape, block)
    split = array.reshape([n for count, side in zip(counts, block, strict=True) for n in (count, side)])
    return split.transpose(*range(1, split.ndim, 2), *range(0, split.ndim, 2)).reshape(math.prod(block), -1)


def block_counts(shape: Shape, block: Shape) -> list[int]:
    """Returns how many blocks cover each axis."""
    return [-(-size // side) for size, side in zip(shape, block, strict=True)]


def _from_blocks(columns: np.ndarray, shape: Shape, block: Shape) -> np.ndarray:
    counts, rank = block_counts(shape, block), len(shape)
    axes = [n for axis in range(rank) for n in (rank + axis, axis)]
    split = columns.reshape(*block, *counts).transpose(axes)
    whole = split.reshape([count * side for count, side in zip(counts, block, strict=True)])
    return np.ascontiguousarray(whole[tuple(map(slice, shape))])


@dataclass(frozen=True, eq=False)
class Transform:
    """One end's half of a fit: the encoder, whose rows measure components, or the decoder, whose rows rebuild them."""

    key: bytes  # the same in both halves, and in each of their messages
    block: Shape
    mean: np.ndarray  # of the samples' blocks
    spreads: np.ndarray  # of each row's component on the samples, in steps of the finest rate
    matrix: np.ndarray
    growth: float = 2  # of the step, from each rate to the next
    _rates: dict[int, Transform] = field(default_factory=dict, init=False)

    def to_bytes(self) -> bytes:
        """Returns the transform as an `.npz` file. Each row is divided by its largest entry, and stored in float16."""
        file = io.BytesIO()
        scales = np.abs(self.matrix).max(1, keepdims=True).astype("<f4") + np.float32(1e-30)
        np.savez(
            file,
            key=np.frombuffer(self.key, np.uint8),
            mean=self.mean.astype("<f4").reshape(self.block),
            spreads=self.spreads.astype("<f4"),
            growth=np.float64(self.growth),
            scales=scales,
            rows=(self.matrix / scales).astype("<f2"),
        )
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Transform:
        with np.load(io.BytesIO(data)) as stored:
            mean, matrix = stored["mean"], stored["rows"] * stored["scales"]
            key, growth = stored["key"].tobytes(), float(stored["growth"])
            return cls(key, mean.shape, mean.reshape(-1, 1), stored["spreads"], matrix, growth)

    @cached_property
    def _offsets(self) -> np.ndarray:
        return product(self.matrix, self.mean)

    @cached_property
    def _transposed(self) -> np.ndarray:
        return np.ascontiguousarray(self.matrix.T)

    def at_rate(self, rate: int) -> Transform:
        """Returns this encoder with only the rows that the rate may need. The others are added into its probe rows."""
        if rate not in self._rates:
            kept = max(int((self.spreads[:-PROBES] > _SPARE * WEAK * self.growth ** (rate - 1)).sum()), 1)
            dropped = self.matrix[kept:-PROBES]
            signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (PROBES, len(dropped)))
            probes = self.matrix[-PROBES:] + np.einsum("ij,jk", signs, dropped)
            probe_spread = np.linalg.norm(self.spreads[kept : 1 - PROBES])
            spreads = np.append(self.spreads[:kept], [probe_spread] * PROBES)
            self._rates[rate] = replace(self, spreads=spreads, matrix=np.vstack([self.matrix[:kept], probes]))
        return self._rates[rate]

    def _suits(self, shape: Shape) -> bool:
        if len(shape) != len(self.block):
            return False
        return math.prod(block_counts(shape, self.block)) * self.mean.size <= _MOST_PADDING * math.prod(shape)

    def encode(self, values: np.ndarray, rate: int) -> list[bytes] | None:
        """Packs the values, or returns None if they are so unlike the samples that the message would not stand for them."""
        if not self._suits(values.shape):
            return None
        step = self.growth ** (rate - 1)
        with np.errstate(all="ignore"):
            measured = product(self.matrix, to_blocks(values, self.block)) - self._offsets
            components, probes = measured[:-PROBES], measured[-PROBES:]
            exponents = np.rint(_STEPS_PER_OCTAVE * np.log2(self._steps(components, step))).clip(-127, 127)
            steps = np.exp2(exponents / _STEPS_PER_OCTAVE)
            components /= steps
            # What is left out counts as a loss only beyond the noise of rounding.
            allowed = _STRANGE * max(self.spreads[-1], steps.mean() * math.sqrt(len(components) / 12))
            is_usual = np.square(probes).mean() <= allowed**2 and np.abs(components).max() < LARGEST
        if not is_usual:
            return None
        is_strong = np.einsum("ij,ij->i", components, components) > WEAK**2 * len(steps)
        levels = pack_levels(np.rint(components[: np.flatnonzero(is_strong).max(initial=0) + 1]))
        return levels and [self.key, squeeze(exponents.astype(np.int8)), *levels]

    def _steps(self, components: np.ndarray, step: float) -> np.ndarray:
        """Returns each block's step, which grows with its contrast: its distance from the mean block, where 1 is usual."""
        spreads = self.spreads[:-PROBES]
        weights = 1 / (spreads + step)
        weights /= 0.6 * weights @ spreads  # a component's mean size is about that share of its spread
        contrasts = np.einsum("i,ij", weights, np.abs(components - components.mean(1, keepdims=True)))
        overall = contrasts.mean()
        usual_step = step * min(overall / _FAINT, max(overall, 1) ** _MASKING)
        return usual_step * (contrasts / overall + 0.05) ** _MASKING

    def decode(self, parts: list[bytes], shape: Shape) -> np.ndarray:
        key, exponent_frame, *level_parts = parts
        if key != self.key or not self._suits(shape):
            raise ValueError("it was not made with this fit")
        count = math.prod(block_counts(shape, self.block))
        levels = unpack_levels(level_parts, len(self.matrix), count)
        levels *= np.exp2(expand(exponent_frame, count).view(np.int8) / np.float32(_STEPS_PER_OCTAVE))
        columns = product(self._transposed[:, : len(levels)], levels) + self.mean
        return _from_blocks(columns, shape, self.block)
