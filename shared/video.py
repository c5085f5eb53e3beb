"""A video's packets to pictures. Both ends use this, so they see the same pixels."""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Sequence
from typing import Any

from PIL import Image

from shared.errors import BadInput, require
from shared.photos import upright
from shared.wire import Track

# The most that a frame may need, from its keyframe on.
MAX_PACKETS, MAX_PACKET_BYTES = 4000, 32 * 2**20
_IDR = re.compile(rb"\0\0\x01[\x25\x45\x65]")
_MOST_WANTED, _SPARE_FRAMES = 32, 4


class BadFrame(BadInput):
    """It spoils the frames up to the next keyframe."""


def picture_of(frame: Any, orientation: int) -> Image.Image:
    return upright(Image.fromarray(frame.to_ndarray(format="rgb24", threads=1)), orientation)


class Decoder:
    """Packets are numbered in the order of decoding, and a frame has the number of its packet.

    Frames may be asked for in any order and from any thread. One that has been passed costs a new start at its keyframe.
    """

    def __init__(self, track: Track, max_pixels: int | None = None) -> None:
        self.track, self._max_pixels, self._lock = track, max_pixels, threading.Lock()
        self._wanted: list[int] = []
        self._ready: dict[int, Any] = {}
        self._context: Any = None
        self._fed = range(0)
        self._inside: set[int] = set()  # fed, and not yet given back
        self._damaged: list[int] = []
        self._why = ""

    def want(self, number: int) -> None:
        """Keep this frame, should it come out on the way to another."""
        self._wanted = [*self._wanted[1 - _MOST_WANTED :], number]

    def forget(self, number: int) -> None:
        self._wanted = [one for one in self._wanted if one != number]

    def start(self, key: int, first: bytes) -> None:
        """After a keyframe that is no IDR, H.264 names frames from before it, which is no damage."""
        is_strict = self.track.codec != "h264" or _IDR.search(first)
        context = self._context = require("av", "video").CodecContext.create(self.track.codec, "r")
        context.thread_count = 1  # more would hold frames back
        context.colorspace, context.color_range = self.track.colorspace, self.track.color_range
        context.options = ({"err_detect": "explode"} if is_strict else {}) | (
            {"max_pixels": str(self._max_pixels)} if self._max_pixels else {}
        )
        self._fed, self._inside, self._damaged = range(key, key), set(), []

    def feed(self, data: bytes | None) -> list[Any]:
        """The frames that the next packet lets out, with their numbers as `pts`. None lets out the rest, and ends it."""
        av, packet, number = require("av", "video"), None, self._fed.stop
        if data is not None:
            self._fed = range(self._fed.start, number + 1)
            if not data:
                return []
            packet = av.Packet(len(data))  # FFmpeg reads a little past the end, so it must own the memory
            packet.update(data)
            packet.pts = number
            self._inside.add(number)
            if (
                self.track.codec != "vp9" and b"\0\0\0" in data
            ):  # no encoder writes that, and a decoder may not notice
                self._note_damage(number, "a part of it is zeros")
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError:
            self._note_damage(number, "a packet cannot be decoded")
            frames = []
        for frame in frames:
            self._inside.discard(frame.pts)
            if frame.is_corrupt:
                self._note_damage(frame.pts, "a part of a picture is missing")
        if data is None:
            self._fed = range(0)
        return frames

    def _note_damage(self, number: int, why: str) -> None:
        self._damaged, self._why = (
            [*(one for one in self._damaged if one > number - MAX_PACKETS), number],
            why,
        )

    def check(self, key: int, number: int) -> None:
        if any(key <= damaged <= number for damaged in self._damaged):
            raise BadFrame(f"The video is damaged ({self._why}).")

    def frame(self, key: int, packets: Sequence[bytes], number: int, seconds: float = math.inf) -> Any:
        """`packets` begin with the keyframe `key`, and go on as far as a decoder needs to let this frame out."""
        with self._lock:
            until, fed = time.monotonic() + seconds, self._fed
            is_ahead = number >= fed.stop or number in self._inside
            if number not in self._ready and not (fed and fed.start <= key <= fed.stop and is_ahead):
                self.start(key, packets[0])
            for data in (*packets[max(self._fed.stop - key, 0) :], None):
                if number in self._ready:
                    break
                if time.monotonic() > until:
                    raise BadFrame(f"The frame takes over {seconds:g} s to decode.")
                self._ready |= {frame.pts: frame for frame in self.feed(data)}
                for spare in [one for one in self._ready if one != number and one not in self._wanted][
                    :-_SPARE_FRAMES
                ]:
                    del self._ready[spare]
                self.check(key, number)
            self.check(key, number)
            if number not in self._ready:
                raise BadFrame("The video is damaged (a frame is missing).")
            return self._ready[number]
