"""Videos through a real server. The model has random weights, and the clips are made up."""

import itertools
import shutil
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import av
import httpx
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import cutline
from cutline.server_process import ServerProcess
from cutline.study.links import Scenario, through
from shared.options import LINKS, Link
from tests import zoo
from tests.clips import pictures, scene, write_clip
from tests.edge_client.gateway import gateway
from tests.edge_client.links import canned

SOURCE = {"cut": "input", "codec": "source", "device": "cpu"}


@pytest.fixture(scope="module")
def local(server):
    with cutline.connect(server.url, "tiny", cut="output", device="cpu") as split:
        yield split


@pytest.fixture(scope="module")
def remote(server):
    with cutline.connect(server.url, "tiny", fallback=False, **SOURCE) as split:
        yield split


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "clip.mp4", 60, g="25", sc_threshold="0")


def assert_answers(predictions, expected, local):
    assert len(predictions) == len(expected)
    for prediction, picture in zip(predictions, expected, strict=True):
        np.testing.assert_allclose(prediction.result.output, local(local.preprocess(picture)), atol=1e-5)


def assert_pictures(predictions, expected):
    assert [one.image.tobytes() for one in predictions] == [one.tobytes() for one in expected]


@pytest.mark.parametrize(
    ("name", "codec", "options", "sent"),
    [
        ("b-frames.mp4", "libx264", {"x264-params": "b-adapt=0:bframes=3"}, True),
        ("open-gop.mkv", "libx264", {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}, True),
        ("camera.ts", "libx264", {"tune": "zerolatency"}, True),
        ("all-keyframes.mov", "libx264", {"g": "1"}, True),
        ("raw.h264", "libx264", {"bf": "0"}, True),
        ("hevc.mp4", "libx265", {}, True),
        ("vp9.webm", "libvpx-vp9", {}, True),
        ("unordered.avi", "libx264", {}, True),
        ("mpeg4.mp4", "mpeg4", {}, False),
        ("interlaced.mp4", "libx264", {"flags": "+ildct"}, False),
    ],
)
def test_both_ends_see_the_pictures_that_any_decoder_gives(
    remote, local, tmp_path, name, codec, options, sent
):
    expected = pictures(path := write_clip(tmp_path / name, 35, codec, **options))
    for split in (remote, local):
        predictions = list(split.watch(path))
        assert [one.index for one in predictions] == list(range(35))
        assert_answers(predictions, expected, local)
        assert {one.result.codec == "source" for one in predictions} == {sent and split is remote}
    assert_pictures(predictions[::-1], expected[::-1])
    assert_answers(
        list(remote.watch(path, fps=0.9)), [expected[one.index] for one in local.watch(path, fps=0.9)], local
    )


def test_times_are_the_videos_own_and_fps_thins_by_them(remote, local, tmp_path):
    times = [0, 0.1, 0.15, 0.5, 0.55, 0.6, 2.0, 2.04, 2.3, 2.5]
    path = write_clip(tmp_path / "uneven.mp4", len(times), times=times)
    assert [one.time_s for one in remote.watch(path)] == pytest.approx(times)
    thinned = list(remote.watch(path, fps=2))
    assert [one.index for one in thinned] == [0, 3, 6, 9]
    assert_answers(thinned, pictures(path)[::3], local)


@pytest.mark.parametrize(("degrees", "mirror"), list(itertools.product((0, 90, 180, 270), (False, True))))
def test_a_turned_video_is_answered_upright(remote, local, tmp_path, degrees, mirror):
    path = write_clip(tmp_path / "turned.mp4", 3, turn=(degrees, mirror))
    expected = [one.rotate(degrees, expand=True) for one in pictures(path)]
    expected = [one.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirror else one for one in expected]
    assert_answers(predictions := list(remote.watch(path)), expected, local)
    assert_pictures(predictions, expected)


