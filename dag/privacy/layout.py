"""Finds which elements of a tensor belong to each place in a picture, in a feature map or in tokens."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from dag.graph.nodes import Value
from dag.privacy.pictures import made_up_picture
from dag.privacy.runs import Show

_OTHER_TOKENS = 8  # class and register tokens, before or after those of the places
_SMALLEST_GRID = 3
_LEAST_CORRELATION = 0.5


class Layout(NamedTuple):
    """One way to read a tensor as a grid of places, each with its features."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]  # those of the rows and the columns, or the one of the tokens
    start: int  # the first place among the tokens
    rows: int
    columns: int

    @property
    def channels(self) -> int:
        return math.prod(size for axis, size in enumerate(self.shape) if axis not in self.axes)

    def features(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a row of features for each place, in reading order."""
        places = tensor.movedim(self.axes, tuple(range(len(self.axes)))).reshape(-1, self.channels)
        return places[self.start : self.start + self.rows * self.columns].float()


def find_layouts(show: Show, size: tuple[int, int], values: Collection[Value]) -> dict[Value, Layout]:
    """Finds each value's layout by altering two regions of a picture, which no turn or mirror maps onto themselves."""
    picture, (height, width) = made_up_picture(0, *size), size
    regions = torch.zeros(2, height, width)
    regions[0, : height // 3, width // 3 : 2 * width // 3] = 1
    regions[1, height // 2 :, : width // 3] = 1
    plain = show(picture, dict.fromkeys(values, lambda tensor: tensor.to(torch.float32, copy=True)))
    first, second = (
        show((picture + region / 2) % 1, {value: partial(_fits, region, plain[value]) for value in plain})
        for region in regions
    )
    layouts = {}
    for value, fits in first.items():
        if both := {
            one: fit + second[value][one] for one, fit in fits.items() if one in second.get(value, ())
        }:
            layouts[value] = max(both, key=both.__getitem__)
    return layouts


def _fits(region: torch.Tensor, before: torch.Tensor, after: torch.Tensor) -> dict[Layout, float]:
    """Returns the layouts in which a tensor changed just where the picture did, each with that correlation.

    `region` is a mask of the pixels that were altered.
    Shapes alone would not do: a map that is mirrored or shuffled would seem to hide the picture.
    """
    if after.shape != before.shape:
        return {}
    change = after.float() - before

    def correlation(layout: Layout) -> float:
        expected = functional.adaptive_avg_pool2d(region[None], (layout.rows, layout.columns))
        sizes = layout.features(change).norm(dim=1)
        # A transformer keeps huge values in a few tokens, wherever the picture changes.
        both = torch.stack([sizes.clamp(max=sizes.quantile(0.9)), expected.flatten()])
        return torch.corrcoef(both)[0, 1].item()

    height, width = region.shape
    layouts = _layouts(tuple(change.shape), width / height)
    fits = {one: correlation(one) for one in layouts if min(one.rows, one.columns) >= _SMALLEST_GRID}
    return {layout: fit for layout, fit in fits.items() if fit >= _LEAST_CORRELATION}


def _layouts(shape: tuple[int, ...], aspect: float) -> Iterator[Layout]:
    for axis in range(len(shape) - 1):
        yield Layout(shape, (axis, axis + 1), 0, *shape[axis : axis + 2])
    for axis, tokens in enumerate(shape):
        if tokens == math.prod(shape):  # a vector has no features for a place
            continue
        sides = [math.isqrt(round(tokens / aspect)), math.isqrt(round(tokens * aspect))]
        for rows in range(sides[0] - 1, sides[0] + 2):
            for columns in range(sides[1] - 1, sides[1] + 2):
                if (others := tokens - rows * columns) <= _OTHER_TOKENS:
                    yield from (Layout(shape, (axis,), start, rows, columns) for start in range(others + 1))
