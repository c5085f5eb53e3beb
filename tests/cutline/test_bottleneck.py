"""The recipe examples/bottleneck.py, run as it is. A small model with random weights stands in for timm's."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

RECIPE = Path(__file__).parents[2] / "examples" / "bottleneck.py"


def small_model():
    """Its class follows a photo's colour, so its answers vary."""
    stem = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU())
    model = nn.Sequential(
        stem, nn.Conv2d(16, 16, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    )
    model[-1].bias.data -= model(torch.randn(200, 3, 1, 1).expand(-1, -1, 4, 4)).mean(0).detach()
    model.pretrained_cfg = {"input_size": (3, 32, 32)}
    return model


def test_the_trained_bottleneck_sends_less_and_is_compared_with_the_original(tmp_path, monkeypatch, capsys):
    chance, model = np.random.default_rng(0), small_model()
    for index in range(80):
        pixels = chance.integers(30, 226, 3) + chance.integers(-20, 21, (40, 40, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{index:02}.png")
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: model)
    flags = f"--after 0 --channels 3 --steps 1000 --out {tmp_path / 'out'}"
    monkeypatch.setattr(sys, "argv", [RECIPE.name, "small", str(tmp_path), *flags.split()])

    made = runpy.run_path(str(RECIPE), run_name="__main__")

    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith("%")]
    kb = {(line[0], line[2]): float(line[3]) for line in lines}
    agreement = {(line[0], line[2]): float(line[-1].rstrip("%")) / 100 for line in lines}

    def agreement_of(other):
        return (other(made["unseen"]).argmax(1) == model(made["unseen"]).argmax(1)).double().mean().item()

    untrained = made["with_bottleneck"](model, "0", nn.Conv2d(16, 3, 1), nn.Conv2d(3, 16, 1))
    assert agreement["original", "zstd"] == 1 and ("original", "fitted1") in agreement
    assert agreement["bottleneck", "zstd"] == pytest.approx(agreement_of(made["models"]["bottleneck"]))
    assert agreement_of(untrained) < 0.4 and 0.7 < agreement["bottleneck", "zstd"] < 1
    assert kb["bottleneck", "zstd"] < kb["original", "zstd"] / 2
    assert not {x.sum().item() for x in made["training"]} & {x.sum().item() for x in made["unseen"]}
