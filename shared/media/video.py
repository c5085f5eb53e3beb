"""Decodes a video's packets to pictures. Both ends use this, so they see the same pixels."""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from shared.errors import BadInput, require
from shared.media.hdr import HDR_TRANSFERS, in_standard_colours, is_standard
from shared.media.photos import WHOLE_SIZE, upright, upright_size
from shared.media.preprocess import Preprocess
from shared.wire import Display, Track

# The most that a frame may need, from its keyframe on.
MAX_PACKETS, MAX_PACKET_BYTES = 4000, 32 * 2**20
_IDR = re.compile(rb"\0\0\x01[\x25\x45\x65]")
_LARGE_PIXELS = 1280 * 720  # a smaller frame costs little to treat exactly as a photo
_MOST_WANTED, _SPARE_FRAMES = 32, 4
_FRAMES_INSIDE = 40  # a decoder holds up to 20, whose tables and holes in the heap take as much again
# swscale's flags. Without ACCURATE_RND and BITEXACT, x86 and Arm give different pixels.
_FILTERS, _SAME_EVERYWHERE = {"bilinear": 0x2, "bicubic": 0x4}, 0x40000 | 0x80000
_FULL_CHROMA = 0x2000  # slower, and right to the last level, which an HDR curve magnifies


class BadFrame(BadInput):
    """A packet cannot be decoded, which spoils the frames up to the next keyframe."""


def shown_size(frame: Any, display: Display) -> tuple[int, int]:
    """A frame's height and width in square pixels, before it is turned upright."""
    return frame.height, max(round(frame.width * display.aspect), 1)


def picture_of(
    frame: Any, display: Display, orientation: int, preprocess: Preprocess | None = None
) -> Image.Image:
    """The frame as a viewer shows it: upright, with square pixels, and in an ordinary photo's colours.

    A large frame whose sides `preprocess` would halve or more comes at that size already. Its planes are then resized
    before they become RGB, with the same filter, which takes a fraction of the time.
    """
    shown = shown_size(frame, display)
    whole = upright_size(*shown, orientation)
    height, width = upright_size(*preprocess.resized(*whole), orientation) if preprocess else shown
    shrinker = preprocess and preprocess.antialias and _FILTERS.get(preprocess.interpolation)
    is_large = frame.height * frame.width >= _LARGE_PIXELS and min(shown[0] / height, shown[1] / width) >= 2
    if shrinker and is_large and is_standard(display):
        image = _in_rgb(frame, shrinker | _FULL_CHROMA, "gbrp", height=height, width=width)
        image.info[WHOLE_SIZE] = whole
        return upright(image, orientation)
    image = _in_rgb(frame, _FILTERS["bilinear"] | (_FULL_CHROMA if display.transfer in HDR_TRANSFERS else 0))
    if display.aspect != 1:
        image = image.resize(shown[::-1], Image.Resampling.BILINEAR)
    return upright(in_standard_colours(image, display), orientation)


def _in_rgb(frame: Any, flags: int, layout: str = "rgb24", **size: int) -> Image.Image:
    flags |= _SAME_EVERYWHERE
    return Image.fromarray(frame.to_ndarray(format=layout, interpolation=flags, threads=1, **size))


def frame_checksum(frame: Any) -> int:
    """A 32-bit hash of a decoded frame's samples, without the padding at the end of its rows."""
    digest, sample_bytes = xxhash.xxh3_64(), math.ceil(frame.format.components[0].bits / 8)
    for plane in frame.planes:
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
        digest.update(np.ascontiguousarray(rows[:, : plane.width * sample_bytes]).data)
    return digest.intdigest() % 2**32


def is_fresh_start(codec: str, keyframe: bytes) -> bool:
    """Whether no frame shown after this keyframe can refer to one before it. In H.264, only an IDR promises that."""
    return codec != "h264" or bool(_IDR.search(keyframe))


def has_hole(codec: str, packet: bytes) -> bool:
    """Whether a part of a bare packet is zeros. No encoder writes that, and a decoder may not notice."""
    return codec != "vp9" and b"\0\0\0" in packet


