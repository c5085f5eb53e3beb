"""Small models with random weights, and checks that several test modules share."""

import time

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from dag.bundle.calls import bind
from dag.engines.backend import open_backend
from dag.graph.structure import unflatten

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
AUTO_ENGINE = "walker" if torch.cuda.is_available() else "onnx"
LABELS = ["tench", "猫", "=1+1", "[red]fox", *(f"class {index}" for index in range(4, 10))]
MEAN, STD = torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1), torch.tensor([0.2, 0.2, 0.25]).view(3, 1, 1)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
        self.bn, self.relu = nn.BatchNorm2d(width), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.conv2(self.relu(self.bn(self.conv1(x))))
        out += x
        return self.relu(out)


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(inplace=True))
        self.block = Residual(16)
        self.left, self.right = nn.Conv2d(16, 8, 1), nn.Conv2d(16, 8, 3, padding=1)
        self.pool, self.drop, self.fc = nn.AdaptiveMaxPool2d(1), nn.Dropout(), nn.Linear(16, 10)

    def forward(self, x):
        x = self.block(self.stem(x))
        x = torch.cat([self.left(x), self.right(x)], 1)
        return self.fc(self.drop(self.pool(x).flatten(1)))


def tiny_model(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return Tiny().eval()


def image(seed=0, batch=1, height=32, width=32):
    """A normalised 8-bit image, smooth enough to compress."""
    noise = torch.randn(batch, 3, height, width, generator=torch.Generator().manual_seed(seed))
    return ((noise.cumsum(3) * 8 + 128).clamp(0, 255).round() / 255 - MEAN) / STD


def assert_same(actual, expected, tolerance=1e-4):
    """Equal types and tensors. It does not use Cutline's own comparison, which is under test."""
    assert type(actual) is type(expected)
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted
            continue
        inexact = (wanted.is_floating_point() or wanted.is_complex()) and wanted.numel()
        slack = tolerance * wanted.abs().nan_to_num(0, 0, 0).max().item() if inexact else 0
        torch.testing.assert_close(got, wanted, rtol=tolerance if inexact else 0, atol=slack, equal_nan=True)


def run_split(bundle, engine, cut, *args, **kwargs):
    """Both halves of a cut in this process, with no server."""
    cut, leaves = bundle.cut(cut), bind(bundle.manifest, args, kwargs)
    shapes = [leaf.shape for leaf in leaves]
    values = dict(
        zip(cut.head_values, engine.part(bundle.inputs, cut.head_values)(leaves, shapes), strict=True)
    )
    tail = engine.part(cut.crossing, cut.returned)
    assert tail.engine_for([leaf.shape for leaf in bundle.example_inputs()]).backend == engine.name
    values.update(zip(cut.returned, tail([values[value] for value in cut.crossing], shapes), strict=True))
    return unflatten(bundle.manifest.signature.result, [values[value] for value in bundle.graph.outputs])


def assert_every_cut(bundle, model, *args, cuts=None, **kwargs):
    with torch.no_grad():
        expected = model(*(arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)
    for name in ["walker"] + ["onnx"] * (bundle.manifest.no_onnx is None):
        engine = open_backend(bundle, name)
        _resident = engine.part(bundle.inputs, bundle.graph.outputs)  # keeps the layers loaded between cuts
        for cut in cuts or bundle.cuts:
            assert_same(run_split(bundle, engine, cut, *args, **kwargs), expected)


def eventually(condition, seconds=20):
    """Wait for something that another thread or process does. The limit only bounds a failure."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)
    return result
