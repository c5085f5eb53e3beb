"""A linear decoder: a ridge regression from each place's features to its patch of the picture."""

from __future__ import annotations

from functools import cached_property

import torch
from torch.nn import functional

from dag.privacy.layout import Layout

_RIDGE = 0.01  # as a share of each feature's variance


class Decoder:
    """Learns from some pictures, and then rebuilds others. A picture is (channels, height, width), from 0 to 1.

    It keeps only sums of products, so its memory does not grow with the number of pictures.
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

    def rebuild(self, tensor: torch.Tensor) -> torch.Tensor:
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
