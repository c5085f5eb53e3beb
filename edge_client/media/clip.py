"""A video's frames while they are still packets, and what each server has been sent of them."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from edge_client.adapt.estimates import MANY, Recent
from edge_client.media.picture import PACKET_SHARE, Offer, Picture, Send
from shared import wire
from shared.errors import CutlineError
from shared.media.preprocess import Preprocess
from shared.media.video import MAX_PACKETS, BadFrame, Decoder, frame_checksum, is_fresh_start, picture_of

_TRIES = 4
_USUAL_KEY_GAP = 50  # packets from one of a camera's keyframes to the next, until two have been seen
_KEYFRAME_SHARE = 0.2  # of a keyframe's bytes, which the frames after it are first expected to take


@dataclass(eq=False)
class _Upload:
    """The packets that one request carries."""

    size_bytes: int
    ended: threading.Event = field(default_factory=threading.Event)


class Clip:
    """What the frames of one video share."""

    def __init__(self, track: wire.Track, size: tuple[int, int], orientation: int, is_live: bool) -> None:
        self.track, self.size, self.orientation, self._is_live = track, size, orientation, is_live
        self.is_refused = False  # by a server
        self.has_failed = False  # a frame could not be decoded from its packets here
        # The user asks for pictures behind the calls, and one decoder would have to go back for each.
        self.for_calls, self.for_user = Decoder(track), Decoder(track)
        self._lock = threading.Lock()
        # For each server, by their numbers, the packets that it has or that are on their way to it.
        self._servers: dict[str, dict[int, _Upload]] = defaultdict(dict)
        self._key = self._called = -1  # the keyframe and the last packet of the frames that were run
        self._key_gap = _USUAL_KEY_GAP
        self._bytes, self._packets = (Recent(0, 2 * MANY, average=fmean) for _ in range(2))

    def offer(self, server: str, key: int, packets: Sequence[bytes]) -> Offer:
        """Estimates the cost of sending a frame as its packets, which begin with the keyframe `key`.

        A file's frame costs the mean of what lies between the frames that are run, since a packet that one frame leaves out
        is sent for the next. A camera's frame costs what the server lacks of it now. That grows with the camera's wait
        for its turn, so a link that cannot carry every camera's packets is left before a backlog builds.
        """
        with self._lock:
            last = key + len(packets) - 1
            new, passed = packets[max(self._called + 1 - key, 0) :], max(last - self._called, 1)
            self._packets.add(len(new))
            if self._is_live:
                self._key_gap = max(key - self._key if key > self._key >= 0 else self._key_gap, len(packets))
                held, key_share = self._servers[server], min(passed / self._key_gap, 1)
                lacking = (one for number, one in enumerate(packets[1:], key + 1) if number not in held)
                # A keyframe is paid for by all the frames that are run until the next.
                mean_bytes, own_bytes = 0.0, sum(map(len, lacking)) + key_share * len(packets[0])
            else:
                mean_bytes, own_bytes = sum(map(len, new)) * (_KEYFRAME_SHARE if self._called < 0 else 1), 0
            self._bytes.add(mean_bytes)
            self._key, self._called = key, max(self._called, last)
            pixels = self.size[0] * self.size[1] * (1 + PACKET_SHARE * (self._packets.value - 1))
            return Offer(self.size, self._bytes.value + own_bytes, pixels)

    def send(self, server: str, frame: wire.Frame, packets: Sequence[bytes], send: Send) -> wire.Reply:
        """Sends those of a frame's packets that the server lacks.

        It may answer that it lacks others. Those are sent again only if no request that holds them is still under way.
        """
        tries = itertools.count(1)
        while True:
            is_last = next(tries) == _TRIES  # which holds every packet, and so needs no other request
            with self._lock:
                held = self._servers[server]
                numbers = range(frame.key, frame.last + 1)
                first = (
                    frame.key if is_last else next((one for one in numbers if one not in held), numbers.stop)
                )
                ahead = {held[one] for one in range(frame.key, first) if not held[one].ended.is_set()}
                data = list(packets[first - frame.key :])
                upload = _Upload(sum(map(len, data)))
                held.update({one: upload for one in range(first, numbers.stop) if one not in held})
                for one in list(itertools.takewhile(lambda one: one < frame.key - MAX_PACKETS, held)):
                    del held[one]
            try:
                return send(wire.Source(data, self.orientation, frame), sum(one.size_bytes for one in ahead))
            except wire.MissingPackets:
                if is_last:
                    raise
                with self._lock:  # of the requests that fail together, only the first starts afresh
                    if not ahead and self._servers[server] is held:
                        self._servers[server] = {}
                        self._bytes.add(sum(map(len, packets)))  # behind a balancer, each frame may cost that
            except CutlineError:
                with self._lock:
                    for one in [one for one, carrier in held.items() if carrier is upload]:
                        del held[one]
                raise
            finally:
                upload.ended.set()
            for earlier in ahead:
                earlier.ended.wait()


class CodedFrame(Picture):
    """A video's frame that can be sent as packets."""

    def __init__(
        self, clip: Clip, key: int, packets: Sequence[bytes], number: int, decoded: Any = None
    ) -> None:
        """Takes the `packets` from the keyframe `key` on that are needed to decode the frame of the packet `number`.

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

    def _picture(self, decoder: Decoder, preprocess: Preprocess | None = None) -> Image.Image:
        return picture_of(self._frame(decoder), self._clip.track.display, self._clip.orientation, preprocess)

    def decode(self, preprocess: Preprocess | None = None) -> Image.Image:
        return self._picture(self._clip.for_calls, preprocess)

    def image(self) -> Image.Image:
        return self._picture(self._clip.for_user)

    def thumbnail(self) -> np.ndarray:
        self._clip.for_calls.want(self._number)
        frame = self._frame(self._clip.for_calls)
        size = {"width": max(frame.width // 4, 1), "height": max(frame.height // 4, 1)}
        return frame.to_ndarray(**size, format="rgb24", interpolation="AREA", threads=1).transpose(2, 0, 1)

    def offer(self, server: str) -> Offer | None:
        self._clip.for_calls.want(self._number)
        return None if self._clip.is_refused else self._clip.offer(server, self._key, self._packets)

    def send(self, server: str, send: Send) -> wire.Reply:
        checksum, last = self._decoded and frame_checksum(self._decoded), self._key + len(self._packets) - 1
        frame = wire.Frame(self._clip.track, self._key, last, self._number, 0, checksum)
        return self._clip.send(server, frame, self._packets, send)

    def refused(self) -> None:
        self._clip.is_refused = True

    def done(self) -> None:
        """Frees the decoded frame if its packets can give it again, since a program may keep every prediction."""
        self._clip.for_calls.forget(self._number)
        if is_fresh_start(self._clip.track.codec, self._packets[0]) and not self._clip.is_refused:
            self._decoded = None
