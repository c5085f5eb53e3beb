"""Rebuilding one photo from a model's values, so that a person can see what they give away."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from dag.bundle.manifest import Manifest
from dag.graph.nodes import INPUT, Value
from dag.privacy.decoder import fit_decoders
from dag.privacy.layout import find_layouts
from dag.privacy.leaks import activated_inputs
from dag.privacy.pictures import as_picture, from_image, picture_size
from dag.privacy.runs import Run, showing
from dag.values import to_tensor
from shared.errors import BadInput

_SIDE = 224  # the most that a picture is shown at


def rebuilt_pictures(
    manifest: Manifest, run: Run, arrays: Sequence[Any], values: Collection[Value], photo: Path | None
) -> dict[Value, Image.Image]:
    """Returns the first picture among `arrays`, or a `photo` in its place, as each of the `values` gives it back.

    The picture's own input gives it as it is. A value whose features cannot be matched to places is left out.
    """
    leaves, _ = activated_inputs(run, list(map(to_tensor, arrays)))
    sizes = {index: size for index, leaf in enumerate(leaves) if (size := picture_size(leaf))}
    if not sizes:
        raise BadInput("None of the model's inputs has the shape of a picture.")
    index, size = min(sizes.items())
    picture = as_picture(leaves[index], None if index else manifest.preprocess)
    if photo:
        with Image.open(photo) as opened:
            picture = from_image(ImageOps.fit(opened.convert("RGB"), size[::-1]))
    show = showing(run, leaves, index, manifest.preprocess)
    decoders = fit_decoders(show, size, find_layouts(show, size, values), in_colour=True)
    rebuilt = show(picture, {value: decoder.rebuild for value, decoder in decoders.items()})
    # A picture that comes back pale is still seen, so its contrast is stretched.
    found = {value: ImageOps.autocontrast(_image(one), preserve_tone=True) for value, one in rebuilt.items()}
    return found | {(INPUT, index): _image(picture)}


def _image(picture: torch.Tensor) -> Image.Image:
    image = Image.fromarray((picture.nan_to_num() * 255).round().byte().permute(1, 2, 0).numpy())
    image.thumbnail((_SIDE, _SIDE))
    return image
