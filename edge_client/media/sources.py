"""What `watch` takes: a file, a camera or an iterable, as a feed of pictures that know their places."""

from __future__ import annotations

import logging
import math
import os
import re
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from edge_client.adapt.estimates import MANY, Recent
from edge_client.adapt.health import Backoff
from edge_client.media.container import CameraDown, Container, Video, WrongPassword, cause_of, is_camera
from edge_client.media.picture import Picture, Place, picture_from
from edge_client.stream import Feed
from shared.errors import BadInput, BadOption, require
from shared.logs import BoundedLog
from shared.media.addresses import address_in, name_of
from shared.media.photos import Photo, unreadable
from shared.messages import MAX_SOURCES

log = logging.getLogger("cutline")

Source = Video | Iterable[Photo]

_LONGEST_PAUSE_S = 2  # before a camera is opened again


def _is_webp(path: str | os.PathLike[str]) -> bool:
    with suppress(OSError, ValueError):
        if Path(path).is_file():  # reading a pipe or a camera would use its bytes up
            with Path(path).open("rb") as file:
                return file.read(12)[8:] == b"WEBP"
    return False


def _animation(path: str) -> Generator[tuple[float, Picture], None, None]:
    """Yields the times and the frames of a WebP file, which Pillow reads and FFmpeg does not."""
    at_s = 0.0
    try:
        with Image.open(path) as image:
            for frame in ImageSequence.Iterator(image):
                yield at_s, picture_from(frame)
                at_s += frame.info.get("duration", 0) / 1000
    except OSError as error:
        raise unreadable(path, error) from error


def feeds_of(sources: Source | Mapping[str, Source], fps: float | None) -> list[Frames]:
    """Returns a feed for each source of a dict, or for a lone one. Nothing is opened yet."""
    if not isinstance(sources, Mapping):
        return [Frames(sources, fps)]
    if not 0 < len(sources) <= MAX_SOURCES:
        raise BadOption(f"Give watch 1 to {MAX_SOURCES} sources by their names, not {len(sources)}.")
    for name in sources:
        if not isinstance(name, str | int) or re.search("[@?=]", address_in(name) or ""):
            raise BadOption(
                "Name each source with a text such as 'door', and with no password, since logs show it."
            )
    return [Frames(source, fps, name) for name, source in sources.items()]