def test_a_video_may_change_its_size_and_set_its_clock_back(remote, local, tmp_path):
    parts = [
        write_clip(tmp_path / f"{side}.ts", 15, draw=partial(scene, height=side), first=side)
        for side in (48, 80)
    ]
    (joined := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    predictions = list(remote.watch(joined))
    assert_answers(predictions, [picture for part in parts for picture in pictures(part)], local)
    assert [one.view.photo[0] for one in predictions] == [48] * 15 + [80] * 15
    assert [one.time_s for one in predictions] == sorted(one.time_s for one in predictions)


@pytest.mark.parametrize("harm", ["cut off", "cut between packets", "damaged"])
def test_a_harmed_video_gives_right_answers_and_then_a_clear_error(remote, local, clip, tmp_path, harm):
    with av.open(str(clip)) as container:
        packet = list(container.demux(video=0))[25]
    data, middle = clip.read_bytes(), packet.pos + packet.size // 2
    harmed = {"cut off": data[:middle], "cut between packets": data[: packet.pos]}
    (path := tmp_path / "harmed.mp4").write_bytes(
        harmed.get(harm, data[:middle] + bytes(60) + data[middle + 60 :])
    )
    for split in (remote, local):
        predictions = []
        with pytest.raises(cutline.CutlineError, match=r"harmed.mp4.*(cut off|damaged)"):
            predictions.extend(split.watch(path))
        assert 20 <= len(predictions) <= 25
        assert_answers(predictions, pictures(clip)[: len(predictions)], local)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("missing.mp4", {}, "missing.mp4 as a video: No such file"),
        (__file__, {}, "as a video"),
        ("http://ann:s3cret@127.0.0.1:1/s3cret.mp4?key=s3cret", {}, "open http://127.0.0.1:1 as a video"),
        ("rtps://ann:s3cret@127.0.0.1:1/door", {}, "Protocol not found"),
        ("rtsp://ann:s3cret@127.0.0.1:99999/door", {}, "malformed"),
        ("rtsp://ann:s3cret/door", {}, "malformed"),
        ("rtsp:///door", {}, "malformed"),
        ({}, {}, "1 to 64 sources"),
        (dict.fromkeys(map(str, range(65)), "clip.mp4"), {}, "1 to 64 sources"),
        ({"rtsp://ann:s3cret@127.0.0.1:1/door": "clip.mp4"}, {}, "no password"),
        ({"door": "missing.mp4"}, {}, r"door \(missing.mp4\) as a video: No such file"),
        ({"door": None}, {}, "not a NoneType"),
        (scene(0), {}, "one picture"),
        (1.5, {}, "not a float"),
        ([scene(0)], {"fps": 2}, "no times"),
        ("clip.mp4", {"fps": 0}, "above zero"),
    ],
)
def test_what_cannot_be_watched_is_named(local, source, options, cause):
    with pytest.raises(cutline.CutlineError, match=cause) as raised:
        next(local.watch(source, **options))
    assert "s3cret" not in f"{raised.value} {raised.value.__context__}"


def test_an_iterable_may_reuse_its_buffer(local):
    def camera(buffer):
        for index in range(20):
            buffer[:] = scene(index)
            yield buffer

    predictions = list(local.watch(camera(scene(0))))
    assert [one.index for one in predictions] == list(range(20)) and predictions[0].time_s == 0
    assert_answers(predictions, list(map(scene, range(20))), local)


def test_each_packet_is_sent_once_and_no_metadata_with_it(server, clip):
    assert b"x264" in clip.read_bytes()  # the encoder's settings, in a unit of the first packet
    with gateway(server.port) as front, cutline.connect(front.url, "tiny", fallback=False, **SOURCE) as split:
        sent_bytes = sum(one.result.bytes_sent for one in split.watch(clip))
    assert sent_bytes < clip.stat().st_size + 60 * 200
    assert not any(b"x264" in body for *_, body in front.seen)


def test_keep_input_sends_no_source(server, clip):
    with cutline.connect(server.url, "tiny", keep_input=True, fallback=False) as split:
        assert {one.result.cut == "input" for one in split.watch(clip, fps=1)} == {False}
    with pytest.raises(cutline.CutlineError, match="keep_input"):
        cutline.connect(server.url, "tiny", keep_input=True, **SOURCE)


