import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

import cutline
from dag.engines.onnxruntime.graph import OnnxGraph
from tests.zoo import assert_every_cut


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.act = nn.Linear(8, 8), nn.GELU()

    def forward(self, x, mask):
        heads = self.act(self.project(x))[:, None]
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, mask[:, None])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attends, self.out = Attends(), nn.Linear(8, 8)

    def forward(self, x, mask):
        return self.out(self.attends(x, mask))


def causal(padding=0):
    mask = torch.ones(2, 5, 5, dtype=torch.bool).tril()
    mask[1, :, :padding] = False
    return mask


@pytest.fixture(scope="module")
def attends(tmp_path_factory):
    model = Attends().eval()
    bundle = cutline.prepare(
        model, (torch.randn(2, 5, 8), causal()), tmp_path_factory.mktemp("onnx") / "attends"
    )
    assert bundle.manifest.no_onnx is None
    return bundle, model


def test_a_query_that_sees_nothing_gives_what_torch_gives(attends):
    assert_every_cut(*attends, torch.randn(2, 5, 8), causal(padding=2))


@pytest.mark.parametrize("depth", [-1, 1])
def test_so_does_one_under_a_mask_of_floats(tmp_path, depth):
    def as_floats(mask):
        return torch.where(mask, 0.0, -torch.inf)

    model = Block().eval()
    bundle = cutline.prepare(model, (torch.randn(2, 5, 8), as_floats(causal())), tmp_path / "m", depth=depth)
    assert bundle.manifest.no_onnx is None
    assert_every_cut(bundle, model, torch.randn(2, 5, 8), as_floats(causal(padding=2)))


def test_attention_does_not_hide_a_nan(attends):
    x = torch.randn(2, 5, 8)
    x[0] = torch.nan
    assert_every_cut(*attends, x, causal())


def test_gelu_runs_as_one_kernel(attends, tmp_path):
    bundle, _ = attends
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(
        OnnxGraph(bundle).slice(bundle.inputs, bundle.graph.outputs).SerializeToString(), options
    )
    kernels = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert kernels & {"Gelu", "BiasGelu"} and not kernels & {"Erf", "IsNaN"}
