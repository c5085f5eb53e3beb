"""A photo from its file to a model's input."""

from __future__ import annotations

import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch.nn.functional import interpolate

from shared.errors import BadInput, one_line
from shared.preprocess import MAX_SIDE, Preprocess

MAX_PIXELS = 300_000_000
HEIC = {".heic", ".heif"}  # found in folders too, so that they fail aloud rather than go missing


def read_photo(path: Path) -> Image.Image:
    """The photo as a viewer shows it: upright, 8-bit RGB, and white where it is transparent."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns above this, and refuses above twice this
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path) as image:
                return _to_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError as error:
        raise BadInput(f"{path} has more than {MAX_PIXELS // 10**6} megapixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        if path.suffix.lower() in HEIC:
            raise BadInput(
                f"{path} is a HEIC photo, which Cutline cannot read. Export it as JPEG."
            ) from error
        raise BadInput(f"{path} is not a readable photo. Give a JPEG, PNG, .npy or .npz file.") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise unreadable(path, error) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255
        values, white = np.asarray(image, dtype=np.float32), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def photo_tensor(preprocess: Preprocess, image: Image.Image) -> torch.Tensor:
    """A contiguous float32 tensor of shape (1, channels, *size)."""
    height, width = preprocess.resized(image.height, image.width)
    if height * width > 2 * MAX_SIDE**2:
        raise BadInput(f"A photo of {image.width}x{image.height} is too narrow to resize. Crop it first.")
    grey = preprocess.grey or ("before_resize" if preprocess.channels == 1 else None)
    image = image.convert("L" if grey == "before_resize" else "RGB")
    if preprocess.resampler == "pillow":
        image = image.resize((width, height), Image.Resampling[preprocess.interpolation.upper()])
    if grey == "after_resize":
        image = image.convert("L")

    pixels = torch.from_numpy(np.atleast_3d(np.array(image)))[None].permute(0, 3, 1, 2)
    if preprocess.resampler == "torch_float":
        pixels = pixels.float()
    if pixels.shape[2:] != (height, width):
        pixels = interpolate(pixels, (height, width), mode=preprocess.interpolation, antialias=True)

    to_int = round if preprocess.crop_rounding == "even" else int
    top, left = to_int((height - preprocess.size[0]) / 2), to_int((width - preprocess.size[1]) / 2)
    pixels = pixels[:, :, top : top + preprocess.size[0], left : left + preprocess.size[1]].contiguous()
    mean, std = torch.tensor([preprocess.mean, preprocess.std], dtype=torch.float32)[:, :, None, None]
    return ((pixels.float() / 255 - mean) / std).contiguous()


def unreadable(path: Path, error: Exception) -> BadInput:
    cause = getattr(error, "strerror", None) or one_line(error)
    return BadInput(f"Cannot read {path}: {cause.rstrip('.')}. Check the path, or save the file again.")
