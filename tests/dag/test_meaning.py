"""What a bundle says of its answer. All weights are random."""

import json

import httpx
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision.models import detection

import cutline
from cutline.server_process import ServerProcess
from dag.bundle.reader import Bundle
from dag.bundle.succession import check_successor
from dag.pytorch.meaning import meaning_of
from dag.tasks.answers import View, read_answer
from shared.errors import BadInput, BadOption
from tests import zoo

X = zoo.image(height=8, width=8)
ABC = ["a", "b", "c"]


class Ends(nn.Module):
    def __init__(self, end=lambda y: y, width=3):
        super().__init__()
        self.conv, self.last, self.end = nn.Conv2d(3, 4, 1), nn.Linear(4, width), end

    def forward(self, x):
        return self.end(self.last(self.conv(x).relu().mean((2, 3))))


class Queries(nn.Module):
    def forward(self, x):
        return {"logits": torch.tensor([[[0.0, 3, 0, 1]]]), "pred_boxes": torch.full((1, 1, 4), 0.5)}


def read(model, task=None, labels=None):
    meaning = meaning_of(model, lambda: model(X), X.shape, task, labels)
    return meaning, read_answer(model(X), meaning, View.of(8, 8, None))


def by_index(answer):
    return [one.score for one in sorted(answer.top, key=lambda one: one.index)]


def resnet(**fields):
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", **fields
    )
    return transformers.ResNetForImageClassification(config).eval()


@pytest.mark.parametrize(
    ("end", "task", "function"),
    [
        (lambda y: y, "classification", "softmax"),
        (lambda y: y.softmax(1)[..., None].flatten(1).double(), "classification", "softmax"),
        (lambda y: functional.log_softmax(y, 1), "classification", "softmax"),
        (lambda y: y.log_softmax(1).exp(), "classification", "softmax"),
        (lambda y: y.exp() / y.exp().sum(1, keepdim=True), "classification", "softmax"),
        (lambda y: y.softmax(1).view(1, 3, 1, 1), "classification", "softmax"),
        (lambda y: y.squeeze(), "classification", "softmax"),
        (lambda y: torch.sigmoid(y).reshape(1, 3).to(torch.float64), "multi-label", "sigmoid"),
        (lambda y: (y.clone().sigmoid_(), y), "multi-label", "sigmoid"),
        (lambda y: {"features": y * 2, "logits": y}, "classification", "softmax"),
    ],
)
@pytest.mark.parametrize("labels", [None, ABC])
def test_a_score_function_is_applied_once(end, task, function, labels):
    model = Ends(end)
    meaning, answer = read(model, labels=labels)
    logits = model.last(model.conv(X).relu().mean((2, 3)))[0]
    expected = logits.softmax(0) if function == "softmax" else logits.sigmoid()
    assert meaning.task == task and by_index(answer) == pytest.approx(expected.tolist(), abs=1e-6)


def test_logits_that_look_like_shares_still_get_the_softmax():
    model = Ends()
    model.last.weight.data.zero_()
    model.last.bias.data = torch.tensor([0.7, 0.2, 0.1])
    assert by_index(read(model)[1]) == pytest.approx(model.last.bias.softmax(0).tolist())


@pytest.mark.parametrize("end", [lambda y: y, lambda y: y.squeeze(1), torch.sigmoid])
def test_one_logit_is_a_yes_or_no(end):
    model = Ends(end, width=1)
    yes = (model(X) if end is torch.sigmoid else model(X).sigmoid()).item()
    assert by_index(read(model, "classification")[1]) == pytest.approx([yes])
    assert by_index(read(model, labels=["ham", "spam"])[1]) == pytest.approx([1 - yes, yes])
    assert by_index(read(model, "Regression")[1]) == pytest.approx([model(X).item()])


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()), None),
        (lambda: Ends(functional.normalize), None),
        (lambda: Ends(lambda y: y / y.norm(dim=1, keepdim=True)), None),
        (lambda: Ends(lambda y: {"image_embeds": y}), None),
        (Ends, "EMBEDDING"),
    ],
)
def test_an_embedding_has_no_classes(model, task):
    output = (model := model())(X)
    vector = output["image_embeds"] if isinstance(output, dict) else output
    assert read(model, task)[1].as_json() == {"top": [], "embedding": vector[0].tolist()}