def test_the_device_answers_while_the_link_is_dead_and_the_server_after(link, local, clip):
    predictions = []
    with cutline.connect(link.url, "tiny", **SOURCE) as split:
        for prediction in split.watch(clip):
            link.canned = canned(503) if 5 <= prediction.index < 20 else None
            time.sleep(0.1 * (prediction.index >= 20 and prediction.result.ran_locally))
            predictions.append(prediction)
    assert_answers(predictions, pictures(clip), local)
    assert any(one.result.fallback for one in predictions) and not predictions[-1].result.ran_locally


def test_a_stream_goes_on_behind_a_balancer_and_after_a_rollout(server, tiny, local, clip):
    with ServerProcess(tiny.folder) as other, gateway(server.port) as front:
        ports = itertools.cycle([server.port] * 5 + [other.port] * 2)
        front.behave = lambda visit: visit.relay(port=next(ports))
        with cutline.connect(front.url, "tiny", fallback=False, **SOURCE) as split:
            assert_answers(list(split.watch(clip)), pictures(clip), local)


def test_cameras_that_share_a_client_each_get_their_own_answers(remote, local, tmp_path):
    paths = [write_clip(tmp_path / f"{number}.mp4", 12, first=20 * number) for number in range(6)]
    with ThreadPoolExecutor(len(paths)) as pool:
        for path, predictions in zip(
            paths, pool.map(lambda path: list(remote.watch(path)), paths), strict=True
        ):
            assert_answers(predictions, pictures(path), local)


def test_keyframes_that_are_too_far_apart_leave_the_decoding_to_the_device(remote, local, clip, monkeypatch):
    monkeypatch.setattr("edge_client.media.packets.MAX_PACKETS", 8)
    predictions = list(remote.watch(clip))
    assert_answers(predictions, pictures(clip), local)
    assert [predictions[index].result.codec for index in (0, -1)] == ["source", "pixels"]


def room(index):
    """Nothing moves, until a dot of 3 by 3 pixels appears at frame 40, and a corner starts to creep brighter at 60."""
    picture = scene(0) // 2
    picture[20:23, 30:33] += np.uint8(120 * (index >= 40))
    picture[:8, :8] += np.uint8(2 * max(index - 60, 0))
    return picture


def test_still_frames_reuse_an_answer_only_with_min_agreement_and_only_for_a_while(server, local, tmp_path):
    path = write_clip(tmp_path / "room.mp4", 90, draw=room, g="100", qp="5")
    assert not any(one.reused for one in local.watch(path))
    with cutline.connect(server.url, "tiny", min_agreement=0.99, **SOURCE) as split:
        predictions = list(split.watch(path))
    run = [one.index for one in predictions if not one.reused]
    assert [one.index for one in predictions] == list(range(90)) and len(run) < 40
    assert 40 in run and max(np.diff(run)) <= 20
    # The corner gains 2 levels a frame. It may gain 12, and a quarter of its contrast, which stays under 48.
    assert max(np.diff([index for index in run if index >= 60])) <= 12
    assert [one.top[0].index for one in predictions] == [one.top[0].index for one in local.watch(path)]
    assert not any(one.result.bytes_sent for one in predictions if one.reused)
    assert_pictures(predictions, pictures(path))


def test_an_edge_that_trembles_is_still_and_a_faint_patch_is_not(server):
    def wall(index):
        picture = np.full((48, 64, 3), 60, np.uint8)
        picture[:, 32 + index % 2 :] = 180
        picture[8:12, 8:12] += np.uint8(16 * (index >= 30))
        return picture

    with cutline.connect(server.url, "tiny", min_agreement=0.99, cut="output") as split:
        run = [one.index for one in split.watch(map(wall, range(40))) if not one.reused]
    assert 30 in run and len(run) < 20


