"""A camera on loopback, played by GStreamer's RTSP server."""

import itertools
import socket
import subprocess
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest

import cutline
from tests.clips import pictures, write_clip
from tests.edge_client.gateway import gateway

_IMPORT = (
    "import gi, sys; gi.require_version('GstRtspServer', '1.0'); from gi.repository import GstRtspServer as R"
)
_SERVER = f"""{_IMPORT}
from gi.repository import GLib, Gst
Gst.init(None)
server, factory, auth, token = R.RTSPServer(), R.RTSPMediaFactory(), R.RTSPAuth(), R.RTSPToken()
server.set_address("127.0.0.1"), server.set_service(sys.argv[1])
factory.set_launch(f"( filesrc location={{sys.argv[2]}} ! qtdemux ! rtph264pay name=pay0 pt=96 )")
role = "user, media.factory.access=true, media.factory.construct=true"
factory.add_role_from_structure(Gst.Structure.new_from_string(role))
token.set_string("media.factory.role", "user")
auth.add_basic(R.RTSPAuth.make_basic("ann", "s3cret"), token)
server.set_auth(auth), server.get_mount_points().add_factory("/door", factory), server.attach(None)
print(flush=True)
GLib.MainLoop().run()
"""
_PYTHON = "/usr/bin/python3"  # the system's, which has GStreamer's bindings


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    if subprocess.run(["env", _PYTHON, "-c", _IMPORT], capture_output=True).returncode:
        pytest.skip("GStreamer's RTSP server is not installed")
    return write_clip(tmp_path_factory.mktemp("camera") / "door.mp4", 200, tune="zerolatency")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def camera(port, clip):
    with subprocess.Popen([_PYTHON, "-c", _SERVER, str(port), clip], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_a_camera_is_answered_from_its_packets_and_reopened_when_it_drops(server, clip, port, monkeypatch):
    logged, expected = [], pictures(clip)
    monkeypatch.setattr(
        "edge_client.pictures.sources.log.warning", lambda text, *args: logged.append(text % args)
    )
    with (
        gateway(server.port) as front,
        cutline.connect(front.url, "tiny", cut="input", codec="source", fallback=False) as split,
        closing(split.watch(f"rtsp://ann:s3cret@127.0.0.1:{port}/door")) as frames,
    ):
        seen = []
        for _ in range(2):
            with camera(port, clip):
                seen += itertools.islice(frames, 10)
        assert {one.result.codec for one in seen} == {"source"}
        for one in seen:
            assert one.image.tobytes() in map(lambda picture: picture.tobytes(), expected)  # noqa: C417
            np.testing.assert_allclose(one.result.output, split(split.preprocess(one.image)), atol=1e-5)
    assert all(a.index < b.index and a.time_s <= b.time_s for a, b in itertools.pairwise(seen))
    assert "Lost rtsp://127.0.0.1" in logged[0] and "is back" in logged[1]
    assert "s3cret" not in str(logged) and not any(b"s3cret" in body for *_, body in front.seen)


def test_a_slow_caller_gets_new_frames_and_no_backlog(server, clip, port):
    with camera(port, clip), cutline.connect(server.url, "tiny") as split:
        with pytest.raises(cutline.CutlineError, match="401"):
            next(split.watch(f"rtsp://ann:wrong@127.0.0.1:{port}/door"))
        with closing(split.watch(f"rtsp://ann:s3cret@127.0.0.1:{port}/door")) as frames:
            next(frames)
            time.sleep(3)
            assert next(frames).index >= 20
