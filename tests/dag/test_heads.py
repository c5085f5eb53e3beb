"""Each head of YOLO's family gives its boxes or is refused. The heads are tables of values, with no weights."""

import json
import logging

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import cutline
from cutline.server_process import ServerProcess
from dag.bundle.reader import Bundle
from dag.pytorch.meaning import meaning_of
from dag.tasks.answers import View, read_answer
from shared.errors import BadOption

X = torch.zeros(1, 3, 160, 160)
CELLS = 525
PETS = ["cat", "bird", "dog"]
DOG = [60, 70, 100, 90]


class Head(nn.Module):
    def __init__(self, values, nc=None, spare=1):
        super().__init__()
        self.nc, self.spare = nc, spare
        self.register_buffer("values", torch.as_tensor(values, dtype=torch.float32))

    def forward(self, x):
        zero = 0 * x.mean((1, 2, 3))[:, None, None]
        return self.values + zero, zero.expand(-1, 1, self.spare) + 1


def cells(objectness=False, anchors=1, extras=()):
    """A row for each cell, of which one finds a dog."""
    random = np.random.default_rng(0)
    rows = random.uniform(0, 0.01, (CELLS * anchors, 4 + objectness + 3))
    rows[:, :2], rows[:, 2:4] = random.uniform(0, 160, (len(rows), 2)), random.uniform(4, 30, (len(rows), 2))
    rows[7, :4], rows[7, -1] = (80, 80, 40, 20), 0.9
    rows[7, 4] = objectness
    return with_extras(rows, extras)


def listed(count=300, extras=()):
    rows = cells()[:count, :6]
    rows[:, 2:4] += rows[:, :2]
    rows[:, 4], rows[:, 5] = np.linspace(0.01, 0, count), np.arange(count) % 3
    rows[0] = *DOG, 0.9, 2
    return with_extras(rows, extras)


def with_extras(rows, extras):
    return np.hstack([rows, np.tile(extras, (len(rows), 1))])


def centred(rows):
    return np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2], rows[:, 4:]])


def cornered(rows):
    return np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2, rows[:, 4:]])


def in_shares(rows):
    return np.hstack([rows[:, :4].clip(0, 160) / 160, rows[:, 4:]])


def boxes(head, task="detection", labels=None):
    meaning = meaning_of(head, lambda: head(X), X.shape, task, labels)
    found = read_answer(head(X), meaning, View.of(160, 160, None)).boxes
    return found and [(one.index, round(one.score, 3), one.box) for one in found]


READ = {
    "end to end": listed(),
    "end to end, with a row for each cell": listed(CELLS),
    "end to end, with one row": listed(1),
    "suppressed, and filled with zeros": np.vstack([listed(1), np.zeros((99, 6))]),
    "RT-DETR": in_shares(centred(listed())),
    "v8": cells().T,
    "v5": cells(objectness=True, anchors=3),
    "v5, transposed": cells(objectness=True, anchors=3).T,
}
OPEN = {"YOLOX": cells(objectness=True), "v8, transposed": cells()}
REFUSED = {
    "masks": (cells(extras=[0.3, -1.2]).T, "mask's weights"),
    "v5's masks": (cells(objectness=True, anchors=3, extras=[0.3, -1.2]), "mask's weights"),
    "keypoints": (cells(extras=[80, 90, 0.5]).T, "keypoints"),
    "angles": (cells(extras=[-0.2]).T, "angle"),
    "listed masks": (listed(extras=[0.3, -1.2]), "mask's weights"),
    "listed angles": (listed(extras=[0.4]), "angle"),
    "listed centres": (centred(listed()), "neither corners"),
    "listed corners in shares": (in_shares(listed()), "neither corners"),
    "an empty list": (np.zeros((300, 6)), "no box for the example"),
    "queries with every score": (in_shares(cells()[:300]), "not in the input's pixels"),
    "a grid in shares": (in_shares(cells()).T, "not in the input's pixels"),
    "a grid of corners": (cornered(cells()).T, "corners"),
}