@pytest.fixture(scope="module")
def blueness(tmp_path_factory):
    """A model whose class is whether a picture's blue is over 104 of 255."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)).eval()
    model[2].weight.data = torch.tensor([[0, 0, -255.0], [0, 0, 255.0]])
    model[2].bias.data = torch.tensor([104.0, -104.0])
    out, preprocess = (
        tmp_path_factory.mktemp("bundles") / "blue",
        {"size": 32, "mean": [0] * 3, "std": [1] * 3},
    )
    bundle = cutline.prepare(
        model, (torch.rand(1, 3, 32, 32),), out, preprocess=preprocess, labels=["grey", "blue"]
    )
    with ServerProcess(bundle.folder) as process:
        yield process


@pytest.mark.parametrize("levels", [25, 9])
def test_a_wall_that_turns_a_little_bluer_for_a_moment_is_seen(blueness, tmp_path, levels):
    def wall(index):
        return np.full((48, 64, 3), (100, 100, 100 + levels * (index % 40 >= 34)), np.uint8)

    path = write_clip(tmp_path / "wall.mp4", 200, draw=wall, qp="0")
    with cutline.connect(blueness.url, "blue", min_agreement=0.99, cut="output") as split:
        predictions = list(split.watch(path))
    assert [one.top[0].index for one in predictions] == [index % 40 >= 34 for index in range(200)]
    assert sum(one.reused for one in predictions) > 80


def test_no_answer_of_an_earlier_version_is_reused(tiny, tmp_path):
    shutil.copytree(tiny.folder, folder := tmp_path / "tiny")
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 12)).eval()
    described = {
        "preprocess": tiny.manifest.preprocess.model_dump(),
        "labels": [*zoo.LABELS, "ten", "eleven"],
    }

    def still():
        while True:
            time.sleep(0.01)
            yield scene(0)

    with (
        ServerProcess(folder) as server,
        cutline.connect(server.url, "tiny", min_agreement=0.99, cut="input", fallback=False) as split,
        closing(split.watch(still())) as frames,
    ):
        next(one for one in frames if one.reused)
        newer = cutline.prepare(model, (zoo.image(),), folder, **described)
        httpx.post(f"{server.url}/models/tiny/reload", timeout=60).raise_for_status()
        next(one for one in frames if one.result.version == newer.fingerprint)
        after = list(itertools.islice(frames, 100))
    assert {(one.result.version, one.result.output.size) for one in after[10:]} == {(newer.fingerprint, 12)}
    assert any(one.reused for one in after)


@pytest.mark.parametrize("given", [Path, " {}".format, '"{}"'.format, str])
def test_no_error_shows_a_cameras_password(local, given):
    address = given("rtsp://ann:s3cret@127.0.0.1:1/door")
    for use in (local.predict, local.preprocess, lambda one: local.watch([one])):
        with pytest.raises(cutline.CutlineError, match=r"rtsp://127.0.0.1:1") as raised:
            next(use(address))
        assert "s3cret" not in "".join(traceback.format_exception(raised.value))


def test_a_link_that_a_video_has_filled_is_not_taken_for_dead_and_carries_each_packet_once(server, tmp_path):
    def bursts(index):
        noise = np.random.default_rng(index).integers(0, 256, (96, 128, 3), dtype=np.uint8)
        return noise if 20 <= index < 50 else scene(0, 96, 128)

    path = write_clip(tmp_path / "bursts.mp4", 60, draw=bursts, g="60", bf="0", qp="20", sc_threshold="0")
    with (
        through(server.url, Scenario("wifi", LINKS["wifi"])) as (url, proxy),
        cutline.connect(url, "tiny", **SOURCE) as split,
    ):
        for _ in range(3):
            split.predict(scene(0))
        proxy.reshape(Scenario("slow", Link(bandwidth_mbps=0.6, rtt_ms=100)))
        results = [one.result for one in split.watch(path)]
    assert not any(one.fallback for one in results)
    assert sum(one.bytes_sent for one in results) < path.stat().st_size + 60 * 450
