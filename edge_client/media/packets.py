"""Keeping a video's recent packets in the form in which a server can decode them."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, get_args, get_type_hints

import av
from av.bitstream import BitStreamFilterContext

from shared.media.metadata import bare_packet
from shared.media.video import MAX_PACKET_BYTES, MAX_PACKETS, has_hole
from shared.wire import Track

CODECS = get_args(get_type_hints(Track)["codec"])


class Packets:
    """The packets from the number `start` on, without metadata and with the parameter sets in each keyframe."""

    def __init__(self, stream: Any) -> None:
        self.codec, extra = stream.codec_context.codec.canonical_name, stream.codec_context.extradata or b""
        self.start, self.kept, self._size_bytes = 0, list[bytes](), 0
        self.has_start_codes = self.codec != "vp9" and extra[:2] in (b"", b"\0\0")
        self._converter = None
        if self.codec != "vp9" and not self.has_start_codes:
            self._converter = BitStreamFilterContext(f"{self.codec}_mp4toannexb", stream)
        self.parameters = bare_packet(self.codec, extra)[0] if self.has_start_codes else {}

    def add(self, packet: Any) -> bool:
        """Keeps the next packet, and returns whether it is whole. Converting one that has no start codes empties it."""
        is_key, data = packet.is_keyframe, b"" if self._converter else bytes(packet)
        if self._converter:
            with suppress(av.FFmpegError):  # the decoder has the last word on damage
                data = b"".join(map(bytes, self._converter.filter(packet)))
        if self.codec != "vp9":
            parameters, picture = bare_packet(self.codec, data)
            self.parameters = self.parameters | parameters
            sent = self.parameters if is_key else parameters
            data = b"".join(sent[kind] for kind in sorted(sent)) + picture
        self.kept.append(data)
        self._size_bytes += len(data)
        return not has_hole(self.codec, data)

    @property
    def is_full(self) -> bool:
        """Whether it holds more than one frame may need."""
        return len(self.kept) > MAX_PACKETS or self._size_bytes > MAX_PACKET_BYTES

    def drop_before(self, number: int) -> None:
        self.start, self.kept = number, self.kept[number - self.start :]
        self._size_bytes = sum(map(len, self.kept))
