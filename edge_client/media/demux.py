"""The frames of one open video, as FFmpeg's decoder gives them, each with the packets that a server would need.

Nothing here predicts what a decoder would do, with one exception. A camera whose every packet is plainly its next
frame is not decoded on the device, for as long as that holds.
"""

from __future__ import annotations

import heapq
import os
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import av

from edge_client.media.clip import Clip, CodedFrame
from edge_client.media.container import SILENCE_S, Container
from edge_client.media.packets import CODECS, Packets
from edge_client.media.picture import Picture
from shared.errors import BadInput
from shared.media.photos import upright_size
from shared.media.video import BadFrame, Decoder, frame_checksum, is_fresh_start, picture_of, shown_size
from shared.wire import MAX_ASPECT, Display, Track

_MOST_REORDERED = 16
_INTRA = 1  # FFmpeg's number for the type of a picture that refers to no other
# EXIF's number for the signs of a display matrix's a, b, c and d.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class Shown(NamedTuple):
    picture: Picture
    time_s: float | None  # by the video's own clock
    number: int  # of its packet


class _Stamp(NamedTuple):
    """What the container says of a packet."""

    time_s: float | None
    is_key: bool


def frames_in(container: Container, complain: Callable[[str], None]) -> Iterator[Shown]:
    """Yields a video's frames. Damage ends a file with an error, whereas a camera goes on and `complain` is told."""
    frames = _Demuxer(container, complain).frames()
    return frames if container.is_live else _with_times_in_order(frames)


def _with_times_in_order(frames: Iterator[Shown]) -> Iterator[Shown]:
    """Sorts the times of reordered frames, since AVI and some other files stamp frames in the order of their packets.

    A frame waits only while the frame of an earlier packet may still follow it.
    """
    held, times, failure = deque[Shown](), list[float](), None
    newest, missing = -1, 0

    def release(keep: int) -> Iterator[Shown]:
        while len(held) > keep:
            frame = held.popleft()
            yield frame if frame.time_s is None else frame._replace(time_s=heapq.heappop(times))

    try:
        for frame in frames:
            if frame.time_s is not None:
                if times and frame.number > newest and frame.time_s < max(times):  # the clock was set back
                    yield from release(0)
                heapq.heappush(times, frame.time_s)
            missing, newest = missing + max(frame.number - newest, 0) - 1, max(newest, frame.number)
            held.append(frame)
            yield from release(_MOST_REORDERED if missing > 0 else 0)
    except (av.FFmpegError, BadInput) as error:
        failure = error
    yield from release(0)
    if failure:
        raise failure


