"""Reads a photo's file, and turns it into a model's input."""

from __future__ import annotations

import io
import os
import re
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError

from shared.errors import BadInput, MissingExtra, one_line, require
from shared.media.addresses import address_in, name_of
from shared.media.preprocess import MAX_SIDE, Preprocess
from shared.media.resample import resampled

Photo = str | os.PathLike[str] | bytes | bytearray | Image.Image | np.ndarray

MAX_PIXELS = 300_000_000
WHOLE_SIZE = "whole_size"  # in the `info` of a picture that its decoder has resized for the model
_HEIC = re.compile(rb"(?s).{4}ftyp(he[iv][cxms]|mif1|msf1)")
_HDR_CURVES = (16, 18)  # PQ and HLG, as ITU-T H.273 numbers them
_UNREADABLE = dict.fromkeys(
    (".tif", ".tiff"),
    "is damaged, or is a TIFF that Cutline cannot read: one with 10 or 14 bits a sample, or with "
    "colours in 12 bits or in floats. Save it with 8 or 16 bits.",
)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TAG = ExifTags.Base

# Pillow lists 12-bit grey only for little-endian files, though both kinds pack it alike.
TiffImagePlugin.OPEN_INFO.setdefault((b"MM", 1, (1,), 1, (12,), ()), ("I;16", "I;12"))


class _Jpeg(JpegImagePlugin.JpegImageFile):
    def _read_dpi_from_exif(self) -> None:
        """Skips the resolution, since Pillow takes a JPEG for no picture at all if that has certain wrong types."""


class _UnknownWhite(Exception): ...


def _name_of(photo: Photo) -> str:
    return name_of(photo) if isinstance(photo, str | os.PathLike) else "The photo"


