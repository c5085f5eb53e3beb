"""Photos and NumPy files as a model's arguments."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from dag.bundle.calls import Arguments
from shared.arrays import NATIVE
from shared.errors import BadInput
from shared.photos import HEIC, photo_array, unreadable
from shared.preprocess import Preprocess

_ARRAYS = {".npy", ".npz"}
_VIDEOS = ".mp4 .m4v .mov .mkv .webm .avi .ts .mts .m2ts .flv .mpg .mpeg .wmv .3gp .ogv .h264 .264 .h265 .hevc .mjpeg"
VIDEOS = set(_VIDEOS.split())
_PHOTOS = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
}


def expand(paths: Iterable[Path]) -> list[Path]:
    """Replace each folder by the inputs under it. A named file is kept unread, so that it fails alone."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        found = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in _PHOTOS | HEIC | _ARRAYS
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
            and not file.is_dir()
        ]
        if not found:
            raise BadInput(f"The folder {path} holds no photos, .npy or .npz files. Check the path.")
        files += found
    return files


def is_video(given: str) -> bool:
    """By its name: a video file, an address, or a camera's number or device."""
    is_camera = re.match(r"\w+://|/dev/video|video=", given) or (
        given.isdecimal() and not Path(given).exists()
    )
    return bool(is_camera) or (Path(given).suffix.lower() in VIDEOS and not Path(given).is_dir())


def is_arrays(path: Path) -> bool:
    return path.suffix.lower() in _ARRAYS


def read_input(path: Path, preprocess: Preprocess | None) -> Arguments:
    """The (args, kwargs) in a file. Arrays are passed as they are: only photos are preprocessed."""
    if is_arrays(path):
        named = _read_arrays(path)
        args: list[np.ndarray] = []
        while f"arr_{len(args)}" in named:
            args.append(named.pop(f"arr_{len(args)}"))
        if stray := [key for key in named if re.fullmatch(r"arr_\d+", key)]:
            raise BadInput(
                f"{path} has {stray[0]} but no arr_{len(args)}. Number the arrays from 0, with no gap."
            )
        return tuple(args), named
    return (photo_array(preprocess, path),), {}


def read_samples(path: Path, preprocess: Preprocess | None, at_most: int) -> Iterator[Arguments]:
    """The readable inputs under `path`, spread evenly over it. The others are skipped with a warning."""
    files = expand([path])
    picked = files if len(files) <= at_most else [files[i * len(files) // at_most] for i in range(at_most)]
    failures = 0
    for file in picked:
        try:
            yield read_input(file, preprocess)
        except BadInput as error:
            failures += 1
            if failures == len(picked):
                raise
            logging.getLogger("cutline").warning("Skipped: %s", error)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except Exception as error:  # from NumPy, zipfile or zlib
        if "pickle" in str(error):  # NumPy's own message advises unpickling
            raise BadInput(
                f"{path} does not hold plain arrays. Save numbers with numpy.save or savez."
            ) from error
        raise unreadable(path, error) from error
    if not arrays:
        raise BadInput(f"{path} holds no arrays. Save the model's inputs with numpy.savez.")
    for key, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.name not in NATIVE:
            raise BadInput(f"{key} in {path} is not an array of numbers or booleans. Leave it out.")
    return {key: array.astype(array.dtype.name, order="C", copy=False) for key, array in arrays.items()}
