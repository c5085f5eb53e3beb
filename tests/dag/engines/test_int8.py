"""int8 engines of small models with random weights."""

import pytest
import torch
from torch import nn

import cutline
from dag.engines.backend import open_backend
from shared.calibration import Calibration
from tests import zoo


def calibrated(bundle, samples):
    backend = open_backend(
        bundle, "onnx", "cpu", Calibration(fingerprint="", metric="none", samples=0, trials=[])
    )
    assert "int8" in backend.calibrate(samples)
    return backend


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("saturates", [False, True], ids=["as this CPU is", "as on an x86 without VNNI"])
@torch.no_grad()
def test_every_cut_of_a_convolutional_model_is_near_float32(tiny, monkeypatch, saturates):
    if saturates:
        monkeypatch.setattr("dag.engines.onnxruntime.session.int8_saturates", lambda probe: True)
    x = zoo.image(99, batch=2, width=40)
    engine, expected = calibrated(tiny, [[x], *([zoo.image(seed)] for seed in range(8))]), zoo.tiny_model()(x)
    for cut in map(tiny.cut, tiny.cuts[:-1]):
        crossing = engine.part(tiny.inputs, cut.crossing, "int8")([x], [x.shape])
        (scores,) = engine.part(cut.crossing, cut.returned, "int8")(crossing, [x.shape])
        assert 1e-5 < relative_error(scores, expected) < 0.02, cut.name


@torch.no_grad()
def test_products_are_rounded_row_by_row_so_a_loud_row_spoils_no_other(tmp_path):
    layers = nn.Linear(80, 96), nn.GELU(), nn.Flatten(), nn.Linear(288, 80), nn.ReLU(), nn.Linear(80, 5)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 80) * torch.tensor([1, 1000]).view(2, 1, 1)
    bundle = cutline.prepare(model, (x[:1],), tmp_path / "products")
    engine = calibrated(bundle, [[x[:1]]])
    whole = engine.part(bundle.inputs, bundle.graph.outputs, "int8")
    assert whole.engine_for([x.shape]) == ("onnx", "int8")
    for scores, expected in zip(whole([x], [x.shape])[0], model(x), strict=True):
        assert 1e-5 < relative_error(scores, expected) < 0.03
