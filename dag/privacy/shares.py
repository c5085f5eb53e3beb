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

# Runs the model on a picture, and shows the watcher each value that is one tensor.
Show = Callable[[torch.Tensor, Callable[[Value, torch.Tensor], None]], None]

_SIDE = 224  # a larger picture has more places to learn from, so fewer pictures are used
_MOST_PICTURES, _FEWEST_PICTURES = 32, 12
_SAMPLES = 8000  # places that a decoder learns from
_SAMPLES_PER_CHANNEL = 2  # with fewer, a poor decoder would make a value seem to hide the picture


def find_layouts(show: Show, size: tuple[int, int], values: Collection[Value]) -> dict[Value, Layout]:
    """Found by altering two regions of a picture, which no turn or mirror maps onto themselves."""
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


def rebuilt_shares(show: Show, size: tuple[int, int], layouts: dict[Value, Layout]) -> dict[Value, float]:
    """Decoders learn from flat shapes, and are scored on textured ones. A value that cannot be scored is left out.

    Scored on flat shapes, they would get far more back from a transformer's late layers than they do of a photo.
    """
    count = min(max(_MOST_PICTURES * _SIDE**2 // (size[0] * size[1]), _FEWEST_PICTURES), _MOST_PICTURES)
    decoders = {
        value: Decoder(layout, min(size[0], _SIDE), _SAMPLES // count)
        for value, layout in layouts.items()
        if min(count * layout.rows * layout.columns, _SAMPLES) >= _SAMPLES_PER_CHANNEL * layout.channels
    }
    scores = defaultdict[Value, list[float]](list)

    def watch(value: Value, tensor: torch.Tensor) -> None:
        decoder = decoders.get(value)
        if decoder is None or tensor.shape != decoder.layout.shape:
            return
        if seed < count:
            decoder.learn(tensor, brightness)
        elif decoder.samples >= _SAMPLES_PER_CHANNEL * decoder.layout.channels:
            # The squared correlation, since a picture that comes back too dark or too pale is still seen.
            both = torch.cat([decoder.rebuild(tensor), decoder.resized(brightness)]).flatten(1)
            scores[value].append(torch.corrcoef(both)[0, 1].item() ** 2)

    scale = max(_SIDE // max(size), 1)  # a small picture is drawn large and shrunk, as a photo is
    for seed in range(count + count // 4 if decoders else 0):
        drawn = (made_up_picture if seed < count else textured_picture)(
            seed, size[0] * scale, size[1] * scale
        )
        picture = functional.avg_pool2d(drawn, scale)
        brightness = picture.mean(0, keepdim=True)
        show(picture, watch)
    return {value: fmean(found) for value, found in scores.items() if all(map(math.isfinite, found))}
