import json

import pytest
import torch
import typer
from torch import nn
from typer.testing import CliRunner

from cutline.cli.memory import memory
from dag.capture.build import Recipe, build_bundle
from dag.profiling.memory import Workload, bundle_memory, model_memory
from shared.errors import BadInput, CaptureError


def mlp():
    return nn.Sequential(
        nn.Linear(10, 100, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(100, 5, bias=False)
    ).eval()


EXAMPLE = [torch.ones(1, 1, 10)]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return build_bundle(mlp(), EXAMPLE, {}, tmp_path_factory.mktemp("memory") / "mlp", Recipe())


def test_tensors_are_freed_after_their_last_use_and_views_are_free():
    needs = model_memory(mlp(), EXAMPLE, Workload())
    assert [row.live_bytes for row in needs.layers] == [40, 440, 840, 440, 460]
    assert (needs.weight_bytes, needs.activation_bytes, needs.peak_bytes) == (6000, 860, 6840)
    assert needs.peak_layer == "1"
    # Autograd keeps the input and the ReLU's output.
    assert needs.training_bytes == 4 * 6000 + 440 + 840


def test_each_side_holds_its_own_weights_and_tensors():
    sides = {r.cut: (r.device_bytes, r.server_bytes) for r in model_memory(mlp(), EXAMPLE, Workload()).layers}
    assert sides["input"] == (40, 6840)
    assert sides["0"] == (4440, 2000 + 400 + 400 + 20)
    assert sides["2"] == (4840, 2000 + 400 + 20)
    assert sides["output"] == (6840, 0)


def test_temporaries_inside_a_layer_count():
    model = nn.Sequential(Function(lambda x: x.repeat(1, 1, 100).sum(-1)))
    assert model_memory(model, EXAMPLE, Workload()).peak_activation_bytes == 40 + 4000 + 4


def test_a_bundle_and_its_model_agree_at_a_batch_that_no_machine_holds(bundle):
    workload = Workload(batch=10**10, dtype=torch.float16)
    needs = bundle_memory(bundle, workload)
    assert needs.peak_bytes == 3000 + 420 * 10**10
    assert needs == model_memory(mlp(), EXAMPLE, workload)


def test_what_shapes_cannot_tell_is_refused(bundle):
    with pytest.raises(BadInput, match="the bundle takes"):
        bundle_memory(bundle, Workload(shape=(1, 1, 11)))
    with pytest.raises(CaptureError, match=r"layer '0'.*needs real data"):
        model_memory(nn.Sequential(Function(torch.nonzero)), EXAMPLE, Workload())


def test_the_command_says_whether_it_fits(bundle):
    app = typer.Typer()
    app.command()(memory)
    assert "inference fits, training fits" in CliRunner().invoke(app, [str(bundle.folder)]).output
    arguments = ["torchvision:squeezenet1_1", "--batch", "100000000", "--size", "64,96", "--json"]
    report = json.loads(CliRunner().invoke(app, arguments).stdout)
    assert report["input_shapes"] == [[10**8, 3, 64, 96]]
    assert report["fits"]["RAM"]["inference"] is False