class _Demuxer:
    def __init__(self, container: Container, complain: Callable[[str], None]) -> None:
        self._container, self._complain = container, complain
        stream = container.stream
        context = self._context = stream.codec_context
        self._packets = Packets(stream) if context.codec.canonical_name in CODECS else None
        self._stamps: dict[int, _Stamp] = {}  # of the packets that are in the decoder, by their numbers
        self._has_begun = False  # a keyframe has come; what precedes it may well be undecodable
        self._orientation, self._shown_at = 0, time.monotonic()
        # The container's word on the shape of a pixel overrules the codec's, which may change as it goes.
        self._aspect = stream.sample_aspect_ratio
        self._is_overruled = self._aspect != context.sample_aspect_ratio
        self._clip: Clip | None = None
        self._key: int | None = None  # the packet from which the next frames can be decoded, if any
        self._confirmed: dict[int, bytes] | None = None  # the parameter sets that gave the decoder's picture
        self._undecoded: list[Any] = []  # while a camera is not decoded: its packets from the keyframe on

    def frames(self) -> Iterator[Shown]:
        for number, packet in enumerate(self._container):
            time_s = None if packet.pts is None else float(packet.pts * self._container.stream.time_base)
            self._stamps[number] = _Stamp(time_s, packet.is_keyframe)
            self._stamps.pop(number - 8 * _MOST_REORDERED, None)
            if packet.size:
                packet.pts = number  # a decoder gives each frame the `pts` of its packet
            frames = self._pass(number, packet) if self._undecoded else self._decode(number, packet)
            if frames:
                self._shown_at = time.monotonic()
            elif self._container.is_live and time.monotonic() - self._shown_at > 2 * SILENCE_S:
                self._complain("its packets give no picture")
            yield from frames
        if not self._orientation:
            raise BadInput("It holds no frame that can be decoded.")

    def _decode(self, number: int, packet: Any) -> list[Shown]:
        self._has_begun |= packet.is_keyframe and not packet.is_discard
        decoded = self._decoded(packet)
        if self._packets and packet.size:
            self._keep(number, packet)
        frames = [one for frame in decoded if (one := self._shown(frame, number))]
        if self._may_pass(number, frames):
            self._undecoded = [packet]
        return frames

    def _decoded(self, packet: Any) -> list[Any]:
        try:
            return self._context.decode(packet if packet.size else None)
        except av.FFmpegError:
            if self._has_begun and not packet.is_discard:
                self._damaged("a packet cannot be decoded")
            return []

    def _damaged(self, how: str) -> None:
        if not self._container.is_live:
            raise BadInput(f"The video is damaged ({how}).")
        self._key = None
        self._complain(how)

    def _keep(self, number: int, packet: Any) -> None:
        assert self._packets is not None
        if not self._packets.add(packet):
            self._damaged("a part of it is zeros")
        if self._packets.is_full:
            self._packets.drop_before(number + 1)
            self._key = None
        elif self._stamps[number].is_key and self._key is None and not self._orientation:
            self._key = number  # a trimmed video does not show its first keyframe

    def _shown(self, frame: Any, fed: int) -> Shown | None:
        """The picture for a frame that came out of the decoder when it was given the packet `fed`."""
        if frame.is_corrupt:
            self._damaged("a part of a picture is missing")
            return None
        number = frame.pts if frame.pts in self._stamps else fed
        time_s, is_key = self._stamps[number]
        self._orientation = self._orientation or _orientation(frame)
        if frame.key_frame and not self._is_overruled:
            self._aspect = self._context.sample_aspect_ratio
        aspect = float(self._aspect) if self._aspect and self._aspect != 1 else 1
        aspect = aspect if 1 / MAX_ASPECT <= aspect <= MAX_ASPECT else 1
        display = Display(frame.color_trc, frame.color_primaries, aspect)
        picture = self._coded(frame, number, is_key, display) or Picture(
            partial(picture_of, frame, display, self._orientation), "The frame"
        )
        return Shown(picture, time_s, number)

    def _coded(self, frame: Any, number: int, is_key: bool, display: Display) -> CodedFrame | None:
        """The frame with its packets, if those are at hand and have been seen to give the decoder's picture."""
        packets = self._packets
        if packets is None or frame.interlaced_frame or number < packets.start:
            return None
        if is_key and frame.pict_type == _INTRA:
            self._key = number
        if self._key is None or number < self._key:
            return None
        if self._key > packets.start:
            packets.drop_before(self._key)
        track = Track(os.urandom(8), packets.codec, frame.colorspace, frame.color_range, display)
        size = upright_size(*shown_size(frame, display), self._orientation)
        if not self._clip or (self._clip.track[1:], self._clip.size) != (track[1:], size):
            self._clip = Clip(track, size, self._orientation, self._container.is_live)
        if self._confirmed != packets.parameters:
            with suppress(BadFrame):
                again = Decoder(track).frame(self._key, packets.kept, number)
                if frame_checksum(again) == frame_checksum(frame):
                    self._confirmed = packets.parameters
        if self._confirmed != packets.parameters:
            self._key = None
            return None
        return CodedFrame(self._clip, self._key, packets.kept[:], number, frame)

    def _may_pass(self, number: int, frames: list[Shown]) -> bool:
        """Whether a camera's next packets may go undecoded, since this keyframe came straight out of the decoder."""
        return bool(
            self._container.is_live
            and self._packets
            and self._packets.has_start_codes
            and self._key == number
            and [one.number for one in frames] == [number]
            and not self._context.reorder_depth
            and is_fresh_start(self._packets.codec, self._packets.kept[0])
            and self._clip
            and not self._clip.has_failed
        )

    def _pass(self, number: int, packet: Any) -> list[Shown]:
        """Returns a packet's frame without decoding it if that is safe. Otherwise it decodes the skipped packets."""
        packets, clip, (time_s, is_key) = self._packets, self._clip, self._stamps[number]
        assert packets is not None and clip is not None
        if packet.size:
            self._keep(number, packet)
        last_s = self._stamps[number - 1].time_s
        is_plain = (
            packet.size
            and self._key is not None
            and not clip.has_failed
            and packets.parameters == self._confirmed
            and (time_s is None or last_s is None or time_s > last_s)
            and (not is_key or is_fresh_start(packets.codec, packets.kept[-1]))
        )
        if is_plain:
            if is_key:
                packets.drop_before(number)
                self._key, self._undecoded = number, []
            self._undecoded.append(packet)
            return [Shown(CodedFrame(clip, packets.start, packets.kept[:], number), time_s, number)]
        earlier, self._undecoded = self._undecoded, []
        self._context.flush_buffers()
        for one in earlier:
            self._decoded(one)
        decoded = [frame for frame in self._decoded(packet) if frame.pts >= number]
        return [one for frame in decoded if (one := self._shown(frame, number))]


def _orientation(frame: Any) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return _ORIENTATIONS.get(tuple((one > 0) - (one < 0) for one in (a, b, c, d)), 1)
