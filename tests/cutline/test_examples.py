"""The programs in examples/, run as they are written."""

import runpy
import sys

import numpy as np
import pytest
import torch
from torch import nn

import cutline
from cutline.server_process import ServerProcess
from tests.clips import write_clip
from tests.manual import ROOT


class Blobs(nn.Module):
    """A made-up detector in DETR's form. What is red is a person, and what is blue is a cart."""

    def forward(self, x):
        masks = (x[:, ::2] > 0.6).float()
        area, places = masks.sum((2, 3)), torch.linspace(0, 1, 32)
        across, down = ((masks.sum(axis) * places).sum(2) / (area + 1e-6) for axis in (2, 3))
        boxes = torch.stack([across, down, 0 * area + 0.25, 0 * area + 0.25], 2)
        logits = (area.clamp(max=10) - 5)[:, :, None] * torch.eye(2, 3) - 9 * torch.tensor(
            [[0, 1, 0], [1, 0, 0]]
        )
        return {"logits": logits, "pred_boxes": boxes}


def walking(person_x, cart_x):
    def draw(index):
        picture = np.zeros((64, 96, 3), np.uint8)
        for channel, top, left in ((0, 8, person_x(index)), (2, 40, cart_x(index))):
            picture[top : top + 16, left : left + 24, channel] = 255 * (index >= 2)
        return picture

    return draw


def test_people_are_counted_over_a_line_for_each_camera(tmp_path, monkeypatch, capsys):
    pytest.importorskip("trackers", exc_type=ImportError)
    described = {
        "preprocess": {"size": [32, 32], "mean": [0] * 3, "std": [1] * 3},
        "labels": ["person", "cart"],
    }
    bundle = cutline.prepare(
        Blobs(), (torch.rand(1, 3, 32, 32),), tmp_path / "blobs", task="detection", **described
    )
    right, left = (lambda index: 3 * index), (lambda index: 72 - 3 * index)
    clips = [
        write_clip(tmp_path / f"{name}.mp4", 24, draw=draw)
        for name, draw in (("door", walking(right, left)), ("till", walking(left, right)))
    ]
    with ServerProcess(bundle.folder) as server:
        monkeypatch.setattr(sys, "argv", ["", server.url, "blobs", *map(str, clips)])
        capsys.readouterr()
        runpy.run_path(str(example := ROOT / "examples/count_people.py"))
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "door: 0 to the left, 1 to the right",
        "till: 1 to the left, 0 to the right",
    ]
    assert len(example.read_text().splitlines()) < 40


def test_a_cameras_classes_are_printed(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", server.url, "tiny", str(write_clip(tmp_path / "clip.mp4", 2))])
    runpy.run_path(str(ROOT / "examples/camera.py"))
    assert [line[:8] for line in capsys.readouterr().out.splitlines()] == ["0.0 s: [", "0.1 s: ["]
