"""A bundle stores none of its example's values. All weights are random."""

import pickle

import pytest
import torch
import transformers
from torch import nn

import cutline
from dag.capture.example import Example
from dag.capture.made_up import made_up
from dag.pytorch.outline import outline_of
from dag.pytorch.tensors import to_tensors
from shared import codecs
from shared.errors import BadInput
from tests import zoo


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def stand_ins(model, *args, **kwargs):
    return made_up(Example(model, args, kwargs), outline_of(model))


def packed_bytes(tensor):
    return codecs.encoded_bytes(codecs.encode(tensor.numpy(), codecs.PIXELS))


def test_a_photo_is_not_stored_and_its_sizes_are(tmp_path):
    # Prepared here, since the size under `pixels` depends a little on the images that were encoded before.
    tiny = cutline.prepare(zoo.tiny_model(), (zoo.image(),), tmp_path / "tiny")
    real, (stored,) = zoo.image(), to_tensors(tiny.example_inputs())
    assert stored.shape == real.shape
    torch.testing.assert_close(to_tensors(tiny.example_outputs()), [zoo.tiny_model()(stored).detach()])
    assert tiny.info(tiny.inputs[0]).packed_bytes["pixels"] == packed_bytes(real)
    assert packed_bytes(stored) == pytest.approx(packed_bytes(real), rel=0.1)
    # Another photo of the same range gives the same picture, but for its amount of noise.
    (other,) = stand_ins(zoo.tiny_model(), real.flip(2))
    assert torch.corrcoef(torch.stack([stored.flatten(), other.flatten()]))[0, 1] > 0.99


def test_a_text_is_not_stored_and_keeps_the_tokens_that_the_model_needs():
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    }
    model = transformers.BartForSequenceClassification(
        transformers.BartConfig(vocab_size=900, use_cache=False, **sizes)
    )
    texts = (
        torch.tensor([[0, 713, 16, 899, 2], [0, 45, 2, 1, 1]]),
        torch.tensor([[0, 5, 600, 77, 2], [0, 9, 2, 1, 1]]),
    )
    first, second = (stand_ins(model, input_ids=ids, attention_mask=(ids != 1).long()) for ids in texts)
    torch.testing.assert_close(first, second)
    assert model(*first).logits.isfinite().all() and (first[0] == 2).sum() == 2


def test_a_row_of_a_table_leaves_no_value_behind():
    rows = torch.tensor([[61.0, 1, 0, 120.5, 7, 3]]), torch.tensor([[23.0, 0, 1, 99, 70, 0]])
    torch.testing.assert_close(*(stand_ins(nn.Linear(6, 2), row) for row in rows))


def test_boxes_ids_and_lengths_are_valid():
    table = nn.EmbeddingBag(7, 2)

    def check(boxes, ids, offsets, frames, lengths):
        assert (
            (boxes[:, 0] == 0).all() and (boxes[:, 3:] > boxes[:, 1:3]).all() and lengths.sum() == len(frames)
        )
        return table(ids, offsets)

    real = (
        torch.tensor([[0.0, 3, 4, 20, 30]]),
        torch.tensor([6, 1, 3]),
        torch.tensor([0, 2]),
        torch.rand(9, 2),
        torch.tensor([2, 7]),
    )
    leaves = stand_ins(Calls(check), *real)
    assert check(*leaves).shape == (2, 2)
    assert list(map(torch.equal, leaves, real)) == [False, False, False, False, True]


def test_a_model_that_takes_no_made_up_input_is_refused():
    secret = torch.randn(1, 9)

    def check(x):
        assert torch.equal(x, secret)
        return x

    with pytest.raises(BadInput, match="refuses all that were tried"):
        stand_ins(Calls(check), secret)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.bright, self.dark, self.seen = nn.Linear(6, 2), nn.Linear(6, 2), []

    def forward(self, x):
        self.seen.append(x)
        return self.bright(x) if x.min() > -0.1 else self.dark(x)


def test_a_replayed_model_is_stored_without_its_memory_of_the_example(tmp_path):
    real = torch.tensor([[0.3, 0.9, 0.2, -0.01, 0.6, 0.5]])
    bundle = cutline.prepare(Remembers(), (real,), tmp_path / "m")
    (stored,), model = to_tensors(bundle.example_inputs()), pickle.loads(bundle.read("model.pkl"))
    assert not torch.isin(stored, real).any() and all(torch.equal(x, stored) for x in model.seen)
    torch.testing.assert_close(to_tensors(bundle.example_outputs()), [model.bright(stored).detach()])
