"""Cameras and files behind an http address on loopback, and local cameras. The model has random weights."""

import io
import itertools
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from PIL import Image

import cutline
from edge_client.media.sources import Frames
from tests.clips import pictures, scene, write_clip


@pytest.fixture(scope="module")
def split(server):
    with cutline.connect(server.url, "tiny", cut="input", codec="source", fallback=False) as split:
        yield split


@contextmanager
def serving(parts, pause_s=0.0, **headers):
    """Sends the parts at an even pace."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            started = time.monotonic()
            with suppress(OSError):
                for count, part in enumerate(parts):
                    time.sleep(max(started + count * pause_s - time.monotonic(), 0))
                    self.wfile.write(part)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/video"
        finally:
            server.shutdown()


def test_an_mjpeg_camera_is_timed_by_when_its_frames_come():
    def part(index):
        Image.fromarray(scene(index)).save(file := io.BytesIO(), "JPEG")
        head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % file.tell()
        return head + file.getvalue() + b"\r\n"

    kind = "multipart/x-mixed-replace; boundary=frame"
    with serving([part(index) for index in range(200)], 0.2, Content_Type=kind) as address:
        seen = list(itertools.islice(Frames(address, fps=5), 12))
    assert seen[-1].place.number < 24  # by FFmpeg's made-up clock it would be 55


@pytest.mark.parametrize("has_length", [True, False])
def test_a_recording_without_a_duration_is_answered_whole_and_once(split, tmp_path, has_length):
    whole, recording = write_clip(tmp_path / "whole.webm", codec="libvpx-vp9"), tmp_path / "recording.webm"
    with av.open(str(whole)) as source, av.open(str(recording), "w", options={"live": "1"}) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda one: one.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    data = recording.read_bytes()
    with serving([data], **({"Content_Length": len(data)} if has_length else {})) as address:
        predictions = list(itertools.islice(split.watch(address), 31))
    assert [one.image for one in predictions] == pictures(whole)


def as_sent(*clips):
    """Their transport streams, in a part for each frame."""
    parts = []
    for clip in clips:
        with av.open(str(clip)) as container:
            starts = [0, *[one.pos for one in container.demux() if one.size][1:]]
        data = clip.read_bytes()
        parts += [data[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    return parts


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_plain_camera_is_not_decoded_until_it_stops_being_plain(tmp_path, codec):
    plain = write_clip(tmp_path / "plain.ts", 45, codec, tune="zerolatency")
    reordered = write_clip(tmp_path / "reordered.ts", 40, codec, first=45)
    with serving(as_sent(plain, reordered), 0.03) as address, closing(iter(Frames(address, None))) as frames:
        seen = list(itertools.islice(frames, 70))
    assert [one._decoded is None for one in seen] == [False] + [True] * 44 + [False] * 25
    assert [one.image() for one in seen] == (pictures(plain) + pictures(reordered))[:70]


def test_infer_runs_cameras_side_by_side_whose_addresses_look_like_files(server, cli, tmp_path, monkeypatch):
    def until_both(report, name, prediction, saved):
        seen.add(name)
        if len(seen) == 2 or prediction.index > 100:
            raise KeyboardInterrupt

    seen, parts = set(), as_sent(write_clip(tmp_path / "plain.ts", 200, tune="zerolatency"))
    monkeypatch.setattr("cutline.cli.report.Report._print", until_both)
    with serving(parts, 0.03) as address:
        cameras = [f"{address}.mp4?src={name}" for name in ("door", "till")]
        cli("infer", *cameras, "--server", server.url, "--model", "tiny", "--cut", "output")
    assert len(seen) == 2


def test_a_camera_whose_frames_are_damaged_says_so_and_goes_on(split, tmp_path, monkeypatch):
    logged, clip = [], write_clip(tmp_path / "plain.ts", 120, tune="zerolatency", qp="5")
    monkeypatch.setattr(
        "edge_client.media.sources.log.warning", lambda text, *args: logged.append(text % args)
    )
    parts = as_sent(clip)
    parts[42] = parts[42][:220] + bytes(60) + parts[42][280:]
    with serving(parts, 0.03) as address, closing(split.watch(address)) as frames:
        later = next(one for one in frames if one.index > 55)
    assert later.image in pictures(clip)
    assert "are being skipped: a part of it is zeros" in logged[0]


class LocalCamera:
    """Stands in for a driver that takes 25 frames a second only, and often has no frame yet."""

    def __init__(self, clip, frames):
        self._file, self._left, self.opened = av.open(str(clip)), frames, []

    def open(self, **arguments):
        self.opened.append(arguments)
        if arguments["options"].get("framerate") != "25":
            raise av.FFmpegError(5, "Input/output error")
        return self

    def demux(self, stream):
        if self._left:
            self._left -= 1
            yield next(self._file.demux(stream))
        raise BlockingIOError

    def __getattr__(self, name):
        return getattr(self._file, name)


def test_a_mac_camera_is_asked_for_a_rate_that_it_has_and_is_timed_out(tmp_path, monkeypatch):
    camera = LocalCamera(clip := write_clip(tmp_path / "clip.avi", 9, "mpeg4"), frames=5)
    expected, logged = pictures(clip)[:5], []
    monkeypatch.setattr("av.open", camera.open)
    monkeypatch.setattr("edge_client.media.container.sys.platform", "darwin")
    monkeypatch.setattr("edge_client.media.container.SILENCE_S", 0.2)
    frames = Frames(0, None)
    monkeypatch.setattr(
        "edge_client.media.sources.log.warning", lambda *args: (logged.append(args[2]), frames.stopped.set())
    )
    np.testing.assert_array_equal([one.image() for one in frames], expected)
    assert logged == ["it was silent for 0.2 s"] and camera.opened[0]["format"] == "avfoundation"