@pytest.mark.parametrize(
    "fields",
    [
        {"id2label": dict(enumerate(ABC)), "problem_type": "multi_label_classification"},
        {"id2label": dict(enumerate(ABC))},
        {"id2label": {0: "spam"}},
        {"id2label": {0: "age"}, "problem_type": "regression"},
    ],
)
def test_a_hugging_face_model_is_scored_as_its_pipeline_does(fields):
    model = resnet(**fields)
    pipeline = transformers.pipeline(
        "image-classification", model, image_processor=transformers.ViTImageProcessor()
    )
    with torch.no_grad():
        expected = pipeline.postprocess(model(X))
    assert [(one.label, pytest.approx(one.score, abs=1e-6)) for one in read(model)[1].top] == [
        (one["label"], one["score"]) for one in expected
    ]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"c": 2, "b": np.int64(1), "a": 0}, ABC),
        ({"2": "c", "0": "a", "1": "b"}, ABC),
        ({"b": "1", "a": "0", "c": "2"}, ABC),
        ({2: "c", 1: "b"}, ["0", "b", "c"]),
        ({"1": 0, "10": 1, "2": 2}, ["1", "10", "2"]),
        (np.array(ABC), ABC),
    ],
)
def test_labels_go_by_their_index(labels, expected):
    assert read(Ends(), labels=labels)[0].labels == expected


def test_a_publishers_labels_keep_their_indices():
    assert read(resnet(id2label={1: "one", 2: "two", 3: "three"}))[0].labels == ["0", "one", "two"]


@pytest.mark.parametrize(
    ("model", "task", "labels", "cause"),
    [
        (Ends, None, {1: "a", 2: "b", 3: "c"}, "scores 3 classes"),
        (Ends, None, {"a": 0, "b": 1, "c": 1}, "3 labels have the index 1"),
        (Ends, None, {-1: "a", 0: "b", 1: "c"}, "3 labels needs an index"),
        (Ends, None, "labels.txt", "list of names"),
        (Ends, "regression", ["x"], "1 labels, but the model scores 3"),
        (lambda: nn.Conv2d(3, 3, 1), None, ["cat", "dog"], "2 labels, but the model scores 3"),
        (Queries, None, ["cat", "dog"], "2 labels, but the model scores 3"),
        (Ends, "detection", None, r"needs logits and pred_boxes.*\(1, 3\)"),
        (Ends, "segmentation", None, "height, width"),
        (lambda: nn.Conv2d(3, 3, 1), "classification", None, "batch, classes"),
        (lambda: Ends(nn.Softmax(1)), "multi_label", None, "ends in a softmax"),
        (Ends, "clasification", None, "classification"),
    ],
)
def test_what_cannot_be_is_refused(model, task, labels, cause):
    with pytest.raises(BadOption, match=cause):
        read(model(), task, labels)


def test_a_torchvision_detector_needs_its_background_among_the_labels():
    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    with pytest.raises(BadOption, match="2 labels, but the model scores 3"):
        read(model, labels=["cat", "dog"])


@pytest.mark.parametrize(
    ("labels", "score"), [(None, 0.8098), (ABC, 0.8098), ([*ABC, "no object"], 0.8098), ([*ABC, "d"], 0.9526)]
)
def test_a_detector_has_a_softmax_only_with_a_class_for_no_object(labels, score):
    best = read(Queries(), labels=labels)[1].boxes[0]
    assert (best.index, best.score) == (1, pytest.approx(score, abs=1e-4))


