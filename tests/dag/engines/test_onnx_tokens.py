import pytest
import torch
from torch import nn

import cutline
from dag.engines.onnxruntime.graph import OnnxGraph
from tests.zoo import assert_every_cut


class Encoder(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.norm, self.out = read, nn.LayerNorm(8), nn.Linear(8, 3)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.places = nn.Parameter(torch.randn(5, 8))

    def forward(self, x):
        x = x.cumsum(1) + self.places + x.mean(1, keepdim=True)
        return self.read(self, self.norm(x + self.mlp(x) + x.amax(1, keepdim=True)))


READERS = {
    "first": (lambda model, x: model.out(x[:, 0, :]), True),
    "last": (lambda model, x: model.out(x[:, -1]), True),
    "second": (lambda model, x: model.out(x[:, 1]), False),
    "first of the rest": (lambda model, x: model.out(x[:, 1:][:, 0]), False),
    "both ends": (lambda model, x: model.out(x[:, 0] + x[:, -1]), False),
    "all are returned": (lambda model, x: (model.out(x[:, 0]), x), False),
    "a weight per token": (lambda model, x: model.out((x * model.places)[:, -1]), False),
}


@pytest.mark.parametrize("reader", READERS)
def test_tokens_are_dropped_early_only_where_nothing_reads_them(reader, tmp_path):
    read, dropped = READERS[reader]
    model = Encoder(read).eval()
    bundle = cutline.prepare(model, (torch.randn(2, 5, 8),), tmp_path / "encoder")
    assert bundle.manifest.no_onnx is None
    whole = OnnxGraph(bundle).slice(bundle.inputs, bundle.graph.outputs).graph
    first_product = next(node for node in whole.node if node.op_type == "MatMul")
    assert ("_token" in first_product.input[0]) == dropped
    assert_every_cut(bundle, model, torch.randn(3, 5, 8))
