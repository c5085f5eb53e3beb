"""Codecs for tensors that are normalised 8-bit images: `pixels` (bit-exact) and `jpegNN`.

The grey levels are recovered from the tensor itself, so any caller's normalisation works.
"""

from __future__ import annotations

import io
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, JpegImagePlugin

from shared.codecs.entropy import expand, squeeze

_LEVELS = np.arange(256, dtype=np.float32)
_JPEG_MAX_SIDE = 65_500


@dataclass
class Pixels:
    levels: np.ndarray  # uint8, (images, channels, height, width)
    grid: np.ndarray  # float32, (channels, 2): the value of level 0, and the step between levels
    table: np.ndarray  # float32, (channels, 256): the exact value of each level


class _Scale(NamedTuple):
    """One channel's values: those that were seen, and its rows of a `Pixels`."""

    seen: np.ndarray
    grid: np.ndarray
    table: np.ndarray


_last_scales: dict[tuple[int, int], _Scale] = {}  # by channel and the number of channels


def _as_images(shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    if len(shape) < 3 or shape[-3] not in (1, 3):
        raise ValueError(f"{shape} is not the shape of an image")
    return math.prod(shape[:-3]), shape[-3], shape[-2], shape[-1]


def _even_table(grid: np.ndarray) -> np.ndarray:
    return grid[:, :1] + grid[:, 1:] * _LEVELS


def _to_levels(values: np.ndarray, low: np.float32, step: np.float32) -> np.ndarray:
    scaled = values - (low - step / 2)
    scaled *= 1 / step
    return scaled.astype(np.uint8)


def _distinct(values: np.ndarray) -> np.ndarray:
    """Returns the sorted values that differ by bit pattern, so that -0.0 is not taken for 0.0."""
    bits = np.sort(values.view(np.int32), axis=None)
    return np.sort(np.append(bits[:1], np.compress(bits[1:] != bits[:-1], bits[1:])).view(np.float32))


def _scale_of(seen: np.ndarray) -> _Scale | None:
    """Returns the scale of the distinct values `seen`, or None unless they are some of 256 evenly spaced ones."""
    if len(seen) > 256 or not np.abs(seen).max() < 1e30:
        return None
    span = float(seen[-1] - seen[0])
    gap = float(np.diff(seen).min()) if len(seen) > 1 else 1.0
    if gap < 1e-30 or span / gap > 255.5:
        return None
    grid = np.array([seen[0], span / round(span / gap) if span else 1], "<f4")
    used = _to_levels(seen, *grid)
    if len(set(used.tolist())) < len(seen):
        return None
    table = _even_table(grid[None])[0]
    table[used] = seen
    return _Scale(seen, grid, table)


def _levels_as_before(values: np.ndarray, channel: tuple[int, int]) -> tuple[np.ndarray, _Scale] | None:
    """Finds a channel's levels on the last images' scale if that fits bit for bit, which is several times quicker."""
    if last := _last_scales.get(channel):
        with np.errstate(all="ignore"):
            levels = _to_levels(values, *last.grid)
        if (last.table.view("<i4").take(levels, mode="wrap") == values.view("<i4")).all():
            return levels, last
    return _levels_afresh(values, channel)


def _levels_afresh(values: np.ndarray, channel: tuple[int, int]) -> tuple[np.ndarray, _Scale] | None:
    """Finds a channel's scale from all of its values, with the darkest as level 0, and remembers it for later images."""
    if not (scale := _scale_of(_distinct(values))):
        return None
    last = _last_scales.get(channel)
    wider = last and _scale_of(_distinct(np.append(last.seen, scale.seen)))
    _last_scales[channel] = wider or scale
    return _to_levels(values, *scale.grid), scale


def _levels_from_darkest(values: np.ndarray, channel: tuple[int, int]) -> tuple[np.ndarray, _Scale] | None:
    """Finds a channel's levels, with the darkest as 0. For a lossy codec, a sample proves that the last scale fits."""
    last, low, high = _last_scales.get(channel), values.min(), values.max()
    if last and last.table[0] <= low and high <= last.table[255]:
        sample = np.append(values.reshape(-1)[:: values.size // 256 | 1], low)
        levels = _to_levels(sample, *last.grid)
        used = np.bincount(levels, minlength=3) > 0
        if (last.table[levels] == sample).all() and (used[:-2] & used[1:-1] & used[2:]).any():
            grid = np.array([low, last.grid[1]])
            return _to_levels(values, *grid), last._replace(grid=grid)
    return _levels_afresh(values, channel)


def find_pixels(array: np.ndarray, any_numbering: bool = False) -> Pixels | None:
    """Returns the 8-bit image behind a float32 array, or None if some channel is not 256 evenly spaced values.

    With `any_numbering`, the levels may be counted as in earlier images, which only a lossy codec would notice.
    Without, the result is only for such a codec: its table is not to be used.
    """
    if array.ndim < 3 or array.shape[-3] not in (1, 3):
        return None
    images = array.reshape(_as_images(array.shape))
    channels = images.shape[1]
    levels = np.empty(images.shape, np.uint8)
    grid, table = np.empty((channels, 2), "<f4"), np.empty((channels, 256), "<f4")
    find_levels = _levels_as_before if any_numbering else _levels_from_darkest
    for channel in range(channels):
        if not (found := find_levels(images[:, channel], (channel, channels))):
            return None
        levels[:, channel], (_, grid[channel], table[channel]) = found
    return Pixels(levels, grid, table)


def _look_up(table: np.ndarray, levels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    values = np.empty(levels.shape, np.float32)
    for channel, row in enumerate(table):
        np.take(row, levels[:, channel], out=values[:, channel], mode="wrap")
    return values.reshape(shape)


def pack_pixels(pixels: Pixels) -> list[bytes]:
    """Packs an image exactly. Green is taken from red and blue, and each pixel is predicted from three neighbours."""
    levels, width = pixels.levels, pixels.levels.shape[3]
    frames = []
    for channel in range(levels.shape[1]):
        is_red_or_blue = levels.shape[1] == 3 and channel != 1
        plane = levels[:, channel] - levels[:, 1] if is_red_or_blue else levels[:, channel]
        rows = plane.copy()
        np.subtract(plane[:, 1:], plane[:, :-1], out=rows[:, 1:])
        flat, residuals = rows.reshape(-1), np.empty(rows.size, np.uint8)
        np.subtract(flat[1:], flat[:-1], out=residuals[1:])  # one long run is quicker than one per row
        residuals[::width] = flat[::width]
        frames.append(squeeze(residuals))
    rounding = pixels.table.view("<i4") - _even_table(pixels.grid).view("<i4")
    return [pixels.grid.tobytes(), squeeze(rounding), *frames]


def unpack_pixels(parts: list[bytes], shape: tuple[int, ...]) -> np.ndarray:
    count, channels, height, width = _as_images(shape)
    grid, rounding, *frames = parts
    even = _even_table(np.frombuffer(grid, "<f4").reshape(channels, 2))
    corrections = expand(rounding, channels * 1024).view("<i4").reshape(channels, 256)
    table = (even.view("<i4") + corrections).view("<f4")
    levels = np.empty((count, channels, height, width), np.uint8)
    for channel, frame in zip(range(channels), frames, strict=True):
        residuals = expand(frame, count * height * width).reshape(count, height, width)
        levels[:, channel] = residuals.cumsum(1, dtype=np.uint8).cumsum(2, dtype=np.uint8)
    if channels == 3:
        levels[:, 0] += levels[:, 1]
        levels[:, 2] += levels[:, 1]
    return _look_up(table, levels, shape)


def pack_jpeg(pixels: Pixels, quality: int) -> list[bytes] | None:
    """Packs each image as a JPEG. Returns None for one that JPEG cannot hold, and for a mask, which has two levels."""
    brightest = pixels.levels.max(axis=(0, 2, 3))
    if max(pixels.levels.shape[2:]) > _JPEG_MAX_SIDE or brightest.max() <= 1:
        return None
    # An image with few, widely spaced levels is spread out again, or JPEG's error would swamp it.
    gain = 255 // np.maximum(brightest, 1)
    grid = pixels.grid.copy()
    grid[:, 1] /= gain
    parts = [grid.tobytes()]
    for planes in pixels.levels * gain[:, None, None] if gain.max() > 1 else pixels.levels:
        file = io.BytesIO()
        image = Image.merge("RGB" if len(planes) == 3 else "L", [Image.fromarray(plane) for plane in planes])
        # Tuned tables save 3%, and take twice as long.
        image.save(file, "JPEG", quality=quality, subsampling=0)
        parts.append(file.getvalue())
    return parts


def unpack_jpeg(parts: list[bytes], shape: tuple[int, ...]) -> np.ndarray:
    count, channels, height, width = _as_images(shape)
    grid, *files = parts
    levels = np.empty((count, channels, height, width), np.uint8)
    for index, file in zip(range(count), files, strict=True):
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(file))
        if image.size != (width, height) or len(image.getbands()) != channels or "progressive" in image.info:
            raise ValueError(f"a JPEG is not a baseline image of {channels} x {height} x {width}")
        levels[index] = np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
    return _look_up(_even_table(np.frombuffer(grid, "<f4").reshape(channels, 2)), levels, shape)
