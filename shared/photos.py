"""A photo from its file to a model's input."""

from __future__ import annotations

import io
import os
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shared.errors import BadInput, one_line
from shared.preprocess import MAX_SIDE, Preprocess
from shared.resample import resampled

Photo = str | os.PathLike[str] | bytes | bytearray | Image.Image

MAX_PIXELS = 300_000_000
HEIC = {".heic", ".heif"}  # found in folders too, so that they fail aloud rather than go missing


def _name_of(photo: Photo) -> str:
    return os.fspath(photo) if isinstance(photo, str | os.PathLike) else "The photo"


def read_photo(
    photo: Photo, max_pixels: int | None = None, formats: tuple[str, ...] | None = None
) -> Image.Image:
    """The photo as a viewer shows it: upright, 8-bit RGB, and white where it is transparent."""
    if not isinstance(photo, str | os.PathLike | bytes | bytearray | Image.Image):
        raise BadInput(f"A photo is a path, a file's bytes or a PIL image, not a {type(photo).__name__}.")
    name, max_pixels = _name_of(photo), max_pixels or MAX_PIXELS
    source = io.BytesIO(photo) if isinstance(photo, bytes | bytearray) else photo
    if Image.MAX_IMAGE_PIXELS:  # Pillow warns above this, and refuses above twice this
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels // 2)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            opened = (
                nullcontext(source)
                if isinstance(source, Image.Image)
                else Image.open(source, formats=formats)
            )
            with opened as image:
                if image.width * image.height > max_pixels:
                    raise Image.DecompressionBombError
                return _to_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError as error:
        raise BadInput(f"{name} has more than {max_pixels / 1e6:g} megapixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        if Path(name).suffix.lower() in HEIC:
            raise BadInput(
                f"{name} is a HEIC photo, which Cutline cannot read. Export it as JPEG."
            ) from error
        raise BadInput(f"{name} is not a readable photo. Give a JPEG, PNG or WebP file.") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise unreadable(name, error) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255
        values, white = np.asarray(image, dtype=np.float32), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def photo_array(preprocess: Preprocess | None, photo: Photo) -> np.ndarray:
    image = read_photo(photo)
    if preprocess is None:
        raise BadInput(
            f"{_name_of(photo)} is a picture, but the model has no preprocessing. "
            "Send arrays, or prepare the model again with --size, --mean and --std."
        )
    return preprocessed(preprocess, image, _name_of(photo))


def preprocessed(preprocess: Preprocess, image: Image.Image, name: str = "The photo") -> np.ndarray:
    """A contiguous float32 array of shape (1, channels, *size)."""
    (height, width), (top, left), size = preprocess.window(image.height, image.width)
    if height * width > 2 * MAX_SIDE**2:
        raise BadInput(f"{name} is too narrow to resize, at {image.width}x{image.height}. Crop it first.")
    grey = preprocess.grey or ("before_resize" if preprocess.channels == 1 else None)
    image = image.convert("L" if grey == "before_resize" else "RGB")
    if preprocess.resampler == "pillow":
        image = image.resize((width, height), Image.Resampling[preprocess.interpolation.upper()])
    if grey == "after_resize":
        image = image.convert("L")

    rows, columns = slice(top, top + size[0]), slice(left, left + size[1])
    pixels = np.atleast_3d(np.asarray(image))
    how = preprocess.interpolation, preprocess.resampler != "torch_float"
    pixels = resampled(pixels.transpose(1, 2, 0), width, columns, *how)
    pixels = resampled(pixels.transpose(2, 1, 0), height, rows, *how).transpose(1, 0, 2)
    mean, std = np.array([preprocess.mean, preprocess.std], np.float32)[:, :, None, None]
    return np.ascontiguousarray((pixels.astype(np.float32) / 255 - mean) / std)[None]


def unreadable(path: Path | str, error: Exception) -> BadInput:
    cause = getattr(error, "strerror", None) or one_line(error)
    return BadInput(f"Cannot read {path}: {cause.rstrip('.')}. Check the path, or save the file again.")
