"""What `watch` takes: a file, a camera or an iterable, as pictures with their `index` and `time_s`."""

from __future__ import annotations

import logging
import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import Any

import numpy as np

from edge_client.pictures.picture import Picture, picture_from
from shared.errors import BadInput, BadOption, require
from shared.photos import Photo

Video = str | int | os.PathLike[str]

log = logging.getLogger("cutline")

_SILENCE_S = 5.0  # a camera that sends nothing for this long has dropped
_PAUSES_S = (0.2, 0.5, 1, 2)  # before it is opened again
_CAMERAS = {
    "linux": ("v4l2", "/dev/video{}"),
    "darwin": ("avfoundation", "{}:none"),
    "win32": ("vfwcap", "{}"),
}


def name_of(video: Video) -> str:
    """Without a user, a password or a query. Some cameras take those in the path, so that goes too."""
    text = f"the camera {video}" if isinstance(video, int) else os.fspath(video)
    found = re.match(r"(?s)(\w+://)(?:.*@)?([^/?#]*)", text)
    return found[1] + found[2] if found else text


def is_camera(video: Video) -> bool:
    """Whether it can only be live. An http address may be a camera or a file."""
    return isinstance(video, int) or bool(
        re.match(r"(?i)(rtsps?|rtmps?|rtp|udp|srt)://|/dev/video|video=", os.fspath(video))
    )


def open_video(video: Video) -> Any:
    av, (driver, pattern) = require("av", "video"), _CAMERAS.get(sys.platform, _CAMERAS["linux"])
    text = pattern.format(video) if isinstance(video, int) else os.fspath(video)
    try:
        if re.match(r"\w+://", text):
            options = {"rtsp_transport": "tcp", "allowed_media_types": "video", "analyzeduration": "500000"}
            return av.open(text, options=options, timeout=_SILENCE_S, metadata_errors="replace")
        if is_camera(video):
            return av.open(text, format="dshow" if text.startswith("video=") else driver)
        return av.open(str(Path(text).absolute()), metadata_errors="replace")
    except (av.FFmpegError, ValueError) as error:
        cause = _cause(error)
    raise BadInput(
        f"Cannot open {name_of(video)} as a video: {cause}."
    )  # the library's error quotes the password


def _cause(error: Exception) -> str:
    if isinstance(error, require("av", "video").ExitError):
        return f"it was silent for {_SILENCE_S:g} s"
    return (
        str(error).rstrip(".")
        if isinstance(error, BadInput)
        else getattr(error, "strerror", None) or "it is not understood"
    )


class Frames:
    """It is read on one thread, and may be stopped from another."""

    def __init__(self, source: Video | Iterable[Photo], fps: float | None) -> None:
        if fps is not None and not (isinstance(fps, int | float) and 0 < fps < math.inf):
            raise BadOption(f"fps must be a number above zero, not {fps!r}.")
        self._fps, self._stopped, self.is_live, self.name = fps, threading.Event(), False, "the pictures"
        if isinstance(source, str | int | os.PathLike):
            container, self.name = open_video(source), name_of(source)
            self.is_live = is_camera(source) or ("://" in str(source) and container.duration is None)
            self._timed = self._from_video(source, container)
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

    def close(self) -> None:
        self._stopped.set()

    def __iter__(self) -> Iterator[Picture]:
        """Time starts at 0 and never goes back. With `fps`, the first frame of each period is kept."""
        offset_s, last_s, period = None, 0.0, -1
        for index, (at_s, picture) in enumerate(self._timed):
            if offset_s is None or at_s + offset_s < last_s:
                offset_s = last_s - at_s
            last_s = at_s + offset_s
            if not self._fps or (now := math.floor(last_s * self._fps + 1e-6)) > period:
                picture.index, picture.time_s, period = index, round(last_s, 6), now if self._fps else period
                yield picture

    def _from_video(self, video: Video, container: Any) -> Iterator[tuple[float, Picture]]:
        """A camera's clock starts again with each connection, so it is set by this machine's."""
        from edge_client.pictures.demux import frames_in

        at_s, count, av = 0.0, 0, require("av", "video")
        while container:
            cause, offset_s = "it has ended", None
            try:
                with container:
                    step_s = 1 / float(
                        next((one.guessed_rate for one in container.streams.video), None) or 25
                    )
                    for own_s, picture in frames_in(container, self.is_live):
                        if own_s is not None and offset_s is None:
                            offset_s = (time.monotonic() if self.is_live else at_s) - own_s
                        if own_s is None or offset_s is None:
                            at_s = time.monotonic() if self.is_live else at_s + step_s
                        else:
                            at_s = own_s + offset_s
                        count += 1
                        yield at_s, picture
                        if self._stopped.is_set():
                            return
                if not self.is_live:
                    return
            except (av.FFmpegError, BadInput) as error:
                cause = _cause(error)
            if not self.is_live:
                raise BadInput(
                    f"Cannot read {self.name} after {count:,} frames: {cause[0].lower()}{cause[1:]}."
                )
            container = self._reopen(video, cause)

    def _reopen(self, video: Video, cause: str) -> Any:
        log.warning("Lost %s (%s). It will be opened again.", self.name, cause)
        tries = 0
        while not self._stopped.wait(_PAUSES_S[min(tries, len(_PAUSES_S) - 1)]):
            try:
                container = open_video(video)
            except BadInput:
                tries += 1
            else:
                log.warning("%s is back.", self.name)
                return container
        return None
