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


@torch.no_grad()
def test_a_loud_token_spoils_no_other_after_an_activation(tmp_path):
    model, x = nn.Sequential(nn.ReLU(), nn.Linear(160, 80)).eval(), torch.randn(1, 4, 160)
    x[0, 0] *= 1000
    x[0, 1] = -1  # nothing of this one is left, so it has no range
    bundle = cutline.prepare(model, (x,), tmp_path / "tokens")
    (made,) = calibrated(bundle, [[x]]).part(bundle.inputs, bundle.graph.outputs, "int8")([x], [x.shape])
    assert 1e-5 < relative_error(made[0, 1:], model(x)[0, 1:]) < 0.01


class Uneven(nn.Module):
    """A residual block in which every other channel is 16 times as large, and counts 16 times less."""

    def __init__(self, activation=torch.relu):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.inner = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1, groups=2)
        self.last, self.activation = nn.Conv2d(16, 8, 1), activation
        sizes = torch.tensor([1.0, 16] * 8).view(-1, 1, 1, 1)
        for maker in (self.stem, self.inner):
            maker.weight.data *= sizes
            maker.bias.data *= sizes.flatten()
        self.inner.weight.data /= sizes[:8].transpose(0, 1)
        self.last.weight.data /= sizes.transpose(0, 1)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.activation(self.stem(x)), 2)
        return self.last(self.activation(x + self.inner(x)))


def uneven(folder, activation=torch.relu):
    model, samples = Uneven(activation).eval(), [[zoo.image(seed)] for seed in range(16)]
    return model, calibrated(cutline.prepare(model, (samples[0][0],), folder / "uneven"), samples)


def error_at(cut, engine, model, x):
    bundle = engine.bundle
    crossing = engine.part(bundle.inputs, cut.crossing, "int8")([x], [x.shape])
    return relative_error(engine.part(cut.crossing, cut.returned, "int8")(crossing, [x.shape])[0], model(x))


@pytest.mark.parametrize("name", ["onnx", "openvino"])
@torch.no_grad()
def test_small_channels_get_finer_levels_at_every_cut(tmp_path, monkeypatch, name):
    pytest.importorskip({"onnx": "onnxruntime"}.get(name, name))
    (model, engine), x = uneven(tmp_path), zoo.image(99)
    bundle = engine.bundle
    engine = open_backend(bundle, name, "cpu", engine.calibration)
    errors = [error_at(cut, engine, model, x) for cut in map(bundle.cut, bundle.cuts[:-1])]
    monkeypatch.setattr("dag.engines.onnxruntime.ranges._POWER", 0)
    plain = calibrated(bundle, [[zoo.image(seed)] for seed in range(16)])
    assert max(errors) < 0.6 * error_at(bundle.cut("input"), plain, model, x)


@torch.no_grad()
def test_a_clip_still_limits_channels_of_every_size(tmp_path):
    model, engine = uneven(tmp_path, nn.functional.relu6)
    assert error_at(engine.bundle.cut("input"), engine, model, zoo.image(99)) < 0.08


@torch.no_grad()
def test_a_channel_that_only_one_sample_excites_keeps_room_for_the_next(tmp_path):
    model = nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.ReLU(), nn.Conv2d(16, 4, 1)).eval()
    model[0].weight.copy_(torch.eye(16).view(16, 16, 1, 1))
    samples = list((0.01 + torch.eye(16)).view(16, 1, 16, 1, 1).repeat(1, 1, 1, 4, 4))
    bundle = cutline.prepare(model, (samples[0],), tmp_path / "sparse")
    engine = calibrated(bundle, [[x] for x in samples[:9]])
    assert error_at(bundle.cut("input"), engine, model, samples[-1]) < 0.02


@torch.no_grad()
def test_the_bias_takes_back_what_rounding_the_weights_adds(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(256, 8, 1, groups=2)).eval()
    model[0].weight[:, 0] = 3  # which makes the other weights' levels coarse
    means = torch.rand(1, 256, 1, 1) * (torch.arange(256) % 128 > 0).view(-1, 1, 1)
    x, *samples = means + 0.05 * torch.rand(9, 1, 256, 4, 4)
    bundle = cutline.prepare(model, (x,), tmp_path / "biased")
    engine = calibrated(bundle, [[one] for one in samples])
    corrected = error_at(bundle.cut("input"), engine, model, x)
    ranges = engine.calibration.ranges
    plain = engine.calibration.model_dump() | {"ranges": {k: v._replace(means=()) for k, v in ranges.items()}}
    engine = open_backend(bundle, "onnx", "cpu", Calibration(**plain))
    assert corrected < 0.4 * error_at(bundle.cut("input"), engine, model, x)


class ReturnsATerm(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1)
        self.left.bias.data -= 50

    def forward(self, x):
        term = self.left(x)
        return term, torch.relu(term + self.right(x))


@torch.no_grad()
def test_a_term_that_the_model_returns_keeps_what_a_relu_would_drop(tmp_path):
    model, x = ReturnsATerm().eval(), zoo.image()
    bundle = cutline.prepare(model, (x,), tmp_path / "term")
    term, _ = calibrated(bundle, [[x]]).part(bundle.inputs, bundle.graph.outputs, "int8")([x], [x.shape])
    assert relative_error(term, model(x)[0]) < 0.01


@torch.no_grad()
def test_a_bias_after_pooling_is_in_the_step_of_the_levels_that_were_pooled(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(8), nn.Conv2d(4, 4, 1)).eval(), zoo.image()
    model[2].bias += 5
    bundle = cutline.prepare(model, (x,), tmp_path / "pooled")
    (made,) = calibrated(bundle, [[x]]).part(bundle.inputs, bundle.graph.outputs, "int8")([x], [x.shape])
    assert relative_error(made, model(x)) < 0.01
