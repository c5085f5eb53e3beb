"""A camera on loopback, played by GStreamer's RTSP server."""

import gc
import itertools
import json
import re
import socket
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest

import cutline
from tests.clips import pictures, write_clip
from tests.edge_client.gateway import gateway
from tests.edge_client.rtsp import camera_of_units, units_in
from tests.zoo import eventually

_IMPORT = (
    "import gi, sys; gi.require_version('GstRtspServer', '1.0'); from gi.repository import GstRtspServer as R"
)
_SERVER = f"""{_IMPORT}
import json
from gi.repository import Gio, GLib, Gst, GstRtsp
Gst.init(None)
port, clip, how = json.loads(sys.argv[1])
server, factory, auth, token = R.RTSPServer(), R.RTSPMediaFactory(), R.RTSPAuth(), R.RTSPToken()
server.set_address("127.0.0.1"), server.set_service(str(port))
factory.set_launch(f"( filesrc location={{clip}} ! qtdemux ! rtph264pay name=pay0 pt=96 )")
if how.get("udp"):
    factory.set_protocols(GstRtsp.RTSPLowerTrans.UDP)
if how.get("certificate"):
    auth.set_tls_certificate(Gio.TlsCertificate.new_from_file(how["certificate"]))
role = "user, media.factory.access=true, media.factory.construct=true"
factory.add_role_from_structure(Gst.Structure.new_from_string(role))
token.set_string("media.factory.role", "user")
auth.add_basic(R.RTSPAuth.make_basic("ann", how.get("password", "s3cret")), token)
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
def camera(port, clip, **how):
    with subprocess.Popen(
        [_PYTHON, "-c", _SERVER, json.dumps([port, str(clip), how])], stdout=subprocess.PIPE
    ) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_a_camera_is_answered_from_its_packets_and_reopened_when_it_drops(server, clip, port, monkeypatch):
    logged, expected = [], pictures(clip)
    monkeypatch.setattr(
        "edge_client.media.sources.log.warning", lambda text, *args: logged.append(text % args)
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


def test_a_wrong_password_is_an_error_beside_other_cameras_and_once_a_camera_comes_up(
    server, clip, port, warnings
):
    cameras = {
        "door": f"rtsp://ann:s3cret@127.0.0.1:{port}/door",
        "till": f"rtsp://ann:wr0ng@127.0.0.1:{port}/door",
    }
    with cutline.connect(server.url, "tiny") as split, ThreadPoolExecutor(1) as pool:
        watching = pool.submit(list, itertools.islice(split.watch(cameras), 150))
        eventually(lambda: len(warnings) >= 2)
        with camera(port, clip), pytest.raises(cutline.CutlineError, match=r"till \(rtsp.*401") as raised:
            watching.result(60)
    assert not re.search("s3cret|wr0ng", f"{warnings} {''.join(traceback.format_exception(raised.value))}")


def assert_watched(server, clip, address):
    expected = pictures(clip)
    with cutline.connect(server.url, "tiny") as split, closing(split.watch(address)) as frames:
        assert all(one.image in expected for one in itertools.islice(frames, 3))


@pytest.mark.parametrize("password", ["s3#cret", "s3/cr?et", "s3@cr#et", "s3[cret"])
def test_a_password_may_hold_any_sign(server, clip, port, password):
    with camera(port, clip, password=password):
        assert_watched(server, clip, f"rtsp://ann:{password}@127.0.0.1:{port}/door")


def test_a_camera_may_speak_only_udp(server, clip, port):
    with camera(port, clip, udp=True):
        assert_watched(server, clip, f"rtsp://ann:s3cret@127.0.0.1:{port}/door")


def test_a_camera_may_sign_its_own_certificate(server, clip, port, tmp_path):
    pem = tmp_path / "camera.pem"
    make = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=camera -keyout {pem} -out {pem}"
    subprocess.run(make.split(), check=True, capture_output=True)
    with camera(port, clip, certificate=str(pem)):
        assert_watched(server, clip, f"rtsps://ann:s3cret@127.0.0.1:{port}/door")


def test_leaving_a_watch_closes_its_camera_without_a_garbage_collection(server, clip, port):
    def open_now():
        connections = psutil.Process().net_connections()
        readers = [one for one in threading.enumerate() if one.name.startswith("cutline-frame")]
        return [one for one in connections if one.raddr and one.raddr.port == port] + readers

    gc.collect(), gc.disable()
    try:
        with camera(port, clip), cutline.connect(server.url, "tiny") as split:
            for _ in range(3):
                for _ in split.watch(f"rtsp://ann:s3cret@127.0.0.1:{port}/door"):
                    break
            until = time.monotonic() + 10
            while open_now() and time.monotonic() < until:
                time.sleep(0.1)
            assert not open_now()
    finally:
        gc.enable()


@pytest.mark.parametrize("in_stream", [(), (8,), (7, 8)])
def test_parameter_sets_may_be_in_the_description_or_the_stream_or_both(server, tmp_path, in_stream):
    path = write_clip(tmp_path / "clip.h264", 80, tune="zerolatency")
    described, packets = units_in(path)
    sent = [[unit for unit in one if unit[0] & 31 in (1, 5, *in_stream)] for one in packets]
    with (
        camera_of_units(described, sent, 0.05) as address,
        cutline.connect(server.url, "tiny", cut="input", codec="source", fallback=False) as split,
        closing(split.watch(address)) as frames,
    ):
        seen, expected = list(itertools.takewhile(lambda one: one.index < 30, frames)), pictures(path)
    assert [one.image for one in seen] == [expected[one.index] for one in seen]
    assert {one.result.codec for one in seen} == {"source"}
