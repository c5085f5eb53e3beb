"""What `--precision` rounds and what it leaves alone. A CPU's autocast stands in where there is no GPU."""

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import cutline
from cloud_server.models.captured import CapturedModel
from cloud_server.models.folders import KeptBundle
from dag.graph.nodes import INPUT
from shared.errors import BadOption
from shared.options import Serving
from tests import zoo
from tests.cloud_server.live import running
from tests.cloud_server.tails import CPU, DEVICES, StandIn, whole

HALVES = ["float16", "bfloat16"]

_HOST = """
import os, sys, torch
from dag.devices import as_captured
from dag.pytorch.devices import at_precision
b = torch.backends
kernels = [b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn]

def settings():
    found = [one.fp32_precision for one in (*kernels, b, b.cudnn, b.mkldnn.matmul)]
    for read in (lambda: b.cuda.matmul.allow_tf32, lambda: b.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:
            found.append("raises")
    return found

def check(line):
    exec(line)
    before = settings()
    for name in ("float32", "tf32", "float32"):
        with as_captured("cuda:0") if name == "float32" else at_precision(name, "cuda"):
            assert [one.fp32_precision == "tf32" for one in kernels] == [name == "tf32"] * 3, line
            if torch.cuda.is_available():
                x, w = torch.randn(8, 256, 16, 16), torch.randn(256, 256, 3, 3)
                for run in (torch.conv2d, lambda x, w: x.reshape(-1, 256) @ w.reshape(256, -1)):
                    exact = run(x.double(), w.double())
                    error = (run(x.cuda(), w.cuda()).cpu() - exact).norm() / exact.norm()
                    assert (error > 5e-5) == (name == "tf32" and torch.cuda.get_device_capability()[0] >= 8), line
        assert settings() == before, (line, before, settings())

for line in sys.argv[1:]:
    if not os.fork():
        check(line)
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_tf32_is_switched_and_restored_whichever_api_the_host_program_uses():
    lines = [
        "pass",
        "b.fp32_precision = 'tf32'",
        "b.fp32_precision = 'ieee'",
        "b.cudnn.fp32_precision = 'tf32'",
        "b.cudnn.conv.fp32_precision = 'ieee'",
        "b.cuda.matmul.fp32_precision = 'tf32'",
        "b.cuda.matmul.allow_tf32 = True",
        "b.cudnn.allow_tf32 = False; b.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('high')",
        "torch.set_float32_matmul_precision('medium')",
    ]
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", _HOST, *lines], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr


class Angles(nn.Module):
    """Like rotary embeddings: the sine of a large product has no right digit at half precision."""

    def __init__(self, how):
        super().__init__()
        self.how, self.project = how, nn.Linear(8, 8)
        self.register_buffer("rates", torch.rand(8, 8))

    def forward(self, x):
        if self.how == "cast":
            return (x.float() @ self.rates.to(torch.float32)).sin()
        if self.how == "cast for a child":
            return self.project(x.float()).sin()
        asks = self.how == "only if on" and not torch.is_autocast_enabled(x.device.type)
        with (
            nullcontext()
            if asks
            else torch.autocast("cuda" if self.how == "cuda" else x.device.type, enabled=False)
        ):
            return self.project(x @ self.rates).sin()


class Kept(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.angles, self.out = Angles(how), nn.Linear(8, 8)

    def forward(self, x):
        return self.out(self.angles(x))


class Squares(nn.Module):
    """Its layer's results are too large to square in float16."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)

    def forward(self, x):
        wide = self.first(x).float()
        return wide / (wide * wide).mean(1, keepdim=True).sqrt()


class Mixes(nn.Module):
    """`lerp` and `index_add` take no mix of dtypes."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)

    def forward(self, x):
        return x.index_add(1, torch.arange(8), torch.lerp(self.first(x), x, 0.5))


def error_at(bundle, device, precision, inputs, expected):
    tail = whole(bundle, device, precision, **({"capture": StandIn()} if device == CPU else {}))
    got = [tail(inputs, [leaf.shape for leaf in inputs]) for _ in range(4)][-1][0]
    return float((got.float().cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("how", ["off", "cuda", "only if on", "cast", "cast for a child", "squares", "mixes"])
@torch.no_grad()
def test_what_a_model_keeps_in_float32_stays_so_and_the_rest_is_rounded(how, device, tmp_path):
    model = {"squares": Squares, "mixes": Mixes}.get(how, lambda: Kept(how))().eval()
    x = torch.rand(4, 8) * 4000
    bundle = cutline.prepare(model, (torch.rand(4, 8),), tmp_path / "kept")
    for precision in HALVES:
        assert 1e-5 < error_at(bundle, device, precision, [x], model(x)) < 0.02


@pytest.fixture(scope="module")
def deberta(tmp_path_factory):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.DebertaV2Config(
        vocab_size=30,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        max_position_embeddings=16,
        **sizes,
    )
    model = transformers.DebertaV2Model(config).eval()
    inputs = [torch.randint(30, (2, 6)), (torch.arange(6) < torch.tensor([[6], [4]])).long()]
    bundle = cutline.prepare(model, tuple(inputs), tmp_path_factory.mktemp("deberta") / "deberta")
    return bundle, inputs, model(*inputs)[0].detach()


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("precision", HALVES)
def test_deberta_runs_at_half_precision(deberta, device, precision):
    bundle, inputs, expected = deberta
    assert bundle.manifest.replay is None
    assert 0 < error_at(bundle, device, precision, inputs, expected) < 0.02


@zoo.needs_gpu
def test_a_half_precision_server_starts_with_deberta(deberta):
    with running(deberta[0].folder, device="cuda", precision="float16") as live:
        assert 0.98 < live.http.get("/models/deberta").json()["precision_agreement"] < 1


def test_a_stored_bundle_that_does_not_say_what_to_keep_is_served_in_float32():
    bundle = KeptBundle(Path(__file__).parents[1] / "golden/v1/tiny")
    served = CapturedModel(bundle, Serving(precision="bfloat16", engine="walker"), CPU)
    assert served.precision == "float32"
    example = [torch.as_tensor(leaf) for leaf in bundle.example_inputs()]
    shapes = [leaf.shape for leaf in example]
    assert served.make_tail(bundle.cut(INPUT), served.precision)(example, shapes)
    with pytest.raises(BadOption, match="prepare again"):
        whole(bundle, precision="bfloat16")(example, shapes)
