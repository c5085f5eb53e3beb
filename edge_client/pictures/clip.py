"""A video's frames while they are still packets, and what each server has been sent of them."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from edge_client.pictures.picture import PACKET_SHARE, Offer, Parcel, Picture
from shared import wire
from shared.errors import CutlineError
from shared.video import BadFrame, Decoder, frame_checksum, is_fresh_start, picture_of

_REMEMBERED_FRAMES = 50


@dataclass(eq=False)
class _Held:
    """By one server, as far as the device knows. It is replaced when a request fails."""

    packets: range = range(0)
    pending_bytes: int = 0


class Clip:
    """What the frames of one video share."""

    def __init__(self, track: wire.Track, size: tuple[int, int], orientation: int) -> None:
        self.track, self.size, self.orientation = track, size, orientation
        self.is_refused = False  # by a server
        self.has_failed = False  # a frame could not be decoded from its packets here
        # The user asks for pictures behind the calls, and one decoder would have to go back for each.
        self.for_calls, self.for_user = Decoder(track), Decoder(track)
        self._lock, self._servers = threading.Lock(), dict[str, _Held]()
        self._called, self._calls, self._mean_bytes, self._mean_packets = -1, 0, 0.0, 1.0

    def offer(self, key: int, packets: Sequence[bytes]) -> Offer:
        """A plan follows the mean of what lies between the frames that are run, and not each packet's size."""
        with self._lock:
            new = packets[max(self._called + 1 - key, 0) :]
            self._called, self._calls = max(self._called, key + len(packets) - 1), self._calls + 1
            if self._calls == 1:  # a keyframe, which is several times the mean
                self._mean_bytes = sum(map(len, new)) / 5
            else:
                weight = 1 / min(self._calls + 4, _REMEMBERED_FRAMES)
                self._mean_bytes += weight * (sum(map(len, new)) - self._mean_bytes)
                self._mean_packets += weight * (len(new) - self._mean_packets)
            pixels = self.size[0] * self.size[1] * (1 + PACKET_SHARE * (self._mean_packets - 1))
            return Offer(self.size, self._mean_bytes, pixels)

    @contextmanager
    def sending(
        self, server: str, key: int, packets: Sequence[bytes], whole: bool
    ) -> Iterator[tuple[list[bytes], int]]:
        """Those of a frame's packets that the server lacks, and the bytes that are on their way to it."""
        with self._lock:
            held, stop = self._servers.setdefault(server, _Held()), key + len(packets)
            has_start = held.packets and held.packets.start <= key <= held.packets.stop
            data = list(packets[held.packets.stop - key :] if has_start and not whole else packets)
            if has_start or stop > held.packets.stop:
                held.packets = range(held.packets.start if has_start else key, max(stop, held.packets.stop))
            size_bytes, ahead_bytes = sum(map(len, data)), held.pending_bytes
            held.pending_bytes += size_bytes
        try:
            yield data, ahead_bytes
        except CutlineError as error:
            with self._lock:
                if (
                    self._servers[server] is held
                ):  # of the requests that fail together, only the first starts afresh
                    self._servers[server] = _Held()
                    if isinstance(
                        error, wire.MissingPackets
                    ):  # behind a balancer, that may be each frame's cost
                        self._mean_bytes += sum(map(len, packets)) / _REMEMBERED_FRAMES
            raise
        finally:
            with self._lock:
                held.pending_bytes -= size_bytes


class CodedFrame(Picture):
    """A video's frame that can be sent as packets."""

    def __init__(
        self, clip: Clip, key: int, packets: Sequence[bytes], number: int, decoded: Any = None
    ) -> None:
        """`packets` begin with the keyframe `key`, and are enough to decode the frame of the packet `number`.

        If the device has `decoded` it already, a server must get the same frame from them, or it refuses them.
        """
        self._clip, self._key, self._packets, self._number = clip, key, packets, number
        self._decoded, self.name = decoded, "The frame"

    def _frame(self, decoder: Decoder) -> Any:
        try:
            return self._decoded or decoder.frame(self._key, self._packets, self._number)
        except BadFrame:
            self._clip.has_failed = True
            raise

    def _picture(self, decoder: Decoder) -> Image.Image:
        return picture_of(self._frame(decoder), self._clip.track.display, self._clip.orientation)

    def decode(self) -> Image.Image:
        return self._picture(self._clip.for_calls)

    def image(self) -> Image.Image:
        return self._picture(self._clip.for_user)

    def thumbnail(self) -> np.ndarray:
        self._clip.for_calls.want(self._number)
        frame = self._frame(self._clip.for_calls)
        size = {"width": max(frame.width // 4, 1), "height": max(frame.height // 4, 1)}
        return frame.to_ndarray(**size, format="rgb24", interpolation="AREA", threads=1).transpose(2, 0, 1)

    def offer(self) -> Offer | None:
        self._clip.for_calls.want(self._number)
        return None if self._clip.is_refused else self._clip.offer(self._key, self._packets)

    @contextmanager
    def sending(self, server: str, whole: bool) -> Iterator[Parcel]:
        clip, key = self._clip, self._key
        checksum = self._decoded and frame_checksum(self._decoded)
        with clip.sending(server, key, self._packets, whole) as (data, ahead_bytes):
            frame = wire.Frame(clip.track, key, key + len(self._packets) - 1, self._number, 0, checksum)
            yield Parcel(wire.Source(data, clip.orientation, frame), ahead_bytes)

    def refused(self) -> None:
        self._clip.is_refused = True

    def done(self) -> None:
        """Lets the decoded frame go if its packets give it again, since a program may keep every prediction."""
        self._clip.for_calls.forget(self._number)
        if is_fresh_start(self._clip.track.codec, self._packets[0]) and not self._clip.is_refused:
            self._decoded = None