@pytest.mark.parametrize("labels", [None, PETS])
@pytest.mark.parametrize("task", [None, "detection"])
@pytest.mark.parametrize("kind", READ)
def test_one_dog_is_one_box(kind, task, labels):
    assert boxes(Head(READ[kind]), task, labels) == [(2, 0.9, DOG)]


def test_an_end_to_end_heads_boxes_are_not_suppressed():
    rows = listed()
    rows[1] = *DOG, 0.8, 2
    assert boxes(Head(rows)) == [(2, 0.9, DOG), (2, 0.8, DOG)]


@pytest.mark.parametrize("kind", OPEN)
def test_a_layout_that_leaves_the_objectness_open_needs_the_number_of_classes(kind):
    assert boxes(Head(OPEN[kind]), labels=PETS) == boxes(Head(OPEN[kind], nc=3)) == [(2, 0.9, DOG)]
    with pytest.raises(BadOption, match="Give --labels"):
        boxes(Head(OPEN[kind]))


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("kind", [*READ, *OPEN])
def test_a_wrong_number_of_labels_is_named(kind, count):
    values = (READ | OPEN)[kind]
    nc = 3 if values.shape[1] == 6 and count > 3 else None  # a list does not show how many classes it lacks
    with pytest.raises(BadOption, match=f"{count} labels, but the model scores 3 classes"):
        boxes(Head(values, nc), labels=list("abcd")[:count])


@pytest.mark.parametrize("labels", [None, PETS])
@pytest.mark.parametrize("kind", REFUSED)
def test_another_head_is_refused_with_the_cause(kind, labels):
    values, cause = REFUSED[kind]
    with pytest.raises(BadOption, match=cause):
        boxes(Head(values), labels=labels)
    assert boxes(Head(values), None, labels) is None


def test_an_angle_that_looks_like_a_score_is_told_by_the_heads_classes(monkeypatch):
    head, warnings = Head(cells(extras=[0.8]).T, nc=3), []
    monkeypatch.setattr(logging.getLogger("cutline"), "warning", lambda _, text: warnings.append(text))
    assert boxes(head, None) is None and "angle" in warnings[0]


@pytest.mark.parametrize(
    ("kind", "box"), [("end to end", [240, 120, 400, 200]), ("RT-DETR", [240, 140, 400, 180])]
)
def test_listed_boxes_are_in_the_photo_at_both_ends(tmp_path, kind, box):
    cutline.prepare(Head(READ[kind]), (X,), tmp_path / "m", preprocess={"size": 160}, labels=PETS)
    Image.new("RGB", (640, 320)).save(photo := tmp_path / "photo.png")
    with ServerProcess(tmp_path / "m") as server:
        for options in ({"cut": "input", "codec": "source"}, {"cut": "output"}):
            with cutline.connect(server.url, "m", **options) as split:
                assert [(one.label, one.box) for one in split.predict(photo).boxes] == [("dog", box)]


@pytest.mark.parametrize("spare", [1, 2**20], ids=["with its result", "without its result"])
@pytest.mark.parametrize(
    ("values", "objectness", "classes", "scored", "expected"),
    [
        (listed(), True, 1, False, [DOG]),
        (cells().T, False, 3, True, [DOG]),
        (cells(objectness=True, anchors=3), True, 3, True, [DOG]),
        (cells(extras=[80, 90]).T, False, 5, False, None),
    ],
    ids=["end to end", "v8", "v5", "keypoints"],
)
def test_a_head_that_was_stored_as_a_grid_is_read_again(
    tmp_path, spare, values, objectness, classes, scored, expected
):
    head = Head(values, spare=spare)
    file = cutline.prepare(head, (X,), tmp_path / "m").folder / "manifest.json"
    grid = {"objectness": objectness, "cells_last": values.shape[1] == CELLS}
    stored = {"task": "detection", "output": "0", "scoring": "sigmoid", "scored": scored, "classes": classes}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"meaning": stored | {"grid": grid}}))
    found = read_answer(head(X), Bundle(tmp_path / "m").manifest.meaning, View.of(160, 160, None)).boxes
    assert (found and [one.box for one in found]) == expected
