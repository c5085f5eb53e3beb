"""What the server does with a source that no Cutline device would send."""

import asyncio
import os
from contextlib import suppress

import httpx
import numpy as np
import pytest

from cloud_server.sources import Sources
from edge_client.media.sources import Frames
from shared import wire
from shared.errors import BadInput
from tests.clips import write_clip
from tests.cloud_server.live import infer, refusal, unpacked


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        yield client


def asking(tiny, data, frame=None, **changes):
    return {
        "cutline": 2,
        "fingerprint": tiny.fingerprint,
        "cut": "input",
        "source": [data, 1, frame],
        **changes,
    }


def frame_of(track=None, codec="h264", key=0, last=0):
    return [[track or os.urandom(8), codec, 2, 0], key, last, last, 0]


@pytest.mark.parametrize(
    ("data", "frame", "refused"),
    [
        ([b"/etc/hostname"], None, (422, "bad_source")),
        ([b"#EXTM3U\nhttp://127.0.0.1:1/"], frame_of(), (422, "bad_source")),
        ([b"\xff\xd8" + b"\xff\xda\0\2x" * 200 + b"\xff\xd9"], None, (422, "bad_source")),
        ([b"x"], frame_of(codec="mpeg4"), (400, "bad_message")),
        ([b"x"], frame_of(last=2**40), (422, "bad_source")),
        ([b"x"], frame_of(last=5), (409, "missing_packets")),
    ],
)
def test_a_bad_source_is_refused(http, tiny, data, frame, refused):
    assert refusal(infer(http, asking(tiny, data, frame))) == refused


def test_only_so_many_streams_are_kept_and_a_frame_has_a_largest_size(http, tiny, tmp_path):
    def packets(**options):
        frames = list(
            Frames(write_clip(tmp_path / "clip.mp4", 2, bf="0", preset="ultrafast", **options), None)
        )
        return frames[-1]._packets

    (key, second), tracks = packets(), [os.urandom(8) for _ in range(257)]
    for track in tracks:
        assert unpacked(infer(http, asking(tiny, [key], frame_of(track)))).picture == (48, 64)
    later = [
        infer(http, asking(tiny, [second], frame_of(track, last=1))).status_code
        for track in (tracks[-1], tracks[0])
    ]
    assert later == [200, 409]
    huge = packets(draw=lambda index: np.zeros((2400, 4200, 3), np.uint8))
    assert refusal(infer(http, asking(tiny, huge[:1], frame_of()))) == (422, "bad_source")


def held_by(tmp_path, monkeypatch, count, harm):
    """The decoders that are left after so many streams have each sent two frames, and those left a little later."""
    monkeypatch.setattr("cloud_server.sources._MAX_HELD_BYTES", 3 * 20 * 48 * 64 * 1.5)
    monkeypatch.setattr("cloud_server.sources._IDLE_S", 0.5)
    key, second = list(Frames(write_clip(tmp_path / "clip.mp4", 2, bf="0"), None))[-1]._packets

    def decoders(sources):
        return sum(one.decoder._context is not None for one in sources._streams.values())

    async def run():
        sources, tracks = Sources(64), [wire.Track(os.urandom(8), "h264", 2, 0) for _ in range(count)]
        asked = [wire.Source([key, harm(second)], 1, wire.Frame(track, 0, 1, 1, 0)) for track in tracks]
        for read in [await sources.reader(source, "camera", None) for source in asked]:
            with suppress(BadInput):
                await asyncio.to_thread(read)
        at_once = decoders(sources)
        await asyncio.sleep(0.7)
        return at_once, len(sources._streams)

    return asyncio.run(run())


def test_streams_that_start_together_stay_within_the_limit_and_go_when_idle(tmp_path, monkeypatch):
    at_once, later = held_by(tmp_path, monkeypatch, 10, bytes)
    assert 1 <= at_once <= 3 and later == 0


def test_a_damaged_frame_leaves_no_decoder_behind(tmp_path, monkeypatch):
    assert held_by(tmp_path, monkeypatch, 10, lambda packet: packet[:20] + bytes(9) + packet[29:]) == (0, 0)