def read_photo(
    photo: Photo,
    max_pixels: int | None = None,
    formats: tuple[str, ...] | None = None,
    name: str | None = None,
) -> Image.Image:
    """The photo as a viewer shows it: upright, 8-bit RGB, and white where it is transparent."""
    if isinstance(photo, np.ndarray):
        photo = _from_array(photo)
    if not isinstance(photo, str | os.PathLike | bytes | bytearray | Image.Image):
        raise BadInput(
            f"A photo is a path, a file's bytes, a PIL image or an RGB array, not a {type(photo).__name__}."
        )
    if address_in(photo):
        raise BadInput(f"{name_of(str(photo))} is an address, and not a photo. Give a camera to watch.")
    name, max_pixels = name or _name_of(photo), max_pixels or MAX_PIXELS
    source = io.BytesIO(photo) if isinstance(photo, bytes | bytearray) else photo
    if Image.MAX_IMAGE_PIXELS:  # Pillow warns above this, and refuses above twice this
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels // 2)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with nullcontext(source) if isinstance(source, Image.Image) else _open(source, formats) as image:
                if image.width * image.height > max_pixels:
                    raise Image.DecompressionBombError
                rgb = _to_rgb(image)
                rgb.info = {}  # or it would be turned again, when it is read again
                return upright(rgb, _orientation(image))
    except Image.DecompressionBombError as error:
        raise BadInput(f"{name} has more than {max_pixels / 1e6:g} megapixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        other = "is not a readable photo. Give a JPEG, PNG or WebP file."
        raise BadInput(f"{name} {_UNREADABLE.get(Path(name).suffix.lower(), other)}") from error
    except MissingExtra as error:
        raise BadInput(f"{name} is a HEIC photo. {error}") from error
    except _UnknownWhite as error:
        raise BadInput(
            f"{name} {error}, and does not say which value is white. "
            "Scale it to the full range of 8 or 16 bits, or send the model's input as an array."
        ) from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise unreadable(name, error) from error


def _from_array(pixels: np.ndarray) -> Image.Image:
    if (
        pixels.dtype != np.uint8
        or pixels.shape[2:] not in ((), (3,), (4,))
        or pixels.ndim < 2
        or not pixels.size
    ):
        raise BadInput(
            f"A picture's array is uint8 with the shape (height, width, 3), not {pixels.dtype} {pixels.shape}. "
            "To run an array that is preprocessed already, call the split itself."
        )
    return Image.fromarray(pixels)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def upright_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    return (width, height) if orientation >= 5 else (height, width)


def peek(file: bytes, formats: tuple[str, ...]) -> tuple[tuple[int, int], int] | None:
    """A photo's upright height and width, and its orientation, without decoding it. None if it has another format."""
    with suppress(Exception), warnings.catch_warnings(), _open(io.BytesIO(file), formats) as image:
        warnings.simplefilter("ignore")
        # To find a PNG's orientation Pillow decodes it, since that may come last.
        is_plain = image.format == "PNG" and not re.search(rb"eXIf|tEXt[RrX]|[iz]TXt", file)
        orientation = 1 if is_plain or (found := _orientation(image)) not in _UPRIGHT else found
        return upright_size(image.height, image.width, orientation), orientation
    return None


def _open(source: Any, formats: tuple[str, ...] | None) -> Image.Image:
    try:
        return Image.open(source, formats=formats and [one for one in formats if one != "HEIF"])
    except UnidentifiedImageError:
        if (formats is None or "HEIF" in formats) and _is_heic(source):
            return require("pillow_heif", "heic").HeifImageFile(source)
        if isinstance(source, io.BytesIO):
            source.seek(0)
        with suppress(SyntaxError):
            return _Jpeg(source)
        raise


def _is_heic(source: Any) -> bool:
    if isinstance(source, io.BytesIO):
        source.seek(0)
        return bool(_HEIC.match(source.getvalue()))
    with Path(source).open("rb") as file:
        return bool(_HEIC.match(file.read(12)))


def format_of(path: Path) -> tuple[str | None, bool]:
    """Pillow's name for the file's format, or None if it is no photo, and whether it is an animation."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path) as image:
                can_move = image.format in ("GIF", "PNG", "WEBP", "AVIF")  # others hold pages or previews
                return image.format, can_move and getattr(image, "is_animated", False)
    except UnidentifiedImageError:
        return "HEIF" if _is_heic(path) else None, False
    except Exception:  # `read_photo` says why
        return "unreadable", False


def _load(image: Any) -> None:
    """Loads an image without mapping its file into memory, which would scramble a TIFF that lies on its side."""
    name, image.filename = getattr(image, "filename", ""), ""
    try:
        image.load()
    finally:
        image.filename = name


def _orientation(image: Image.Image) -> int:
    """Returns a loaded image's EXIF orientation. A damaged one counts as upright, as it does in viewers."""
    with suppress(Exception):
        value = image.getexif()[_TAG.Orientation]
        return int(value[0] if isinstance(value, bytes | tuple) else value)
    return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    """Loads an image, and returns a new one in 8-bit RGB."""
    tags = getattr(image, "tag_v2", {})
    deep = 16 in tags.get(_TAG.BitsPerSample, ()) or any(
        ";16B" in str(tile[3]) for tile in getattr(image, "tile", ())
    )
    _load(image)
    if image.format == "HEIF":
        image = _in_srgb(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255
        image = _grey_levels(image, tags)
    elif deep and image.mode in ("RGB", "RGBA") and 0 < np.asarray(image)[..., :3].max() < 16:
        raise _UnknownWhite("has 16-bit colours that all fit in 12 bits")  # Pillow has kept the high bytes
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_srgb(image: Image.Image) -> Image.Image:
    """Converts a HEIC photo to sRGB. Phones save Display P3, whose values are duller for the same colours."""
    if (image.info.get("nclx_profile") or {}).get("transfer_characteristics") in _HDR_CURVES:
        raise ValueError("it is an HDR photo, with a PQ or HLG curve")
    if not (profile := image.info.get("icc_profile")) or image.mode not in ("RGB", "RGBA"):
        return image
    return ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB")) or image


def _grey_levels(image: Image.Image, tags: Any) -> Image.Image:
    values = np.asarray(image, dtype=np.float32)
    low, high = values.min(), values.max()
    # Some programs put the brightest pixel in MaxSampleValue, and cameras the top of their sensor's range.
    stated = max(tags.get(_TAG.MaxSampleValue, (0,)))
    if image.mode == "F":
        white = 1
    elif stated in (2**bits - 1 for bits in range(8, 15)) and high <= stated:
        white = stated
    elif 12 in tags.get(_TAG.BitsPerSample, ()):
        white = 4095
    elif high < 2**14 and (values % 257).any():  # a sensor's 10 to 14 bits, or a very dark picture
        raise _UnknownWhite(f"has room for 16 bits but no value above {high:g}")
    else:
        white = 65535
    levels = np.rint(values * (255 / white))
    if not 0 <= levels.min() <= levels.max() <= 255:
        raise _UnknownWhite(f"has values from {low:g} to {high:g}, outside 0 to {white}")
    if tags.get(_TAG.PhotometricInterpretation) == 0:  # zero is white
        levels = 255 - levels
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels.astype(np.uint8))


def needed(preprocess: Preprocess | None, name: str = "The photo") -> Preprocess:
    if preprocess is None:
        raise BadInput(
            f"{name} is a picture, but the model has no preprocessing. "
            "Send arrays, or prepare the model again with the --size, --mean and --std that it was trained with."
        )
    return preprocess


def photo_array(preprocess: Preprocess | None, photo: Photo) -> np.ndarray:
    image, name = read_photo(photo), _name_of(photo)
    return preprocessed(needed(preprocess, name), image, name)


def size_of(image: Image.Image) -> tuple[int, int]:
    """A picture's height and width, as they were before its decoder resized it."""
    return image.info.get(WHOLE_SIZE, (image.height, image.width))


def preprocessed(preprocess: Preprocess, image: Image.Image, name: str = "The photo") -> np.ndarray:
    """Returns the model's input for a picture, as a contiguous float32 array of shape (1, channels, *size)."""
    (height, width), (top, left), size = preprocess.window(*size_of(image))
    if height * width > 2 * MAX_SIDE**2:
        raise BadInput(f"{name} is too narrow to resize, at {image.width}x{image.height}. Crop it first.")
    grey = preprocess.grey or ("before_resize" if preprocess.channels == 1 else None)
    if image.mode != (mode := "L" if grey == "before_resize" else "RGB"):
        image = image.convert(mode)
    if preprocess.resampler == "pillow":
        image = image.resize((width, height), Image.Resampling[preprocess.interpolation.upper()])
    if grey == "after_resize":
        image = image.convert("L")

    rows, columns = slice(max(top, 0), top + size[0]), slice(max(left, 0), left + size[1])
    pixels = np.atleast_3d(np.asarray(image))
    how = preprocess.interpolation, preprocess.resampler != "torch_float", preprocess.antialias
    pixels = resampled(pixels.transpose(1, 2, 0), width, columns, *how)
    pixels = resampled(pixels.transpose(2, 1, 0), height, rows, *how).transpose(1, 0, 2)
    if preprocess.fill:
        padded = np.empty((preprocess.channels, *size), np.float32)
        padded.T[:] = preprocess.fill[: preprocess.channels]
        padded[:, max(-top, 0) : height - top, max(-left, 0) : width - left] = pixels
        pixels = padded
    mean, std = np.array([preprocess.mean, preprocess.std], np.float32)[:, :, None, None]
    pixels = (pixels.astype(np.float32) / 255 - mean) / std
    return (pixels[::-1] if preprocess.bgr else pixels).copy(order="C")[None]


def unreadable(path: Path | str, error: Exception) -> BadInput:
    cause = getattr(error, "strerror", None) or one_line(error)
    return BadInput(f"Cannot read {path}: {cause.rstrip('.')}. Check the path, or save the file again.")
