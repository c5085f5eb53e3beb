"""The quick part of the differential test. `benchmarks/operators.py` and `benchmarks/sizes.py` are the whole of it."""

import pytest
import torch
from torch import nn

import cutline
from benchmarks import differential, sizes
from benchmarks.differential import compare
from benchmarks.operator_cases import CASES
from dag.engines.backend import open_backend
from dag.engines.onnxruntime.operators import TRUSTED
from tests import zoo


def test_onnx_runtime_equals_torch_on_special_values():
    cases = {name: case for name, case in CASES.items() if " of torch." not in name}
    findings = dict(zip(cases, compare(list(cases.values())), strict=True))
    assert not {
        name: one for name, one in findings.items() if not one or one.difference or one.operators - TRUSTED
    }


def test_the_comparison_finds_what_the_checks_mend(monkeypatch):
    monkeypatch.setattr(differential, "add_checks", lambda *_: False)
    names = ["extremes", "an embedding"]
    assert all(finding.difference for finding in compare([CASES[name] for name in names]))


def test_onnx_runtime_equals_torch_at_every_size(tmp_path):
    names = [
        "nearest up",
        "nearest-exact up",
        "nearest (14, 23)",
        "bilinear up",
        "a floored size",
        "max pool, ceiling",
    ]
    assert sizes.sweep([sizes.CASES[name] for name in names], tmp_path, range(8, 260)) == {"onnx": 252}


def test_a_size_that_comes_from_a_fraction_is_left_to_the_walker(tmp_path):
    assert sizes.sweep([sizes.CASES["bilinear 0.7"]], tmp_path, [32, 90, 170, 180]) == {
        "onnx": 1,
        "walker": 3,
    }


class Special(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)

    def forward(self, x, n, ids):
        return x.amax(1), torch.div(n, 3, rounding_mode="trunc"), n // (n % 2 * 2 - 1), self.embed(ids)


def test_special_values_get_torchs_answer_or_its_error_at_every_cut(tmp_path):
    model, ids = Special(), torch.tensor([[1, 2]])
    bundle = cutline.prepare(model, (torch.randn(1, 8), torch.tensor([[7, 8, 9]]), ids), tmp_path / "special")
    x, n = torch.tensor([[0, 1, 2, 3, 4, torch.nan, 6, 7]]), torch.tensor([[67108900, -7, -(2**63)]])
    engine = open_backend(bundle, "onnx")
    for cut in bundle.cuts:
        highest, quotient, flipped, _ = zoo.run_split(bundle, engine, cut, x, n, ids)
        assert highest.isnan().all() and quotient.tolist() == [[22369633, -2, -(2**63 // 3)]]
        assert flipped.tolist() == [[-67108900, -7, -(2**63)]]
        with pytest.raises(cutline.CutlineError, match="index out of range"):
            zoo.run_split(bundle, engine, cut, x, n, -ids)


class Angle(nn.Module):
    def forward(self, x):
        return torch.atan2(x[:, 0], x[:, 1])


def test_an_operator_that_is_not_trusted_runs_on_the_walker(tmp_path):
    bundle = cutline.prepare(Angle(), (torch.rand(2, 2),), tmp_path / "angle")
    assert "atan2" in bundle.manifest.no_onnx
    zoo.assert_every_cut(bundle, Angle(), torch.tensor([[0.0, -1], [0, 0]]))
