"""Hooks that `prepare` did not see, and writes that torch does not count, in captured and replayed models."""

import copy
import json
import shutil
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import cutline
from cutline.server_process import ServerProcess
from edge_client.runners.checksums import checksum, weighted_sums
from tests import zoo

X = torch.linspace(-1, 2, 8).view(2, 4)
GAIN, GAINS = 1, {"last": 1}
KINDS = pytest.mark.parametrize("name", ["captured", "replayed"])


class Knob:
    def __init__(self):
        self.gain = 1


def amplified(x):
    return x * GAIN * GAINS["last"]


class Amplified(nn.Module):
    gain = 1

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.knob = nn.Linear(4, 4), nn.Linear(4, 3), Knob()

    def forward(self, x):
        return amplified(self.last(self.first(x))) * self.gain * self.knob.gain


class Wide(nn.Module):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.wide, self.last = nn.Linear(4, 800), nn.Linear(800, 800), nn.Linear(800, 3)
        self.register_buffer("shift", torch.zeros(3000))
        self.table, self.branches = torch.ones(3000), name == "replayed"

    def forward(self, x):
        hidden = self.wide(self.first(x))
        hidden = -hidden if self.branches and hidden.sum() > 1e9 else hidden
        return self.last(hidden) + (self.shift * self.table).sum() + self.table.sum() / 3000


def double(module, args, output):
    return 2 * output


def limit(module, args, output):
    """The example stays within it."""
    return output.clamp(-20, 20)


def limit_input(module, args):
    return args[0].clamp(-20, 20)


def hooked():
    model = Wide("captured")
    model.wide.register_forward_hook(double)
    return model


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    for name, model in {
        "captured": Wide("captured"),
        "replayed": Wide("replayed"),
        "hooked": hooked(),
        "amplified": Amplified(),
    }.items():
        assert bool(cutline.prepare(model, (X,), folder / name).manifest.replay) == (name == "replayed")
    stored = shutil.copytree(folder / "hooked", folder / "unrecorded") / "manifest.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"hooks": None}))
    with ServerProcess(folder, "--trust-code", "--device", "cpu") as server:
        yield server.url


def connect(url, name, model, cut="first"):
    return cutline.connect(url, name, model, cut=cut, codec="raw", fallback=False)


@torch.no_grad()
def is_split(split, model):
    result = split.run(X * 1e3)
    zoo.assert_same(result.output, model(X * 1e3))
    return not result.ran_locally


@KINDS
@pytest.mark.parametrize("early", [True, False], ids=["before connect", "after connect"])
@pytest.mark.parametrize(
    "add",
    [
        lambda model: model.last.register_forward_hook(limit),
        lambda model: model.last.register_forward_hook(double),
        lambda model: model.register_forward_hook(limit),
        lambda model: model.wide.register_forward_pre_hook(limit_input),
        lambda model: nn.modules.module.register_module_forward_hook(limit),
        lambda model: nn.modules.module.register_module_forward_pre_hook(limit_input),
    ],
)
def test_a_hook_that_prepare_did_not_see_has_its_effect(url, name, early, add):
    model = Wide(name)
    with add(model) if early else nullcontext() as handle, connect(url, name, model) as split:
        with handle or add(model):
            assert not is_split(split, model)
        assert is_split(split, model)


@KINDS
def test_a_hook_that_only_looks_sees_every_call(url, name):
    model, seen = Wide(name), []
    model.last.register_forward_hook(lambda module, args, output: seen.append(output))
    with connect(url, name, model) as split:
        seen.clear()
        zoo.assert_same([split(X), split(-X)], [output + 1 for output in seen])


def test_a_new_hook_before_the_cut_keeps_the_split(url):
    model = Wide("captured")
    with model.first.register_forward_hook(double), connect(url, "captured", model) as split:
        assert is_split(split, model)


def test_fetched_layers_do_not_stand_in_for_a_model_with_a_new_hook(url):
    (model := Wide("captured")).last.register_forward_hook(limit)
    with pytest.raises(cutline.CutlineError, match="the hooks on last"):
        cutline.connect(url, "captured", model, engine="onnx")


def test_a_hook_that_prepare_saw_is_served_and_another_in_its_place_is_not(url):
    with connect(url, "hooked", model := hooked()) as split:
        assert is_split(split, model)
        with model.wide.register_forward_hook(limit):
            assert not is_split(split, model)
        assert is_split(split, model)
        model.wide._forward_hooks.clear()
        assert not is_split(split, model)
    (other := Wide("captured")).wide.register_forward_hook(
        lambda _, args, output: (2 * output).clamp(-20, 20)
    )
    with pytest.raises(cutline.CutlineError, match="answers its example differently"):
        connect(url, "hooked", other)


def test_a_bundle_with_no_record_of_its_hooks_gives_the_models_answer(url):
    with connect(url, "unrecorded", model := hooked()) as split:
        assert not is_split(split, model)
        model.wide._forward_hooks.clear()
        assert not is_split(split, model)


@KINDS
@pytest.mark.parametrize("cut", ["input", "first"])
@pytest.mark.parametrize(
    "values",
    [
        lambda model: model.wide.weight.data[123, 457:458],
        lambda model: model.wide.weight.detach().numpy()[799, 798:799],
        lambda model: model.shift.numpy()[1001:1002],
    ],
)
def test_a_write_to_one_value_is_refused_until_it_is_undone(url, name, cut, values):
    with connect(url, name, model := Wide(name), cut) as split:
        assert is_split(split, model)
        before = float(values(model)[0])
        values(model)[0] = 5
        for call in (lambda: list(split.stream([X] * 4)), lambda: split(X)):
            with pytest.raises(cutline.CutlineError, match="weights differ"):
                call()
        values(model)[0] = before
        assert is_split(split, model)


def test_no_frame_after_a_write_gets_the_old_answer(url):
    model, answers = Wide("captured"), []

    def frames():
        yield from [X] * 5
        model.wide.weight.data[5, 7] = 9
        yield from [X] * 5

    with (
        connect(url, "captured", model) as split,
        pytest.raises(cutline.CutlineError, match="weights differ"),
    ):
        answers.extend(split.stream(frames()))
    assert len(answers) <= 5


@KINDS
def test_a_write_to_one_value_of_a_plain_tensor_is_followed(url, name):
    with connect(url, name, model := Wide(name)) as split:
        model.table.numpy()[1001] = 1e6
        assert not is_split(split, model)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, model: patch.setitem(globals(), "GAIN", 2),
        lambda patch, model: patch.setitem(GAINS, "last", 2),
        lambda patch, model: patch.setitem(globals(), "amplified", torch.relu),
        lambda patch, model: patch.setattr(Amplified, "gain", 2),
        lambda patch, model: patch.setattr(model.knob, "gain", 2),
        lambda patch, model: patch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.t()),
    ],
)
def test_a_change_to_a_global_a_class_or_an_object_is_followed(url, change):
    with connect(url, "amplified", model := Amplified()) as split:
        with pytest.MonkeyPatch.context() as patch:
            change(patch, model)
            assert not is_split(split, model)
        copy.deepcopy(model)
        assert is_split(split, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("read", [lambda one: checksum([one]), weighted_sums], ids=["cpu", "gpu's method"])
def test_a_checksum_shows_a_changed_value_and_a_swap(dtype, read):
    values = (torch.arange(35 * 33) % 100).to(dtype).view(35, 33).t()[1:]
    readings = [read(values)]
    assert read(values) == readings[0]
    values[-1, -1] += 1
    readings.append(read(values))
    values[[0, 1]] = values[[1, 0]]
    assert read(values) not in readings and readings[0] != readings[1]