def test_a_segmenter_of_one_channel_or_of_overlapping_classes():
    one, several = nn.Conv2d(3, 1, 1), nn.Sequential(nn.Conv2d(3, 3, 1), nn.Sigmoid())
    one.bias.data -= one(X).median().detach()
    (road,) = read(one, "segmentation", ["road"])[1].segments
    assert road.share == pytest.approx((one(X) >= 0).double().mean().item())
    shares = {part.label: part.share for part in read(several, labels=ABC)[1].segments}
    assert [shares.get(label, 0) for label in ABC] == (several(X)[0] >= 0.5).double().mean((1, 2)).tolist()


def test_every_reader_follows_the_bundle(cli, tmp_path):
    model = resnet(id2label=dict(enumerate(ABC)), problem_type="multi_label_classification")
    model.classifier[1].bias.data = torch.tensor([3.0, -3, 2])
    bundle = cutline.prepare(model, (X,), tmp_path / "tags", preprocess={"size": 8}, depth=1)
    (tmp_path / "data" / "a").mkdir(parents=True)
    Image.new("RGB", (8, 8), "white").save(photo := tmp_path / "data" / "a" / "white.png")
    scores = model(torch.ones(1, 3, 8, 8)).logits[0].sigmoid().tolist()
    with ServerProcess(bundle.folder) as server:
        at = "--server", server.url, "--model", "tags"
        reply = httpx.post(f"{server.url}/models/tags/predict", content=photo.read_bytes(), timeout=60)
        assert {one["label"]: one["score"] for one in reply.json()["top"]} == pytest.approx(
            dict(zip(ABC, scores, strict=True)), abs=1e-5
        )
        assert f": a ({scores[0]:.1%}), c ({scores[2]:.1%})  [" in cli("infer", photo, *at).stdout
        rows = json.loads(cli("evaluate", tmp_path / "data", *at, "--cuts", "input", "--json").stdout)["rows"]
        assert [(row["top1_error"], row["agreement"]) for row in rows] == [(0, 1), (0, 1)]
    calibration = json.loads(
        cli("calibrate", bundle.folder, photo.parent, "--cuts", "input", "--json").stdout
    )
    assert calibration["metric"] == "labels"


def test_a_replayed_model_is_read_too(tmp_path):
    bundle = cutline.prepare(
        Ends(lambda y: y.sigmoid() if y.sum() > -99 else y), (X,), tmp_path / "m", labels=ABC
    )
    assert (
        bundle.manifest.replay and str(bundle.manifest.meaning) == "multi-label with the model's own sigmoid"
    )


def test_prepare_says_what_it_decided(cli, tmp_path):
    (tmp_path / "m.py").write_text("from torch import nn\ndef make(): return nn.Sequential(nn.Linear(4, 3))")
    command = "prepare", f"{tmp_path}/m.py:make", "--input-shape", "1,4", "--out", tmp_path / "m"
    assert "Task: classification with a softmax, 3 classes. The model does not say" in cli(*command).stdout
    assert "Task: multi-label with a sigmoid, 3 classes.\n" in cli(*command, "--task", "Multi_Label").stdout


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": zoo.LABELS[::-1]}, "class 0 is 'class 9', and not 'tench'"),
        ({"labels": [*zoo.LABELS[:9], "other"]}, "class 9 is 'other'"),
        ({"labels": zoo.LABELS[:9], "classes": 9}, "9 classes, and not 10"),
        ({"labels": None}, "class 0 is '0'"),
        ({"task": "multi-label", "scoring": "sigmoid"}, "task is multi-label"),
        ({"scored": True}, "the model's own softmax"),
        ({"labels": [*zoo.LABELS, "new"], "classes": 11}, None),
    ],
)
def test_a_successor_keeps_the_meaning_of_each_index_and_score(tiny, change, cause):
    new = Bundle(tiny.folder)
    new.manifest.meaning = new.manifest.meaning.model_copy(update=change)
    if cause:
        with pytest.raises(BadInput, match=cause):
            check_successor(tiny, new, [], takes_photos=True)
    else:
        check_successor(tiny, new, [], takes_photos=True)
        with pytest.raises(BadInput, match="10 classes, and not 11"):
            check_successor(new, tiny, [], takes_photos=True)
