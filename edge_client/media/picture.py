"""A picture that is decoded only if the device needs its pixels, and that may be sent as it came instead."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from shared import wire
from shared.media.metadata import PHOTO_FORMATS, bare_photo
from shared.media.photos import Photo, peek, read_photo
from shared.media.preprocess import Preprocess

PACKET_SHARE = 0.2  # of a picture's decoding and resizing, for each further packet on the way to it
_MAX_FILE_BYTES = 64 * 2**20


class Offer(NamedTuple):
    """What the planner needs to weigh sending a picture's source."""

    size: tuple[int, int]  # its upright height and width
    size_bytes: float
    pixels: float  # to decode


# Sends a source, and takes the bytes of other requests under way that the server needs first.
Send = Callable[[wire.Source, int], wire.Reply]


class Place(NamedTuple):
    """Where and when a picture was taken. `Prediction` describes the fields."""

    source: str | None = None
    number: int | None = None  # a prediction's `index`
    time_s: float | None = None
    captured_at: float | None = None


class Picture:
    """A picture that the device must decode. Its subclasses also have a file or packets to send."""

    place = Place()

    def __init__(self, read: Callable[[Preprocess | None], Image.Image], name: str = "The photo") -> None:
        self._read, self.name = read, name

    def decode(self, preprocess: Preprocess | None = None) -> Image.Image:
        """Returns the picture for the model. A video's frame may come resized for `preprocess` already."""
        return self._read(preprocess)

    def image(self) -> Image.Image:
        """Returns the picture for the user, who asks later and may draw on it."""
        return self._read(None)

    def thumbnail(self) -> np.ndarray:
        """Returns its red, green and blue planes, averaged over cells of 4 by 4 pixels."""
        return np.asarray(self.decode().reduce(4)).transpose(2, 0, 1)

    def offer(self, server: str) -> Offer | None:
        return None

    def send(self, server: str, send: Send) -> wire.Reply:
        """Sends the picture's own file or packets to the server, and returns the reply."""
        raise NotImplementedError

    def refused(self) -> None:
        """Stops offering the source, since a server would not decode it."""

    def done(self) -> None:
        """Frees whatever the picture needed only during its call."""


class PhotoFile(Picture):
    def __init__(self, file: bytes, name: str) -> None:
        super().__init__(lambda _: read_photo(file, name=name), name)
        self._file, self._peeked = file, peek(file, PHOTO_FORMATS)

    def offer(self, server: str) -> Offer | None:
        return self._peeked and Offer(size := self._peeked[0], len(self._file), size[0] * size[1])

    def send(self, server: str, send: Send) -> wire.Reply:
        assert self._peeked is not None
        try:
            bare = bare_photo(self._file)
        except ValueError as error:
            raise wire.BadSource(f"{self.name} cannot be sent as it is: {error}.") from error
        return send(wire.Source([bare], self._peeked[1]), 0)

    def refused(self) -> None:
        self._peeked = None


def picture_from(photo: Photo) -> Picture:
    """Reads or copies a photo now, since a camera may write its next picture to the same file or buffer."""
    if isinstance(photo, bytes | bytearray):
        return PhotoFile(bytes(photo), "The photo")
    path = os.fspath(photo) if isinstance(photo, str | os.PathLike) else None
    picture: Picture | None = None
    with suppress(OSError, ValueError):  # `read_photo` says why
        if path and Path(path).stat().st_size <= _MAX_FILE_BYTES:
            picture = PhotoFile(Path(path).read_bytes(), path)
    if picture is None:
        image = read_photo(photo)
        picture = Picture(lambda _: image)
    picture.place = Place(path)
    return picture