class Decoder:
    """Decodes single frames from bare packets, which are numbered in the order of decoding.

    A frame has the number of its packet. Frames may be asked for in any order and from any thread. One that has been
    passed costs a new start at its keyframe.
    """

    def __init__(self, track: Track, max_pixels: int | None = None) -> None:
        self.track, self._max_pixels, self._lock = track, max_pixels, threading.Lock()
        self._wanted: list[int] = []
        self._stop()

    def want(self, number: int) -> None:
        """Asks the decoder to keep this frame, if it comes out while another is being decoded."""
        self._wanted = [*self._wanted[1 - _MOST_WANTED :], number]

    def forget(self, number: int) -> None:
        self._wanted = [one for one in self._wanted if one != number]

    @property
    def held_bytes(self) -> int:
        """The most memory that its frames may take."""
        return self._frame_bytes * (_FRAMES_INSIDE + len(self._ready))

    def frame(self, key: int, packets: Sequence[bytes], number: int, seconds: float = math.inf) -> Any:
        """Decodes one frame. `packets` begin with the keyframe `key`, and go on as far as is needed to let the frame out."""
        with self._lock:
            try:
                return self._decode(key, packets, number, seconds)
            except BadFrame:
                self._stop()
                raise

    def _decode(self, key: int, packets: Sequence[bytes], number: int, seconds: float) -> Any:
        until, fed = time.monotonic() + seconds, self._fed
        is_ahead = number >= fed.stop or number in self._inside
        if number not in self._ready and not (fed and fed.start <= key <= fed.stop and is_ahead):
            self._start(key, packets[0])
        for data in (*packets[max(self._fed.stop - key, 0) :], None):
            if number in self._ready:
                break
            if time.monotonic() > until:
                raise BadFrame(f"The frame takes over {seconds:g} s to decode.")
            self._ready |= {frame.pts: frame for frame in self._feed(data)}
            unwanted = [one for one in self._ready if one != number and one not in self._wanted]
            for spare in unwanted[:-_SPARE_FRAMES]:
                del self._ready[spare]
        if number not in self._ready:
            raise BadFrame("The video is damaged (a frame is missing).")
        return self._ready[number]

    def _stop(self) -> None:
        """Frees FFmpeg's decoder and every frame."""
        self._context: Any = None
        self._ready: dict[int, Any] = {}
        self._inside: set[int] = set()  # fed, and not yet given back
        self._fed, self._frame_bytes = range(0), 0

    def _start(self, key: int, first: bytes) -> None:
        context = self._context = require("av", "video").CodecContext.create(self.track.codec, "r")
        context.thread_count = 1  # more would hold frames back
        context.colorspace, context.color_range = self.track.colorspace, self.track.color_range
        options = {"err_detect": "explode"} if is_fresh_start(self.track.codec, first) else {}
        context.options = options | ({"max_pixels": str(self._max_pixels)} if self._max_pixels else {})
        self._fed, self._inside = range(key, key), set()

    def _feed(self, data: bytes | None) -> list[Any]:
        """Decodes the next packet, and returns the frames that come out, numbered in `pts`. None flushes the decoder."""
        av, packet, number = require("av", "video"), None, self._fed.stop
        self._fed = range(0) if data is None else range(self._fed.start, number + 1)
        if data == b"":
            return []
        if data:
            if has_hole(self.track.codec, data):
                raise BadFrame("The video is damaged (a part of it is zeros).")
            packet = av.Packet(len(data))  # FFmpeg reads a little past the end, so it must own the memory
            packet.update(data)
            packet.pts = number
            self._inside.add(number)
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError:
            raise BadFrame("The video is damaged (a packet cannot be decoded).") from None
        if pixels := self._context.format:
            size_bytes = self._context.width * self._context.height * pixels.padded_bits_per_pixel // 8
            self._frame_bytes = max(self._frame_bytes, size_bytes)
        if any(frame.is_corrupt for frame in frames):
            raise BadFrame("The video is damaged (a part of a picture is missing).")
        self._inside -= {frame.pts for frame in frames}
        return frames
