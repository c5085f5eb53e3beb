"""What the server does with a source that no Cutline device would send."""

import os

import httpx
import numpy as np
import pytest

from edge_client.pictures.sources import Frames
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

    (key, second), tracks = packets(), [os.urandom(8) for _ in range(65)]
    for track in tracks:
        assert unpacked(infer(http, asking(tiny, [key], frame_of(track)))).picture == (48, 64)
    later = [
        infer(http, asking(tiny, [second], frame_of(track, last=1))).status_code
        for track in (tracks[-1], tracks[0])
    ]
    assert later == [200, 409]
    huge = packets(draw=lambda index: np.zeros((2400, 4200, 3), np.uint8))
    assert refusal(infer(http, asking(tiny, huge[:1], frame_of()))) == (422, "bad_source")
