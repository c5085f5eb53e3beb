"""Several sources in one `watch`, through a real server. The models have random weights, and the clips are made up."""

import itertools
import json
import re
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import cutline
from benchmarks.faults import FaultyLink
from cutline.files.inputs import PHOTO
from dag.bundle.manifest import Meaning
from edge_client.media.sources import Frames
from edge_client.media.wanted import Wanted
from edge_client.stream import Feed, Stream, Superseded
from tests import zoo
from tests.clips import pictures, scene, write_clip
from tests.edge_client.rtsp import camera_of_units, units_in
from tests.zoo import eventually


@pytest.fixture(scope="module")
def split(server):
    with cutline.connect(server.url, "tiny", cut="input", codec="source", fallback=False) as connected:
        yield connected


@pytest.fixture(scope="module")
def units(tmp_path_factory):
    described, frames = units_in(
        write_clip(tmp_path_factory.mktemp("units") / "a.h264", 20, tune="zerolatency")
    )
    return described, frames * 100


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def frame_threads():
    return [one for one in threading.enumerate() if one.name.startswith("cutline-frame")]


def test_many_files_each_get_their_own_answers_in_order_and_send_each_packet_once(split, tmp_path):
    paths = {f"aisle {at}": write_clip(tmp_path / f"{at}.mp4", 6, first=9 * at, bf="0") for at in range(16)}
    predictions = list(split.watch(paths))
    for name, path in paths.items():
        own = [one for one in predictions if one.source == name]
        assert [(one.index, one.captured_at) for one in own] == [(index, None) for index in range(6)]
        np.testing.assert_allclose(
            own[-1].result.output, split(split.preprocess(pictures(path)[-1])), atol=1e-5
        )
        assert sum(one.result.bytes_sent for one in own) < path.stat().st_size + 6 * 200


