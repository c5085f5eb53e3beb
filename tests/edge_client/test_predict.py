"""Photos through a real server. The models have random weights."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from torch import nn

import cutline
from cutline.files.inputs import PHOTO
from cutline.server_process import ServerProcess
from cutline.study.links import Scenario, through
from shared.options import Link
from tests import zoo
from tests.clips import scene
from tests.edge_client.gateway import gateway

SOURCE = {"cut": "input", "codec": "source", "device": "cpu"}
SECRET = b"51.5007N 0.1246W"


def saved(kind, orientation=1, mode="RGB", size=(90, 60), **options):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112], exif[0x010E] = orientation, SECRET.decode()
    text.add_text("Comment", SECRET.decode())
    image = Image.open(PHOTO).resize(size).convert(mode)
    image.save(file := io.BytesIO(), kind, exif=exif, comment=SECRET, xmp=SECRET, pnginfo=text, **options)
    return file.getvalue() + SECRET  # as a phone appends a clip


@pytest.fixture(scope="module")
def local(server):
    with cutline.connect(server.url, "tiny", cut="output", device="cpu") as split:
        yield split


def test_every_form_of_a_photo_gives_the_models_own_top(local):
    image = Image.open(PHOTO).convert("RGB")
    scores = zoo.tiny_model()(torch.from_numpy(local.preprocess(PHOTO))).softmax(1)[0].topk(3)
    for photo in (PHOTO, str(PHOTO), PHOTO.read_bytes(), image, np.asarray(image)):
        prediction = local.predict(photo, top=3)
        assert [one.label for one in prediction.top] == [local.labels[index] for index in scores.indices]
        assert [one.score for one in prediction.top] == pytest.approx(scores.values.tolist(), abs=1e-5)
        assert prediction.boxes is None and prediction.image.size == image.size


@pytest.mark.parametrize("own", [None, zoo.tiny_model()], ids=["fetched", "hooks"])
def test_a_file_goes_without_its_metadata_and_gives_the_same_answer(server, local, own):
    files = [saved("JPEG", orientation) for orientation in range(1, 9)]
    files += [
        saved("JPEG", 6, progressive=True),
        saved("JPEG", mode="CMYK"),
        saved("JPEG", mode="L", restart_marker_rows=1),
    ]
    files += [
        saved("PNG", 8),
        saved("PNG", mode="P", transparency=3),
        saved("WEBP", 3),
        saved("WEBP", lossless=True),
    ]
    with (
        gateway(server.port) as front,
        cutline.connect(front.url, "tiny", own, fallback=False, **SOURCE) as split,
    ):
        for file in files:
            result = split.predict(file).result
            assert result.codec == "source" and result.bytes_sent < len(file) + 150
            np.testing.assert_allclose(result.output, local(local.preprocess(file)), atol=1e-5)
    assert not any(SECRET in body for *_, body in front.seen)


def test_what_has_no_source_to_send_goes_as_pixels(server, local):
    with cutline.connect(server.url, "tiny", fallback=False, **SOURCE) as split:
        for photo in (saved("TIFF"), scene(0)):
            result = split.predict(photo).result
            assert result.codec == "pixels"
            np.testing.assert_allclose(result.output, local(local.preprocess(photo)), atol=1e-5)
        assert split.run(zoo.image()).codec == "pixels"


def test_the_planner_sends_a_small_file_and_not_a_large_one(server):
    small, large = saved("JPEG", size=(32, 32), quality=30), saved("JPEG", size=(1200, 900), quality=98)
    with (
        through(server.url, Scenario("slow", Link(bandwidth_mbps=0.5, rtt_ms=2))) as (url, _),
        cutline.connect(url, "tiny", cut="input", device="cpu") as split,
    ):
        assert [split.predict(file).result.codec for file in (small, large) * 2] == ["source", "pixels"] * 2


def test_a_photo_past_the_servers_limit_is_decoded_on_the_device(tiny, local):
    file = saved("JPEG", size=(900, 600), quality=20)
    with (
        ServerProcess(tiny.folder, "--max-body-mb", 1) as server,
        cutline.connect(server.url, "tiny", **SOURCE) as split,
    ):
        result = split.predict(file).result
    assert (result.codec, result.ran_locally) == ("pixels", False)
    np.testing.assert_allclose(result.output, local(local.preprocess(file)), atol=1e-5)


@pytest.mark.parametrize(
    ("photo", "cause"),
    [
        (saved("JPEG")[:-400], "truncated"),
        (b"text", "not a readable photo"),
        ("missing.jpg", "missing.jpg"),
        (np.zeros((1, 3, 32, 32), np.float32), "uint8"),
    ],
)
def test_a_bad_photo_is_named(server, photo, cause):
    with (
        cutline.connect(server.url, "tiny", **SOURCE) as split,
        pytest.raises(cutline.CutlineError, match=cause),
    ):
        split.predict(photo)


class Yolo(nn.Module):
    """It finds the same things in every picture, in the pixels of its 160 x 160 input."""

    def __init__(self, v5):
        super().__init__()
        cells = torch.zeros(525 * (3 if v5 else 1), 4 + 8)
        cells[:, :4] = torch.tensor([20.0, 20, 5, 5])
        for cell, box, label, score in (
            (3, [80, 80, 40, 20], 1, 0.9),
            (4, [81, 80, 40, 20], 1, 0.8),  # the same object
            (9, [80, 80, 40, 20], 2, 0.7),  # another class in the same place
            (50, [150, 45, 40, 20], 1, 0.6),  # it reaches past the photo
            (60, [30, 80, 10, 10], 0, 0.4),
        ):
            cells[cell, :4], cells[cell, 4 + label] = torch.tensor(box), score / (0.95 if v5 else 1)
        self.v5 = v5
        self.register_buffer(
            "cells",
            torch.cat([cells[:, :4], torch.full([len(cells), 1], 0.95), cells[:, 4:]], 1) if v5 else cells.T,
        )

    def forward(self, x):
        return self.cells + 0 * x.mean((1, 2, 3))[:, None, None], [x.mean((2, 3))]


@pytest.mark.parametrize("v5", [True, False], ids=["v5", "v8"])
def test_yolos_grid_becomes_boxes_in_the_photo(tmp_path, v5):
    example, labels = (torch.rand(1, 3, 160, 160),), list("abcdefgh")
    bundle = cutline.prepare(Yolo(v5), example, tmp_path / "yolo", preprocess={"size": 160}, labels=labels)
    with ServerProcess(bundle.folder) as server:
        for options in (SOURCE, {"cut": "output"}):
            with cutline.connect(server.url, "yolo", **options) as split:
                padded = split.preprocess(photo := saved("JPEG", size=(640, 320)))
                assert (padded[..., :40, :] == np.float32(114) / 255).all() and padded[..., 40, :].std() > 0
                prediction = split.predict(photo)
                assert [(one.label, round(one.score, 3), one.box) for one in prediction.boxes] == [
                    ("b", 0.9, [240, 120, 400, 200]),
                    ("c", 0.7, [240, 120, 400, 200]),
                    ("b", 0.6, [520, 0, 640, 60]),
                ]
                assert len(split.predict(photo, min_score=0.3).boxes) == 4
                assert split.predict(photo, classes="b").boxes == prediction.boxes[::2]
                assert [one.boxes for one in split.watch([photo], classes=["a"])] == [[]]
                np.testing.assert_allclose(prediction.result.output[0][0], Yolo(v5).cells)


def test_a_segmenters_masks_come_back_in_place_of_its_scores(tmp_path):
    model, example = nn.Conv2d(3, 5, 1).eval(), (torch.rand(1, 3, 64, 64),)
    bundle = cutline.prepare(
        model,
        example,
        tmp_path / "parts",
        preprocess={"size": 64, "std": 0.1, "mean": 0.5},
        task="segmentation",
    )
    with ServerProcess(bundle.folder) as server, cutline.connect(server.url, "parts", **SOURCE) as split:
        classes = model(torch.from_numpy(split.preprocess(PHOTO))).argmax(1)[0].numpy()
        segments = split.predict(PHOTO).segments
        assert split.predict(PHOTO, classes=[segments[1].index]).segments == [segments[1]]
    assert {one.index for one in segments} == set(classes.flat) and len(segments) > 1
    assert all((one.mask == (classes == one.index)).all() for one in segments)
