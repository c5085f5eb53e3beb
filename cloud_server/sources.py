"""Decodes the photos and videos that clients send. A video's decoder may be dropped, and its device then resends."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from PIL import Image

from shared import wire
from shared.media.metadata import PHOTO_FORMATS, bare_photo
from shared.media.photos import read_photo, upright
from shared.media.preprocess import Preprocess
from shared.media.video import MAX_PACKET_BYTES, MAX_PACKETS, Decoder, frame_checksum, picture_of

PIXELS_PER_MB = 500_000  # a picture's limit, for each megabyte of the body's
_MAX_FRAME_PIXELS = 4096 * 2304
_MAX_STREAMS, _MAX_HELD_BYTES, _IDLE_S = 256, 2 * 2**30, 60
_DECODE_S = 10  # for one frame, with all the packets that it needs
_RECENT_REQUESTS = 32  # their packets are kept, since requests overtake each other


class _Stream:
    """The decoder and the recent packets of one sender's video."""

    def __init__(self, track: wire.Track, max_pixels: int) -> None:
        self.decoder, self.arrived = Decoder(track, max_pixels), asyncio.Event()
        self.packets: dict[int, bytes] = {}
        self._keys: deque[int] = deque(maxlen=_RECENT_REQUESTS)
        self.packet_bytes, self.used_at = 0, time.monotonic()

    def add(self, frame: wire.Frame, data: list[bytes]) -> None:
        self._keys.append(frame.key)
        is_full = self.packet_bytes > 2 * MAX_PACKET_BYTES or len(self.packets) > 2 * MAX_PACKETS
        oldest = frame.key if is_full else min(self._keys)
        self.packets = {
            number: one
            for number, one in self.packets.items()
            if oldest <= number and (number <= frame.last or not is_full)
        }
        self.packets.update(enumerate(data, frame.last + 1 - len(data)))
        self.packet_bytes, self.used_at = sum(map(len, self.packets.values())), time.monotonic()
        self.decoder.want(frame.number)
        self.arrived.set()
        self.arrived = asyncio.Event()

    def decode(
        self, frame: wire.Frame, packets: list[bytes], orientation: int, preprocess: Preprocess | None
    ) -> Image.Image:
        try:
            decoded = self.decoder.frame(frame.key, packets, frame.number, _DECODE_S)
        finally:
            self.decoder.forget(frame.number)
        if frame.checksum is not None and frame.checksum != frame_checksum(decoded):
            raise wire.BadSource("The packets give another picture here than the device has.")
        return picture_of(decoded, frame.track.display, orientation, preprocess)


class Sources:
    """Keeps the streams' decoders within their limits. Only the event loop uses it."""

    def __init__(self, max_body_mb: float) -> None:
        self._max_pixels = int(max_body_mb * PIXELS_PER_MB)
        self._streams: OrderedDict[tuple[str, wire.Track], _Stream] = OrderedDict()
        self._expiry: asyncio.TimerHandle | None = None

    async def reader(
        self, source: wire.Source, sender: str, preprocess: Preprocess | None
    ) -> Callable[[], Image.Image]:
        """Waits for a frame's packets, and returns a slow function that decodes the picture on any thread."""
        if (frame := source.frame) is None:
            return partial(self._photo, source)
        if not frame.key <= frame.number <= frame.last < frame.key + 2 * MAX_PACKETS:
            raise wire.BadSource(
                f"A frame lies between its keyframe and its last packet, of {2 * MAX_PACKETS} at most."
            )
        stream, numbers = self._stream(sender, frame.track), range(frame.key, frame.last + 1)
        stream.add(frame, source.data[-len(numbers) :])
        self._evict()
        until = time.monotonic() + frame.patience_ms / 1000
        while not all(map(stream.packets.__contains__, numbers)):
            if (left_s := until - time.monotonic()) <= 0:
                stream.decoder.forget(frame.number)
                raise wire.MissingPackets(
                    "The server lacks some of this frame's packets. Send them from the keyframe on."
                )
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(stream.arrived.wait(), left_s)
        packets, loop = [stream.packets[number] for number in numbers], asyncio.get_running_loop()
        # A request that waits must not keep the decoder of a stream that is evicted meanwhile.
        held = weakref.ref(stream)

        def decode() -> Image.Image:
            try:
                return (held() or self._new(frame.track)).decode(
                    frame, packets, source.orientation, preprocess
                )
            finally:
                loop.call_soon_threadsafe(self._evict)  # only now is the decoder's size known

        return decode

    def _photo(self, source: wire.Source) -> Image.Image:
        try:
            file = bare_photo(b"".join(source.data))
        except ValueError as error:
            raise wire.BadSource(f"The photo cannot be read: {error}.") from error
        return upright(read_photo(file, self._max_pixels, PHOTO_FORMATS), source.orientation)

    def _stream(self, sender: str, track: wire.Track) -> _Stream:
        if (key := (sender, track)) not in self._streams:
            self._streams[key] = self._new(track)
        self._streams.move_to_end(key)
        return self._streams[key]

    def _new(self, track: wire.Track) -> _Stream:
        return _Stream(track, min(self._max_pixels, _MAX_FRAME_PIXELS))

    def _evict(self) -> None:
        """Drops idle streams, and past the limits the longest unused ones of the sender that holds the most."""
        streams = self._streams
        if self._expiry:
            self._expiry.cancel()
        while streams:
            if (left_s := next(iter(streams.values())).used_at + _IDLE_S - time.monotonic()) > 0:
                self._expiry = asyncio.get_running_loop().call_later(left_s, self._evict)
                break
            streams.popitem(last=False)
        while len(streams) > 1:
            is_crowded, held = len(streams) > _MAX_STREAMS, Counter[str]()
            for (sender, _), one in streams.items():
                held[sender] += 1 if is_crowded else one.packet_bytes + one.decoder.held_bytes
            if not is_crowded and held.total() <= _MAX_HELD_BYTES:
                return
            del streams[max(streams, key=lambda key: held[key[0]])]
