"""With `model=`, the answer is that of the user's model as it is now, or an error."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import cutline
from cutline.server_process import ServerProcess
from tests import zoo
from tests.awkward import Merging

X = torch.linspace(-1, 1, 8).view(2, 4)
pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|Quantiz)")


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lora, self.wide = nn.Linear(4, 4), Merging(), nn.Linear(4, 2000)
        self._disabled, self.scaling, self.config = False, {"default": 1.0}, SimpleNamespace(limit=1e3)
        self.table, self.steer, self.cache = torch.linspace(1, 2, 4), None, {}
        self.floor, self.gain, self.loss = torch.tensor(-1e2), np.ones(1, np.float32), torch.rand(())

    def forward(self, x):
        self.features = h = self.first(x)
        h = h if self._disabled else h + self.lora(h) * self.scaling["default"]
        h = h if self.steer is None else h + self.steer
        return self.wide(h.clamp(max=self.config.limit).maximum(self.floor) * self.table * self.gain.item())


def adapted():
    torch.manual_seed(0)
    return Adapted()


def quantised(seed):
    torch.manual_seed(seed)
    plain = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).eval()
    return torch.ao.quantization.quantize_dynamic(plain, {nn.Linear})


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    bundles = [
        cutline.prepare(m, (X,), folder / name)
        for name, m in (("adapted", adapted()), ("int8", quantised(0)))
    ]
    with ServerProcess(*(bundle.folder for bundle in bundles), "--trust-code", "--device", "cpu") as server:
        yield server.url


def connect(url, model):
    return cutline.connect(url, "adapted", model, cut="first", codec="raw", fallback=False)


@torch.no_grad()
def checked(split, model, x=X * 1e3):
    result = split.run(x)
    zoo.assert_same(result.output, model(x))
    return result


@contextmanager
def setting(table, key, value):
    before, table[key] = dict(table), value
    yield
    table.clear()
    table.update(before)


@contextmanager
def doubled(array):
    array *= 2
    yield
    array /= 2


def double(module, args, output):
    return 2 * output


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: setting(vars(model), "_disabled", True), "_disabled"),
        (lambda model: setting(model.scaling, "default", 0.5), "scaling"),
        (
            lambda model: setting(vars(model.config), "limit", 100),
            "config.limit",
        ),  # the example stays below it
        (lambda model: setting(vars(model), "steer", torch.ones(4)), "steer"),
        (lambda model: setting(vars(model), "floor", torch.tensor(-50.0)), "floor"),
        (lambda model: setting(vars(model), "floor", torch.full([4], -50.0)), "floor"),
        (lambda model: doubled(model.gain), "gain"),
        (lambda model: setting(vars(model), "table", torch.ones(4)), "table"),
        (lambda model: setting(vars(model.wide), "forward", torch.relu), "wide.forward"),
        (lambda model: model.wide.register_forward_hook(double), "the hooks on wide"),
        (lambda model: model.wide.register_forward_pre_hook(lambda _, args: -args[0]), "the hooks on wide"),
        (lambda model: nn.modules.module.register_module_forward_hook(double), "the hooks on every module"),
    ],
)
def test_a_flag_or_a_hook_behind_the_cut_is_followed_until_it_is_undone(url, change, named):
    with connect(url, model := adapted().eval()) as split:
        before = checked(split, model)
        with change(model):
            during = checked(split, model)
        after = checked(split, model)
    assert [result.ran_locally for result in (before, during, after)] == [False, True, False]
    assert f"({named})" in during.fallback and not torch.equal(during.output, before.output)


def test_a_hook_before_the_cut_is_followed_with_the_server(url):
    with connect(url, model := adapted().eval()) as split, model.first.register_forward_hook(double):
        assert not checked(split, model).ran_locally


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.wide.weight.data.mul_(1.01),
        lambda model: model.lora.bias.data[2].add_(1),
        lambda model: setattr(model.wide.weight, "data", model.wide.weight.data + 1),
        lambda model: model.wide.weight.detach()[1234, 1].add_(1),
    ],
)
def test_a_write_to_a_weight_is_refused_until_it_is_undone(url, write):
    with connect(url, model := adapted().eval()) as split:
        saved = copy.deepcopy(model.state_dict())
        write(model)
        for _ in range(2):
            with pytest.raises(cutline.CutlineError, match="weights differ"):
                split(X)
        model.load_state_dict(saved)
        assert not checked(split, model).ran_locally


def test_what_the_model_writes_itself_and_its_mode_cost_no_check_and_no_split(url):
    model, runs = adapted(), []
    before = copy.deepcopy(model.state_dict())
    model.first.register_forward_hook(lambda *_: runs.append(1))
    with connect(url, model) as split:
        runs.clear()
        assert not any(checked(split, model, X * scale).ran_locally for scale in range(5))
        assert len(runs) == 10 and model.training and not model.lora.merged
        zoo.assert_same(model.state_dict(), before, tolerance=0)
        model.share_memory().cache[7] = torch.ones(7)
        assert not checked(split, model.eval()).ran_locally


def test_packed_weights_and_plain_tensors_count_as_weights(url):
    with cutline.connect(url, "int8", model := quantised(0), cut="input", codec="raw") as split:
        assert not checked(split, model).ran_locally
    (trained := adapted()).loss += 1
    connect(url, trained).close()
    (other := adapted()).table[1] += 1e-3
    for name, model, named in (("int8", quantised(1), "_packed_params"), ("adapted", other, "table")):
        with pytest.raises(cutline.CutlineError, match=named) as refusal:
            cutline.connect(url, name, model)
        assert refusal.value.code == "weights_mismatch"
