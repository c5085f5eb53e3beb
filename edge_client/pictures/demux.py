"""The frames of one open video, in the order in which they are shown. Where it can, it leaves them as packets."""

from __future__ import annotations

import heapq
import itertools
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, get_args, get_type_hints

import av
from av.bitstream import BitStreamFilterContext

from edge_client.pictures.clip import Clip, CodedFrame
from edge_client.pictures.picture import Picture
from shared.errors import BadInput
from shared.metadata import bare_packet
from shared.photos import upright_size
from shared.video import MAX_PACKET_BYTES, MAX_PACKETS, Decoder, picture_of
from shared.wire import Track

Timed = tuple[float | None, Picture]  # seconds by the video's own clock

_CODECS = get_args(get_type_hints(Track)["codec"])
_TIMES_FRAMES = re.compile(
    "mp4|matroska|mpegts|rtsp|flv"
)  # others do not say in which order the packets are shown
_MOST_REORDERED = 16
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


class _Packet(NamedTuple):
    data: bytes
    is_key: bool
    is_shown: bool
    pts: int | None
    dts: int | None


def frames_in(container: Any, is_live: bool) -> Iterator[Timed]:
    """The first frame is decoded, since only that shows how the video is turned."""
    if not container.streams.video:
        raise BadInput("It holds no video.")
    stream = container.streams.best("video")
    packets, read, first = _whole_packets(container, stream, is_live), list[Any](), []
    for packet in packets:
        read = [*read[-MAX_PACKETS:], packet]
        if first := _decoded(packet, is_live):
            break
    if not first:
        raise BadInput("It holds no frame that can be decoded.")
    context, orientation = stream.codec_context, _orientation(first[0])
    is_ordered = not context.reorder_depth or _TIMES_FRAMES.search(container.format.name)
    if (
        context.codec.canonical_name in _CODECS
        and is_ordered
        and not first[0].interlaced_frame
        and any(one.is_keyframe for one in read)
    ):
        track = Track(os.urandom(8), context.codec.canonical_name, first[0].colorspace, first[0].color_range)
        clip = Clip(track, upright_size(first[0].height, first[0].width, orientation), orientation)
        bare = itertools.dropwhile(lambda one: not one.is_key, _bare(stream, itertools.chain(read, packets)))
        for pts, picture in _coded_frames(clip, bare, context.reorder_depth):
            yield None if pts is None else float(pts * stream.time_base), picture
        return
    for frame in itertools.chain(first, (frame for packet in packets for frame in _decoded(packet, is_live))):
        if not frame.is_corrupt:
            yield frame.time, Picture(partial(picture_of, frame, orientation), "The frame")
        elif not is_live:
            raise BadInput("The video is damaged (a part of a picture is missing).")


def _whole_packets(container: Any, stream: Any, is_live: bool) -> Iterator[Any]:
    """The last one is empty, and lets a decoder's last frames out."""
    count = 0
    for packet in container.demux(stream):
        if (
            packet.is_corrupt and not is_live and container.format.name != "mpegts"
        ):  # there, any splice is marked
            raise BadInput("The video is cut off or damaged.")
        count += packet.size > 0
        yield packet
    if not is_live and "mp4" in container.format.name and count < len(stream.index_entries):
        raise BadInput("The video is cut off.")


def _decoded(packet: Any, is_live: bool) -> list[Any]:
    with suppress(*[av.InvalidDataError] * is_live):  # a camera is joined in the middle
        return packet.decode()
    return []


def _orientation(frame: Any) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return _ORIENTATIONS.get(tuple((one > 0) - (one < 0) for one in (a, b, c, d)), 1)


def _bare(stream: Any, packets: Iterable[Any]) -> Iterator[_Packet]:
    """Without metadata, and with its parameter sets in each keyframe, so that a decoder can start there."""
    codec, extra = stream.codec_context.codec.canonical_name, stream.codec_context.extradata or b""
    converter = BitStreamFilterContext("null" if codec == "vp9" else f"{codec}_mp4toannexb", stream)
    known = bare_packet(codec, extra)[0] if extra.startswith(b"\0\0") else b""
    for packet in (packet for packet in packets if packet.size):
        is_key, is_shown, pts, dts = packet.is_keyframe, not packet.is_discard, packet.pts, packet.dts
        parameters, picture = b"", b"".join(map(bytes, converter.filter(packet)))
        if codec != "vp9":
            parameters, picture = bare_packet(codec, picture)
            known = parameters if parameters and (is_key or not picture) else known
        yield _Packet(
            (known if is_key else parameters) + picture, is_key, is_shown and bool(picture), pts, dts
        )


def _coded_frames(clip: Clip, packets: Iterator[_Packet], depth: int) -> Iterator[tuple[int | None, Picture]]:
    """Frames leave as they would leave a decoder, `depth` packets late."""
    kept: list[bytes] = []  # from the packet `start` on
    keys: list[tuple[int, int]] = []  # the last two keyframes, each with its place in time
    waiting: list[
        tuple[int, int, int, int, _Packet]
    ] = []  # by when they are shown; then their number and their key
    start = size_bytes = era = place = 0

    def leave() -> Iterator[tuple[int | None, Picture]]:
        *_, number, key, packet = heapq.heappop(waiting)
        if packet.is_shown and key >= 0:
            yield packet.pts, CodedFrame(clip, key, kept[key - start :], number)

    for number, packet in enumerate(packets):
        place = place + 1 if packet.pts is None else packet.pts
        if packet.is_key:
            if keys and place <= keys[-1][1]:  # the clock was set back
                era, keys = era + 1, []
            keys = [*keys[-1:], (number, place)]
            oldest = min([keys[0][0], *(key for *_, key, _ in waiting if key >= 0)])
            kept, start, size_bytes = kept[oldest - start :], oldest, 0
        kept.append(packet.data)
        size_bytes += len(packet.data)
        # A frame that is shown before its keyframe belongs to the one before.
        key = next((key for key, at in reversed(keys) if at <= place or not depth), -1)
        heapq.heappush(waiting, (era, place if depth else number, number, key, packet))
        if size_bytes > MAX_PACKET_BYTES or number - keys[-1][0] >= MAX_PACKETS - _MOST_REORDERED:
            yield from _decoded_here(clip, start, kept, {one[2]: one[4] for one in waiting}, packets)
            return
        while len(waiting) > depth and (
            packet.dts is None
            or waiting[0][:2] <= (era, packet.dts)
            or not depth
            or len(waiting) > _MOST_REORDERED
        ):
            yield from leave()
    while waiting:
        yield from leave()


def _decoded_here(
    clip: Clip, start: int, kept: list[bytes], due: dict[int, _Packet], packets: Iterable[_Packet]
) -> Iterator[tuple[int | None, Picture]]:
    """For the rest of a video whose keyframes are too far apart to keep what lies between them."""
    decoder, key = Decoder(clip.track), start
    decoder.start(start, kept[0])

    def later() -> Iterator[bytes]:
        nonlocal key
        for number, packet in enumerate(packets, start + len(kept)):
            due[number], key = packet, number if packet.is_key else key
            yield packet.data

    for data in itertools.chain(kept, later(), [None]):
        for frame in decoder.feed(data):
            if (packet := due.pop(frame.pts, None)) and packet.is_shown:
                decoder.check(key, frame.pts)
                yield packet.pts, Picture(partial(picture_of, frame, clip.orientation), "The frame")
