"""`prepare` refuses a model that remembers, and leaves every model as it found it."""

import copy
from collections import deque

import pytest
import torch
from torch import nn

import cutline
from tests import zoo
from tests.awkward import Merging

X = torch.linspace(-1, 1, 8).view(2, 4)


class Keeps(nn.Module):
    def __init__(self, step, kept):
        super().__init__()
        self.first, self.last, self.step, self.kept = nn.Linear(4, 4), nn.Linear(4, 2), step, kept

    def forward(self, x):
        self.kept, h = self.step(self.kept, self.first(x))
        return self.last(h)


def twice(value):
    return value, value


def delayed(queue, h):
    queue.append(h)
    return queue, queue[0]


def in_closure(seen):
    return lambda _, h: (None, seen.append(h) or sum(seen) / len(seen))


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        pytest.param(lambda last, h: twice(h if last is None else (h + last) / 2), None, id="average"),
        pytest.param(
            lambda last, h: (new := h if last is None else last.lerp(h, 1e-4), h - new), None, id="slow"
        ),
        pytest.param(
            lambda first, h: (first := h if first is None else first, h - first), None, id="latched"
        ),
        pytest.param(lambda top, h: (top := max(top, h.abs().max().item()), h / top), 0.0, id="peak"),
        pytest.param(lambda count, h: (count + 1, h * (count < 500)), 0, id="counter"),
        pytest.param(lambda total, h: (total.add_(h.mean()), h + total), torch.zeros(4), id="in place"),
        pytest.param(delayed, deque(maxlen=3), id="queue"),
        pytest.param(in_closure([]), None, id="closure"),
    ],
)
def test_a_model_whose_answer_depends_on_earlier_calls_is_refused_and_left_alone(step, kept, tmp_path):
    model, before = Keeps(step, kept), copy.deepcopy(kept)
    with pytest.raises(cutline.CutlineError, match="two answers to one input"):
        cutline.prepare(model, (X,), tmp_path / "out")
    assert model.kept is kept
    zoo.assert_same(model.kept, before, tolerance=0)


@pytest.mark.parametrize(
    ("step", "kept"),
    [(lambda _, h: twice(h), None), (lambda count, h: (count + 1, h), 0)],
    ids=["features", "count"],
)
def test_a_note_that_no_answer_reads_is_accepted_and_put_back(step, kept, tmp_path):
    model = Keeps(step, kept)
    bundle = cutline.prepare(model, (X,), tmp_path / "out")
    assert model.kept is kept and not bundle.manifest.other_state
    zoo.assert_every_cut(bundle, model, X * 2)


def test_a_model_that_merges_weights_for_eval_can_still_be_trained(tmp_path):
    model = nn.Sequential(Merging(), nn.BatchNorm1d(4).eval())
    before = copy.deepcopy(model.state_dict())
    bundle = cutline.prepare(model, (X,), tmp_path / "out")
    zoo.assert_same(model.state_dict(), before, tolerance=0)
    assert [module.training for module in model.modules()] == [True, True, False]
    model(X).sum().backward()
    assert model[0].delta.grad.any()
    zoo.assert_every_cut(bundle, model.eval(), X)


def test_a_lazy_model_gets_its_weights_and_keeps_them(tmp_path):
    model = nn.Sequential(nn.LazyLinear(3))
    zoo.assert_every_cut(cutline.prepare(model, (X,), tmp_path / "out"), model, X)