def test_files_and_lists_beside_a_camera_lose_no_frame_and_fps_thins_each(split, units, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", 20)
    with camera_of_units(*units, 0.1) as address:
        started, seen = time.time(), {"door": [], "clip": []}
        with closing(split.watch({"door": address, "clip": clip}, fps=5)) as frames:
            while len(seen["door"]) < 5 or len(seen["clip"]) < 10:
                seen[(one := next(frames)).source].append(one)
        with closing(split.watch({"door": address, "list": map(scene, range(30))})) as frames:
            listed = itertools.islice((one.index for one in frames if one.source == "list"), 30)
            assert list(listed) == list(range(30))
    assert [one.index for one in seen["clip"]] == list(range(0, 20, 2))
    assert len({int(one.time_s * 5 + 1e-3) for one in seen["door"]}) >= len(seen["door"]) - 1
    times = [started, *(one.captured_at for one in seen["door"]), time.time()]
    assert times == sorted(times)


def test_a_camera_that_is_down_at_the_start_is_logged_once_and_holds_up_no_other(
    split, units, port, warnings
):
    with (
        camera_of_units(*units) as door,
        socket.create_server(("127.0.0.1", 0)) as silent,
        closing(
            split.watch(
                {
                    "mute": f"rtsp://127.0.0.1:{silent.getsockname()[1]}/live",
                    "till": f"rtsp://ann:s3cret@127.0.0.1:{port}/s3cret?key=s3cret",
                    "door": door,
                }
            )
        ) as frames,
    ):
        assert {one.source for one in itertools.islice(frames, 40)} == {"door"}
        with camera_of_units(*units, port=port):
            next(one for one in frames if one.source == "till")
    till = f"till (rtsp://127.0.0.1:{port})"
    assert [line for line in warnings if "till" in line] == [
        f"Cannot open {till} as a video: Connection refused. It will be tried again.",
        f"{till} is back.",
    ]
    eventually(lambda: not frame_threads())


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_a_lone_camera_that_is_down_is_waited_for_until_the_split_is_closed(server, port, warnings, scheme):
    with ThreadPoolExecutor(1) as pool:
        with cutline.connect(server.url, "tiny", cut="output") as split:
            watching = pool.submit(list, split.watch(f" {scheme}://ann:s3cret@127.0.0.1:{port}/door"))
            eventually(lambda: warnings or watching.done())
        assert watching.result(30) == []
    assert "tried again" in warnings[0] and "s3cret" not in warnings[0]
    eventually(lambda: not frame_threads())


def test_a_camera_that_opens_and_sends_nothing_is_down_and_is_logged_once(units, warnings):
    opened = []
    with (
        camera_of_units(units[0], [], on_play=lambda: opened.append(1)) as dead,
        ThreadPoolExecutor(1) as pool,
    ):
        feed = Frames(dead, None)
        reading = pool.submit(list, feed)
        eventually(lambda: len(opened) > 3)
        is_down = feed.is_down
        feed.stopped.set()
        assert reading.result(30) == [] and is_down and len(warnings) == 1


@pytest.mark.parametrize(("status", "is_fatal"), [(404, False), (401, True)])
def test_only_a_wrong_password_ends_the_wait_for_a_booting_camera(port, warnings, status, is_fatal):
    class Refuser(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    feed = Frames(f"http://127.0.0.1:{port}/door", None)
    with ThreadPoolExecutor(2) as pool:
        reading = pool.submit(list, feed)
        eventually(lambda: warnings)
        with HTTPServer(("127.0.0.1", port), Refuser) as booting:
            pool.submit(booting.serve_forever, 0.02)
            eventually(lambda: reading.done() or len(warnings) > 1)
            feed.stopped.set()
            booting.shutdown()
        assert isinstance(reading.exception(30), cutline.CutlineError) == is_fatal


def endless(name, pause_s):
    for index in itertools.count():
        time.sleep(pause_s)
        yield name, index


def test_a_free_place_goes_to_the_feed_that_has_waited_longest_with_its_newest_frame():
    newest, reading = dict.fromkeys("abcd", -1), threading.Condition()

    def camera(name, pause_s):
        for frame in endless(name, pause_s):
            yield frame
            with reading:
                newest[name] = frame[1]
                reading.notify_all()

    def run(frame, slot):
        with reading:
            before = dict(newest)
            reading.wait_for(lambda: all(newest[name] > before[name] + 1 for name in newest))
        return frame, dict(newest)

    feeds = [Feed(camera(name, 0.0002 if name == "a" else 0.002), is_live=True) for name in newest]
    with closing(Stream(feeds, run, lambda _: 1).answers()) as answers:
        seen = list(itertools.islice(answers, 24))
    names = [name for (name, _), _ in seen]
    assert sorted(names[:4]) == list("abcd") and names == names[:4] * 6
    assert all(index >= then[name] for (_, then), ((name, index), _) in itertools.pairwise(seen))


def test_a_live_frame_is_picked_only_once_the_device_is_free_for_it():
    def run(frame, slot):
        before = len(made)
        eventually(lambda: len(made) > before + 3)
        return frame, len(made) - 2

    made = []
    camera = Feed((made.append(index) or index for _, index in endless("a", 0.001)), is_live=True)
    with closing(Stream([camera], run, lambda _: 3).answers()) as answers:
        seen = list(itertools.islice(answers, 8))
    assert sum(index >= newest for (_, newest), (index, _) in itertools.pairwise(seen)) >= 5


def test_a_slow_caller_starves_no_feed(monkeypatch):
    def run(frame, slot):
        slot.release()
        time.sleep(0.01 * (frame[0] == "a"))  # so its answer is never the first to be ready
        return frame[0]

    monkeypatch.setattr("edge_client.stream._STALE_S", 0.015)
    feeds, counts = [Feed(endless(name, 0.002), is_live=True) for name in "abcd"], Counter()
    with closing(Stream(feeds, run, lambda _: 3).answers()) as answers:
        for name in itertools.islice(answers, 24):
            counts[name] += 1
            time.sleep(0.04)
    assert min(counts[name] for name in "abcd") >= 3


def test_feeds_whose_every_request_fails_still_get_answers():
    def run(frame, slot):
        slot.release()
        time.sleep(0.01)
        if slot.is_superseded():
            skipped.append(frame)
            raise Superseded
        return frame[0]

    feeds, skipped = [Feed(endless(name, 0.001), is_live=True) for name in "abcd"], []
    with closing(Stream(feeds, run, lambda _: 6).answers()) as answers:
        assert set(itertools.islice(answers, 40)) == set("abcd") and skipped


def test_a_live_frame_that_the_link_lost_gives_way_to_a_newer_one(server):
    frames = (zoo.image(index) for _, index in endless("a", 0.005))
    with (
        FaultyLink(server.port) as link,
        cutline.connect(link.url, "tiny", cut="block", codec="raw", deadline_ms=1000) as split,
        closing(split.stream(frames, latest=True, results=True)) as results,
    ):
        next(one for one in results if not one.ran_locally)
        link.mode = "black_hole"
        first = next(one for one in results if one.ran_locally)
    assert first.fallback and not first.bytes_sent
    zoo.assert_same(first.output, zoo.tiny_model()(zoo.image(first.index)))


def test_a_classifier_ranks_only_the_wanted_classes_with_their_own_scores(split):
    every = split.predict(PHOTO, top=10).top
    worst, middle = every[-1], every[4]
    assert split.predict(PHOTO, classes=[worst.label, np.int64(middle.index)]).top == [middle, worst]
    assert [one.top for one in split.watch([PHOTO], top=1, classes={worst.index, middle.index})] == [[middle]]


@pytest.mark.parametrize(
    ("classes", "cause"),
    [
        ([zoo.LABELS[3] + "e"], re.escape(f"Did you mean {zoo.LABELS[3]!r}")),
        ([10], "from 0 to 9"),
        (-1, "from 0 to 9"),
        ([], "one or more"),
        ([1.5], "names or indices"),
    ],
)
def test_an_unknown_class_is_an_error_before_any_frame(split, port, classes, cause):
    with pytest.raises(cutline.CutlineError, match=cause):
        next(split.watch(f"rtsp://127.0.0.1:{port}/door", classes=classes))


def test_a_name_stands_for_every_class_that_has_it_and_needs_a_task_with_classes():
    meaning = Meaning(task="classification", labels=["crane", "0", "crane"])
    assert [Wanted.of(5, 0.5, one).indices(meaning) for one in ("crane", "0", "2", 0)] == [
        {0, 2},
        {1},
        {2},
        {0},
    ]
    for other, cause in ((Meaning(task="embedding"), "no classes"), (Meaning(task="detection"), "no names")):
        with pytest.raises(cutline.CutlineError, match=cause):
            Wanted.of(5, 0.5, "crane").indices(other)


def test_as_json_is_the_line_of_infer(split, server, cli, tmp_path):
    clip, labels = write_clip(tmp_path / "clip.mp4", 2), zoo.LABELS[1:3]
    options = "--cut", "input", "--codec", "source", "--no-fallback", "--classes", f"{labels[0]}, 2", "--json"
    printed = cli("infer", clip, PHOTO, "--server", server.url, "--model", "tiny", *options).stdout
    ours = [
        one.as_json() for one in (*split.watch(clip, classes=labels), split.predict(PHOTO, classes=labels))
    ]
    unsteady = {"latency_ms": 0, "bytes_sent": 0}
    assert [json.loads(line) | unsteady for line in printed.splitlines()] == [one | unsteady for one in ours]
    assert [(one["source"], one.get("index"), one.get("time_s")) for one in ours] == [
        (str(clip), 0, 0),
        (str(clip), 1, 0.1),
        (str(PHOTO), None, None),
    ]


def test_a_fastapi_route_may_return_a_prediction(split, tmp_path):
    (prediction,), app = split.watch({"door": write_clip(tmp_path / "clip.mp4", 1)}), FastAPI()

    @app.get("/typed")
    def typed() -> cutline.Prediction:
        return prediction

    app.get("/plain")(lambda: prediction)
    app.get("/nested")(lambda: {"latest": [prediction]})
    client, line = TestClient(app), prediction.as_json()
    assert client.get("/typed").json() == client.get("/plain").json() == line
    assert client.get("/nested").json() == {"latest": [line]} and client.get("/openapi.json").is_success
