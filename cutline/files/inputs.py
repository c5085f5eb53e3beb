"""Finds the inputs in a folder, and reads photos and NumPy files as a model's arguments."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from dag.bundle.calls import Arguments
from edge_client.media.container import is_camera, open_video
from shared.arrays import NATIVE
from shared.errors import BadInput
from shared.media.addresses import address_in, name_of
from shared.media.photos import format_of, photo_array, unreadable
from shared.media.preprocess import Preprocess

log = logging.getLogger("cutline")

PHOTO = Path(__file__).parents[1] / "assets" / "chelsea.png"  # the input where the user gives none

# A file with one of these suffixes is an input even if it is damaged, so that it fails aloud.
_ARRAYS = {".npy", ".npz"}
_VIDEOS = ".mp4 .m4v .mov .mkv .webm .avi .ts .mts .m2ts .flv .mpg .mpeg .wmv .3gp .ogv .h264 .264 .h265 .hevc .mjpeg"
VIDEOS = set(_VIDEOS.split())
_PHOTO_SUFFIXES = ".jpg .jpeg .jfif .png .webp .avif .heic .heif .bmp .gif .tif .tiff .ppm .pgm"
_PHOTOS = set(_PHOTO_SUFFIXES.split())
_DRAWN_TEXT = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg would play these as a terminal shows them
_NAMED = 3  # skipped files in a warning


def expand(paths: Iterable[Path], videos: bool = False) -> list[Path]:
    """Replaces each folder by the inputs under it. A named file is kept unread, so that it can fail alone later."""
    return [file for path in paths for file in (_inputs_under(path, videos) if path.is_dir() else [path])]


def _inputs_under(folder: Path, videos: bool) -> list[Path]:
    """Returns the inputs under a folder, and warns of the other files there that are not hidden."""
    found, skipped = list[Path](), list[Path]()
    for path in sorted(folder.rglob("*")):
        is_searched = path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK)
        if not is_searched and not any(part.startswith(".") for part in path.relative_to(folder).parts):
            is_read = videos if is_video(str(path)) else is_input(path)
            (found if is_read else skipped).append(path)
    kinds = f"photos, {'videos, ' * videos}.npy or .npz files"
    if not found:
        raise BadInput(f"The folder {folder} holds no {kinds}. Check the path.")
    if skipped:
        names = ", ".join(str(path.relative_to(folder)) for path in skipped[:_NAMED])
        more = f" and {len(skipped) - _NAMED:,} more" * (len(skipped) > _NAMED)
        log.warning("Skipped %s%s in %s, since only %s are read.", names, more, folder, kinds)
    return found


def is_input(path: Path) -> bool:
    """Returns whether the file is a photo or holds arrays, by its suffix or else by its first bytes."""
    if path.suffix.lower() in _PHOTOS | _ARRAYS:
        return not path.is_dir()
    return path.is_file() and f".{format_of(path)[0]}".lower() in _PHOTOS


def is_video(given: str) -> bool:
    """Returns whether it is an address, a camera's number or device, or a file whose picture moves."""
    if address_in(given) or is_camera(given):
        return True
    path = Path(given)
    if given.isdecimal() and not path.exists():
        return True
    if path.suffix.lower() in VIDEOS:
        return not path.is_dir()
    if is_arrays(path) or not path.is_file():
        return False
    kind, is_animated = format_of(path)
    if kind in ("JPEG", "MPEG"):  # either may be the first picture of a stream
        return path.suffix.lower() not in _PHOTOS and _has_frames(path, 2)
    return is_animated if kind else _has_frames(path, 1)


def _has_frames(path: Path, count: int) -> bool:
    """Returns whether FFmpeg finds that many frames. Text, a song's cover and a damaged photo count as none."""
    with suppress(Exception), open_video(path) as container:
        stream, kind = container.streams.video[0], container.format.name
        is_still = stream.disposition & type(stream.disposition).attached_pic or (
            count == 1 and re.search("image2|_pipe|^gif$|^apng$", kind)
        )
        packets = (packet for packet in container.demux(stream) if packet.size)
        return not is_still and kind not in _DRAWN_TEXT and len(list(islice(packets, count))) == count
    return False


def refuse_address(path: Path) -> None:
    """Raises for a camera's address in place of a file, without showing its password."""
    if address_in(path):
        raise BadInput(f"{name_of(path)} is an address. Give a file or a folder.")


def is_arrays(path: Path) -> bool:
    return path.suffix.lower() in _ARRAYS


def read_input(path: Path, preprocess: Preprocess | None) -> Arguments:
    """Returns the (args, kwargs) in a file. Photos are preprocessed, and arrays are passed as they are."""
    refuse_address(path)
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
    """Yields at most so many inputs, spread evenly over `path`. Unreadable ones are skipped with a warning."""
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
            log.warning("Skipped: %s", error)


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
