import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import cutline
from cutline.calibration.agreement import BoxTally
from cutline.files.pictures import drawn
from cutline.models.sources import load_model
from cutline.server_process import ServerProcess
from dag.bundle.manifest import Manifest, Meaning
from dag.tasks.answers import View, read_answer
from shared.media.photos import preprocessed
from shared.media.preprocess import Preprocess

PETS = Meaning(task="detection", output="0.scores", labels=["background", "cat", "dog"])
QUERIES = PETS.model_copy(update={"output": "logits", "scoring": "sigmoid"})
PIXELS = PETS.model_copy(update={"task": "segmentation", "output": "out", "scoring": "softmax"})


def listed(*rows, **more):
    """A torchvision detector's result, from rows of a class, a score and a box."""
    table = np.array(rows, float).reshape(-1, 6)
    return [{"labels": table[:, 0], "scores": table[:, 1], "boxes": table[:, 2:], **more}]


@pytest.mark.parametrize(
    "fields",
    [{"size": (40, 80)}, {"size": (50, 50), "resize": 60}, {"size": (60, 60), "aspect": {"longest": 70}}],
)
def test_a_box_is_given_where_the_thing_is_in_the_photo(fields):
    photo, preprocess = Image.new("RGB", (300, 200)), Preprocess(**fields)
    photo.paste("white", (100, 50, 200, 125))
    rows, columns = np.nonzero(preprocessed(preprocess, photo)[0, 0] > 0.5)
    output = listed(
        [1, 0.4, 0, 0, 1, 1], [2, 0.9, columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    )
    (found,) = read_answer(output, PETS, View.of(200, 300, preprocess)).as_json()["boxes"]
    assert (found["label"], found["box"]) == ("dog", pytest.approx([100, 50, 200, 125], abs=2.6))


def test_a_detector_without_a_class_for_no_object_scores_each_class_alone():
    output = {"logits": np.array([[[-9.0, 1, 2], [-9, -8, -9]]]), "pred_boxes": np.full((1, 2, 4), 0.5)}
    boxes = read_answer(output, QUERIES, View.of(40, 80, None)).as_json()["boxes"]
    assert [(one["label"], round(one["score"], 2), one["box"]) for one in boxes] == [
        ("dog", 0.88, [20, 10, 60, 30]),
        ("cat", 0.73, [20, 10, 60, 30]),
    ]


def test_masks_are_drawn_where_they_are():
    photo, view, mask = (
        Image.new("RGB", (400, 200)),
        View.of(200, 400, Preprocess(size=(4, 4))),
        np.zeros((4, 4)),
    )
    mask[2:, 2:] = 1
    segmented = {"out": np.stack([1 - mask, mask * 0, mask])[None]}
    assert read_answer(segmented, PIXELS).as_json()["segments"][1] == {"label": "dog", "share": 0.25}
    for output, meaning in (
        (segmented, PIXELS),
        (listed([2, 0.9, 2, 2, 4, 4], masks=mask[None, None]), PETS),
    ):
        picture = drawn(photo, read_answer(output, meaning, view), view)
        assert any(picture.getpixel((300, 150))) and not any(picture.getpixel((100, 150)))


def test_torchvisions_detectors_get_the_photo_itself_unless_it_is_too_large():
    preprocess = load_model(
        "torchvision:fasterrcnn_mobilenet_v3_large_320_fpn", random_weights=True
    ).preprocess
    assert [preprocess.resized(*size) for size in ((200, 300), (3000, 4000), (4000, 1000))] == [
        (200, 300),
        (320, 426),
        (640, 160),
    ]


class Spotter(nn.Module):
    """A detector of torchvision's kind, which finds the bright pixels. Its branch makes it a replayed model."""

    def __init__(self):
        super().__init__()
        self.level = nn.Threshold(0.5, 0)

    def forward(self, images):
        found = self.level(images[0][0]).nonzero().flip(1).float()
        box = torch.cat([found.amin(0), found.amax(0) + 1]) if found.sum() > 0 else torch.zeros(4)
        return [
            {
                "boxes": box[None],
                "scores": torch.ones(1),
                "labels": torch.ones(1, dtype=torch.long),
                "all": found,
            }
        ]


def test_a_replayed_detector_from_the_command_line(cli, tmp_path):
    preprocess, outputs = {"size": 20, "aspect": {"longest": 40}}, ["boxes", "scores", "labels"]
    example = ([torch.rand(3, 20, 30)],)
    bundle = cutline.prepare(
        Spotter(), example, tmp_path / "spotter", preprocess=preprocess, labels=PETS.labels, outputs=outputs
    )
    assert "aspect" not in json.loads(bundle.manifest_bytes)
    assert Manifest.model_validate_json(bundle.manifest_bytes).preprocess.aspect.longest == 40
    photo = Image.new("RGB", (100, 200))
    photo.paste("white", (10, 50, 60, 150))
    photo.save(tmp_path / "cat.png")
    with ServerProcess(bundle.folder, "--trust-code") as server:
        command = "infer", tmp_path / "cat.png", "--server", server.url, "--model", "spotter"
        line = json.loads(cli(*command, "--json", "--out", tmp_path / "cat.npz").stdout)
        assert "holds the inputs" in cli(*command, "--draw", tmp_path).stderr
    assert line["boxes"] == [{"label": "cat", "score": 1, "box": [10, 50, 60, 150]}]
    assert sorted(np.load(line["out"])) == ["0.boxes", "0.labels", "0.scores"]


def test_a_model_of_one_size_gets_its_photos_stretched(tmp_path):
    class Fixed(nn.Module):
        def forward(self, x):
            return x + torch.ones(20, 30)

    preprocess = {"size": 20, "aspect": {"longest": 40}}
    bundle = cutline.prepare(Fixed(), (torch.rand(1, 3, 20, 30),), tmp_path / "fixed", preprocess=preprocess)
    assert bundle.manifest.preprocess.resized(500, 100) == (20, 30)


def test_agreement_counts_lost_new_moved_and_renamed_boxes():
    cat, dog = [1, 0.9, 0, 0, 10, 10], [2, 0.9, 20, 20, 30, 30]

    def estimate(*pairs):
        tally = BoxTally(PETS)
        for exact, lossy in pairs:
            tally.add(listed(*exact), listed(*lossy))
        return tally.estimate()

    assert estimate(([cat, dog], [[2, 0.6, 20, 20, 30, 31], cat, [1, 0.4, 5, 5, 9, 9]])).observed == 1
    for lossy in ([cat, [1, *dog[1:]]], [cat, [2, 0.9, 24, 20, 34, 30]], [cat, cat]):
        assert estimate(([cat, dog], lossy)).observed == 0.5
    assert estimate(([cat], []), ([], [dog]), ([cat], [cat])).observed == 0.5
    assert estimate(*[([cat], [cat])] * 9, *[([], [])] * 90).low == pytest.approx(0.9)
    assert estimate(([], [])).low == 0
