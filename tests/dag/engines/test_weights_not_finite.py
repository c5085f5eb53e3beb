"""A NaN or an infinity in the weights gives torch's answer. The other weights are random."""

import math

import pytest
import torch
from torch import nn

import cutline
from cutline.server_process import ServerProcess
from tests import zoo


class Words(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.table, self.fc = nn.Embedding(500, 16), nn.Linear(16, 16)
        self.table.weight.data[499, 3] = value

    def forward(self, ids):
        return self.fc(self.table(ids)).relu().amax(1), self.table(ids).amax(2)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_row_that_the_example_does_not_look_up(tmp_path, value):
    model, plain, spoilt = (
        Words(value).requires_grad_(False),
        torch.tensor([[1, 2, 3]]),
        torch.tensor([[1, 499, 3]]),
    )
    bundle = cutline.prepare(model, (plain,), tmp_path / "words")
    assert bundle.manifest.no_onnx is None
    zoo.assert_every_cut(bundle, model, spoilt)
    with ServerProcess(bundle.folder) as server, cutline.connect(server.url, "words", cut="input") as split:
        for ids in (plain, spoilt):
            zoo.assert_same(split(ids), model(ids))
