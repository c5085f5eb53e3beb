"""Fits and scores linear decoders, each a ridge regression from a place's features to its patch of the picture."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from statistics import fmean

import torch
from torch.nn import functional

from dag.graph.nodes import Value
from dag.privacy.layout import Layout
from dag.privacy.pictures import made_up_picture, textured_picture
from dag.privacy.runs import Show

_RIDGE = 0.01  # as a share of each feature's variance
_SIDE = 224  # a larger picture has more places to learn from, so fewer pictures are used
_MOST_PICTURES, _FEWEST_PICTURES = 32, 12
_SAMPLES = 8000  # places that a decoder learns from
_SAMPLES_PER_CHANNEL = 2  # with fewer, a poor decoder would make a value seem to hide the picture


class Decoder:
    """Learns from some pictures, and then rebuilds others. A picture is (channels, height, width), from 0 to 1.

    It keeps only sums of products, so its memory does not grow with the number of pictures.
    It passes over a tensor whose shape is not its layout's.
    """

    def __init__(self, layout: Layout, height: int, places: int) -> None:
        """Makes a decoder for pictures of about this `height`, which learns from at most `places` places of each."""
        self.layout, self._places = layout, places
        self._patch = max(round(height / layout.rows), 1)
        self._size = layout.rows * self._patch, layout.columns * self._patch
        self._generator = torch.Generator().manual_seed(0)
        self.samples = 0

    def resized(self, picture: torch.Tensor) -> torch.Tensor:
        """Returns the picture at the size at which it is rebuilt."""
        return functional.adaptive_avg_pool2d(picture, self._size)

    def learn(self, tensor: torch.Tensor, picture: torch.Tensor) -> None:
        if tensor.shape != self.layout.shape:
            return
        features = self.layout.features(tensor)
        patches = functional.pixel_unshuffle(self.resized(picture), self._patch).flatten(1).T
        chosen = torch.randperm(len(features), generator=self._generator)[: self._places]
        if not self.samples:
            self._origin = features.mean(0)  # sums around zero would lose a small variance to rounding
            self._gram = torch.zeros(self.layout.channels + 1, self.layout.channels + 1)
            self._cross = torch.zeros(self.layout.channels + 1, patches.shape[1])
        known = self._with_bias(features[chosen])
        self._gram.addmm_(known.T, known)
        self._cross.addmm_(known.T, patches[chosen])
        self.samples += len(chosen)

    def rebuild(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.shape != self.layout.shape:
            return None
        patches = self._with_bias(self.layout.features(tensor)) @ self._weights
        patches = patches.clamp(0, 1)
        return functional.pixel_shuffle(patches.T.unflatten(1, (self.layout.rows, -1)), self._patch)

    def _with_bias(self, features: torch.Tensor) -> torch.Tensor:
        return functional.pad(features - self._origin, (0, 1), value=1)

    @cached_property
    def _weights(self) -> torch.Tensor:
        # A feature that was seldom active is damped like a usual one, or it would wreck the picture where it is.
        squares = self._gram.diagonal()
        scale = squares.clamp(min=squares[squares != 0].median()).sqrt()[:, None]
        scaled = self._gram / scale / scale.T + _RIDGE * torch.eye(len(scale))
        return torch.linalg.solve_ex(scaled, self._cross / scale).result / scale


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
    for seed in range(count if decoders else 0):
        picture = _drawn(made_up_picture, seed, size)
        wanted = picture if in_colour else picture.mean(0, keepdim=True)
        show(picture, {value: partial(one.learn, picture=wanted) for value, one in decoders.items()})
    return {
        v: one for v, one in decoders.items() if one.samples >= _SAMPLES_PER_CHANNEL * one.layout.channels
    }


def rebuilt_shares(show: Show, size: tuple[int, int], layouts: dict[Value, Layout]) -> dict[Value, float]:
    """Returns the share of a picture's variance in brightness that each value's decoder gets back, if it can be scored.

    The pictures are textured. Scored on flat shapes, they would get far more back from a transformer's late
    layers than they do of a photo.
    """
    decoders, count = fit_decoders(show, size, layouts), _picture_count(size)
    readers = {value: decoder.rebuild for value, decoder in decoders.items()}
    scores = defaultdict[Value, list[float]](list)
    for seed in range(count, count + count // 4 if decoders else 0):
        picture = _drawn(textured_picture, seed, size)
        for value, rebuilt in show(picture, readers).items():
            # The squared correlation, since a picture that comes back too dark or too pale is still seen.
            both = torch.cat([rebuilt, decoders[value].resized(picture.mean(0, keepdim=True))]).flatten(1)
            scores[value].append(torch.corrcoef(both)[0, 1].item() ** 2)
    return {value: fmean(found) for value, found in scores.items() if all(map(math.isfinite, found))}
