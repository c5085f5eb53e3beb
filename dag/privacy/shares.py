"""The share of a picture's variance in brightness that a linear decoder gets back from some of a model's values."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from statistics import fmean

import torch
from torch.nn import functional

from dag.graph.nodes import Value
from dag.privacy.decoder import Decoder
from dag.privacy.layout import Layout, fitting_layouts
from dag.privacy.pictures import made_up_picture, textured_picture
from dag.privacy.runs import Show

_SIDE = 224  # a larger picture has more places to learn from, so fewer pictures are used
_MOST_PICTURES, _FEWEST_PICTURES = 32, 12
_SAMPLES = 8000  # places that a decoder learns from
_SAMPLES_PER_CHANNEL = 2  # with fewer, a poor decoder would make a value seem to hide the picture


def find_layouts(show: Show, size: tuple[int, int], values: Collection[Value]) -> dict[Value, Layout]:
    """Finds each value's layout by altering two regions of a picture, which no turn or mirror maps onto themselves."""
    picture, (height, width) = made_up_picture(0, *size), size
    regions = torch.zeros(2, height, width)
    regions[0, : height // 3, width // 3 : 2 * width // 3] = 1
    regions[1, height // 2 :, : width // 3] = 1
    plain, fits = dict[Value, torch.Tensor](), defaultdict[Value, list[dict[Layout, float]]](list)

    def keep(value: Value, tensor: torch.Tensor) -> None:
        if value in values:
            plain[value] = tensor.to(torch.float32, copy=True)

    def compare(region: torch.Tensor, value: Value, tensor: torch.Tensor) -> None:
        if value in plain and tensor.shape == plain[value].shape:
            fits[value].append(fitting_layouts(tensor.float() - plain[value], region))

    show(picture, keep)
    for region in regions:
        show((picture + region / 2) % 1, partial(compare, region))
    layouts = {}
    for value, (first, *others) in fits.items():
        if both := {
            one: fit + second[one] for second in others for one, fit in first.items() if one in second
        }:
            layouts[value] = max(both, key=both.__getitem__)
    return layouts


def _picture_count(size: tuple[int, int]) -> int:
    return min(max(_MOST_PICTURES * _SIDE**2 // (size[0] * size[1]), _FEWEST_PICTURES), _MOST_PICTURES)


def _drawn(draw: Callable[[int, int, int], torch.Tensor], seed: int, size: tuple[int, int]) -> torch.Tensor:
    """Draws a picture. A small one is drawn large and shrunk, as a photo is."""
    scale = max(_SIDE // max(size), 1)
    return functional.avg_pool2d(draw(seed, size[0] * scale, size[1] * scale), scale)


def fit_decoders(
    show: Show, size: tuple[int, int], layouts: dict[Value, Layout], in_colour: bool = False
) -> dict[Value, Decoder]:
    """Fits a decoder on flat shapes for each value that has enough places to learn from."""
    count = _picture_count(size)
    decoders = {
        value: Decoder(layout, min(size[0], _SIDE), _SAMPLES // count)
        for value, layout in layouts.items()
        if min(count * layout.rows * layout.columns, _SAMPLES) >= _SAMPLES_PER_CHANNEL * layout.channels
    }

    def learn(value: Value, tensor: torch.Tensor) -> None:
        if value in decoders and tensor.shape == layouts[value].shape:
            decoders[value].learn(tensor, picture if in_colour else picture.mean(0, keepdim=True))

    for seed in range(count if decoders else 0):
        picture = _drawn(made_up_picture, seed, size)
        show(picture, learn)
    return {
        v: one for v, one in decoders.items() if one.samples >= _SAMPLES_PER_CHANNEL * one.layout.channels
    }


def rebuild(show: Show, decoders: dict[Value, Decoder], picture: torch.Tensor) -> dict[Value, torch.Tensor]:
    """Runs the model on a picture, and returns what each decoder gets back."""
    rebuilt = {}

    def watch(value: Value, tensor: torch.Tensor) -> None:
        if value in decoders and tensor.shape == decoders[value].layout.shape:
            rebuilt[value] = decoders[value].rebuild(tensor)

    show(picture, watch)
    return rebuilt


def rebuilt_shares(show: Show, size: tuple[int, int], layouts: dict[Value, Layout]) -> dict[Value, float]:
    """Scores each value's decoder on textured pictures. A value that cannot be scored is left out.

    Scored on flat shapes, they would get far more back from a transformer's late layers than they do of a photo.
    """
    decoders, count = fit_decoders(show, size, layouts), _picture_count(size)
    scores = defaultdict[Value, list[float]](list)
    for seed in range(count, count + count // 4 if decoders else 0):
        picture = _drawn(textured_picture, seed, size)
        for value, rebuilt in rebuild(show, decoders, picture).items():
            # The squared correlation, since a picture that comes back too dark or too pale is still seen.
            both = torch.cat([rebuilt, decoders[value].resized(picture.mean(0, keepdim=True))]).flatten(1)
            scores[value].append(torch.corrcoef(both)[0, 1].item() ** 2)
    return {value: fmean(found) for value, found in scores.items() if all(map(math.isfinite, found))}