class Frames(Feed[Picture]):
    """The pictures of one source, which is opened by the thread that reads it."""

    def __init__(self, source: Source, fps: float | None, name: str | None = None) -> None:
        if fps is not None and not (isinstance(fps, int | float) and 0 < fps < math.inf):
            raise BadOption(f"fps must be a number above zero, not {fps!r}.")
        super().__init__(())
        self._fps, self._complaints = fps, BoundedLog(3)
        self.is_down = False  # it is a camera that has failed, and has sent no frame since
        self._backoff, self._logged = Backoff(_LONGEST_PAUSE_S), set[str]()  # of the present outage
        self.name, self._label = name, "the pictures"  # for predictions, and for messages
        if isinstance(source, str | int | os.PathLike):
            shown, self.is_live = name_of(source), is_camera(source)
            self.name = shown if name is None else name
            self._label = str(self.name) if shown in str(self.name) else f"{name} ({shown})"
            is_webp = not isinstance(source, int) and _is_webp(source)
            self._timed = _animation(str(source)) if is_webp else self._from_video(source)
        elif (
            isinstance(source, bytes | bytearray)
            or not isinstance(source, Iterable)
            or getattr(source, "ndim", 4) < 3
        ):
            raise BadInput(
                f"watch takes a video's path, a camera or an iterable of pictures, not a {type(source).__name__}."
            )
        elif isinstance(source, np.ndarray) and source.ndim == 3 and source.shape[2] in (3, 4):
            raise BadInput("That array is one picture. Give it to predict, or put it in a list.")
        elif fps and isinstance(source, Sized):
            raise BadOption("A list of pictures has no times, so fps cannot thin it. Slice it instead.")
        else:
            self._timed = ((time.monotonic(), picture_from(photo)) for photo in source)

    def skip(self, picture: Picture, error: Exception) -> None:
        """Logs that a camera's frame could not be decoded. For a file, that is an error."""
        if not self.is_live:
            raise BadInput(f"Cannot read {self._label} at frame {picture.place.number}. {error}") from None
        self._complain(cause_of(error))

    def _complain(self, cause: str) -> None:
        self._complaints.warning("Frames of %s are being skipped: %s.", self._label, cause)

    def __iter__(self) -> Iterator[Picture]:
        """Yields pictures whose time starts at 0 and never goes back. With `fps`, the first of each period is kept."""
        offset_s, last_s, period = None, 0.0, -1
        # The wall clock at time 0, by the recent frame that was delayed least. That follows a camera's drifting clock.
        began_at = Recent(0, MANY, average=min)
        with closing(self._timed):
            for index, (at_s, picture) in enumerate(self._timed):
                if offset_s is None or at_s + offset_s < last_s:
                    offset_s = last_s - at_s
                last_s = at_s + offset_s
                began_at.add(time.time() - last_s)
                now = math.floor(last_s * self._fps + 1e-6) if self._fps else index
                if now > period:
                    # A camera's frames come early and late, so it may make up for one period that had none.
                    period = max(period + 1, now - self.is_live)
                    captured_at = round(began_at.value + last_s, 3) if self.is_live else None
                    picture.place = Place(self.name, index, round(last_s, 6), captured_at)
                    yield picture

    def _from_video(self, video: Video) -> Generator[tuple[float, Picture], None, None]:
        """Yields times and pictures. A camera's clock starts again with each connection, so it is set by this machine's."""
        av = require("av", "video")
        from edge_client.media.demux import frames_in

        at_s, count, was_lost = 0.0, 0, False
        while container := self._open(video, was_lost):
            self.is_live, cause, offset_s = container.is_live, "it has ended", None
            step_s = 1 / float(container.stream.guessed_rate or 25)
            try:
                with closing(container):
                    for picture, own_s, _ in frames_in(container, self._complain):
                        self._note_frame()
                        if own_s is None or (self.is_live and not container.has_clock):
                            at_s = time.monotonic() if self.is_live else at_s + step_s
                        else:
                            if offset_s is None:
                                offset_s = (time.monotonic() if self.is_live else at_s) - own_s
                            at_s = own_s + offset_s
                        count += 1
                        yield at_s, picture
                        if self.stopped.is_set():
                            return
                if not self.is_live:
                    return
            except (av.FFmpegError, BadInput) as error:
                cause = cause_of(error)
            if not self.is_live:
                raise BadInput(f"Cannot read {self._label} after {count:,} frames: {cause}.")
            if not self.is_down:
                log.warning("Lost %s (%s). It will be opened again.", self._label, cause)
            self.is_down = was_lost = True

    def _note_frame(self) -> None:
        """Ends an outage. Opening a camera is not enough for that, since a dead channel may open and send nothing."""
        if self.is_down:
            self.is_down, self._backoff, self._logged = False, Backoff(_LONGEST_PAUSE_S), set()
            log.warning("%s is back.", self._label)

    def _open(self, video: Video, was_lost: bool) -> Container | None:
        """Opens the video, and keeps trying for a camera that is down or `was_lost`. Returns None once it is stopped."""
        while not self.stopped.wait(self._backoff.fail() if self.is_down else 0):
            try:
                return Container(video, self._label, self.is_live)
            except BadInput as error:
                is_away = isinstance(error, CameraDown)
                may_be_booting = self.is_down and not isinstance(error, WrongPassword)
                if not (is_away or was_lost or may_be_booting):
                    raise
                self.is_down = True
                if str(error) not in self._logged and not (is_away and was_lost):
                    self._logged.add(str(error))
                    log.warning("%s It will be tried again.", error)
        return None
