"""Writing pictures as a video."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

from PIL import Image, ImageOps

from shared.errors import BadOption, one_line, require

_TICK = Fraction(1, 90_000)


@contextmanager
def video_writer(path: Path) -> Iterator[Callable[[Image.Image, float], None]]:
    """Gives a function that writes a picture at a time in seconds. What was written before an error or Ctrl-C is kept."""
    av, partial = require("av", "video"), path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    last_tick = -1

    def write(picture: Image.Image, time_s: float) -> None:
        nonlocal last_tick
        if last_tick < 0:  # the first picture sets the size, which H.264 needs even
            encoder.width, encoder.height = (side + side % 2 for side in picture.size)
        size = encoder.width, encoder.height
        frame = av.VideoFrame.from_image(picture if picture.size == size else ImageOps.pad(picture, size))
        last_tick = max(round(time_s / _TICK), last_tick + 1)
        frame.pts, frame.time_base = last_tick, _TICK
        container.mux(stream.encode(frame))

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        container = av.open(str(partial.absolute()), "w")
        stream = container.add_stream("h264", options={"preset": "veryfast", "bf": "0"})
        encoder = stream.codec_context
        encoder.time_base = _TICK
        try:
            yield write
        finally:
            with container:
                container.mux(stream.encode() if last_tick >= 0 else [])
            if last_tick >= 0:
                partial.replace(path)
    except av.FFmpegError as error:
        raise BadOption(
            f"Cannot write {path}: {error.strerror or one_line(error)}. Choose another place."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
