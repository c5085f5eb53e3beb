"""Made-up pictures, and how one is put into a model's input."""

from __future__ import annotations

import random

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.nn import functional

from shared.media.preprocess import Preprocess

_SHAPES = 150  # in a picture
_RADII = (0.015, 0.3)  # as shares of its size
_SMALLEST_SIDE = 8


def made_up_picture(seed: int, height: int, width: int) -> torch.Tensor:
    """Draws overlapping discs and boxes of random colours and sizes, as (3, height, width) between 0 and 1."""
    chance = random.Random(seed)
    image = Image.new("RGB", (width, height), tuple(chance.randbytes(3)))
    draw, (least, most) = ImageDraw.Draw(image), _RADII
    for _ in range(_SHAPES):
        radius = least * (most / least) ** chance.random() * (height * width) ** 0.5
        x, y = chance.uniform(0, width), chance.uniform(0, height)
        shape = chance.choice((draw.ellipse, draw.rectangle))
        shape((x - radius, y - radius, x + radius, y + radius), tuple(chance.randbytes(3)))
    return from_image(image)


def from_image(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def textured_picture(seed: int, height: int, width: int) -> torch.Tensor:
    """Draws a made-up picture with a photo's muted colours, and with shading and grain at every scale."""
    shapes, generator = made_up_picture(seed, height, width), torch.Generator().manual_seed(seed)
    octaves = (torch.randn(1, 1, 2**octave, 2**octave, generator=generator) for octave in range(2, 8))
    shading = sum(functional.interpolate(one, (height, width), mode="bilinear")[0] for one in octaves)
    return (0.12 + 0.25 * shapes + 0.5 * shapes.mean(0) + 0.09 * shading).clamp(0, 1)


def picture_size(leaf: torch.Tensor) -> tuple[int, int] | None:
    """Returns the height and width of an input that may hold pictures, going by its dtype and shape.

    Three axes are a sequence of vectors, unless one of them could be the colours or the last two are equal.
    """
    if leaf.ndim < 3 or not leaf.numel() or not (leaf.is_floating_point() or leaf.dtype == torch.uint8):
        return None
    height, width = leaf.shape[-3:-1] if _has_channels_last(leaf) else leaf.shape[-2:]
    is_sequence = leaf.ndim == 3 and 3 not in leaf.shape and height != width
    return None if is_sequence or min(height, width) < _SMALLEST_SIDE else (height, width)


def _has_channels_last(leaf: torch.Tensor) -> bool:
    return leaf.shape[-1] < _SMALLEST_SIDE


def as_input(picture: torch.Tensor, leaf: torch.Tensor, preprocess: Preprocess | None) -> torch.Tensor:
    """Returns a tensor like `leaf` with the picture in every row and frame, normalised or else in `leaf`'s range."""
    is_last = _has_channels_last(leaf)
    if leaf.shape[-1 if is_last else -3] != 3:
        picture = picture.mean(0, keepdim=True)
    if leaf.dtype == torch.uint8:
        picture = picture * 255
    elif preprocess and preprocess.channels == len(picture):
        mean, std = torch.tensor([preprocess.mean, preprocess.std])[..., None, None]
        picture = (picture - mean) / std
    else:
        high = leaf.abs().max().item() or 1
        picture = high * (2 * picture - 1 if leaf.min() < 0 else picture)
    return (picture.permute(1, 2, 0) if is_last else picture).expand(leaf.shape).to(leaf.dtype).contiguous()


def as_picture(leaf: torch.Tensor, preprocess: Preprocess | None) -> torch.Tensor:
    """Returns the first picture in a model's input, as (3, height, width) between 0 and 1. It undoes `as_input`."""
    leaf = leaf.movedim(-1, -3) if _has_channels_last(leaf) else leaf
    picture = leaf.reshape(-1, *leaf.shape[-2:])[: 3 if leaf.shape[-3] == 3 else 1].float()
    if leaf.dtype == torch.uint8:
        picture = picture / 255
    elif preprocess and preprocess.channels == len(picture):
        mean, std = torch.tensor([preprocess.mean, preprocess.std])[..., None, None]
        picture = picture * std + mean
    else:
        picture = (picture - picture.min()) / ((picture.max() - picture.min()).item() or 1)
    return picture.clamp(0, 1).expand(3, -1, -1)
