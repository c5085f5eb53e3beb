from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import cutline
from cutline.server_process import ServerProcess
from dag.capture.example import Example
from dag.capture.keywords import find_harmless_keywords
from dag.graph.fields import only_fields
from dag.pytorch.outline import outline_of
from shared.errors import BadInput, BadOption
from tests import zoo


class Tagger(nn.Module):
    """Its flag changes nothing on the example, it makes a missing mask from the padding, and it indexes its positions."""

    config = SimpleNamespace(pad_token_id=3, max_position_embeddings=10)

    def __init__(self):
        super().__init__()
        self.words, self.places, self.kinds = nn.Embedding(9, 4), nn.Embedding(10, 4), nn.Embedding(2, 4)
        self.out, self.extra = nn.Linear(4, 2), nn.Linear(4, 300)

    def forward(self, ids, attention_mask=None, token_type_ids=None, clip=False, scale=2):
        mask = ids != 3 if attention_mask is None else attention_mask
        kinds = torch.zeros_like(ids) if token_type_ids is None else token_type_ids
        x = (self.words(ids) + self.places(torch.arange(ids.shape[1]) + 2) + self.kinds(kinds)) * mask[
            ..., None
        ]
        return {"tags": self.out(x.clamp(-99, 99) if clip else x) * scale, "states": self.extra(x)}


IDS = torch.tensor([[1, 2, 4, 5], [6, 7, 8, 1]])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model, folder = Tagger().eval(), tmp_path_factory.mktemp("keywords")
    example = {"attention_mask": torch.ones_like(IDS), "scale": 2}
    bundle = cutline.prepare(model, (IDS,), folder / "tagger", example, outputs=["tags"])
    with ServerProcess(folder) as server:
        yield model, bundle, server.url


@pytest.mark.parametrize(("own", "cut"), [(False, "words"), (True, "words"), (True, "output")])
@torch.no_grad()
def test_only_keywords_that_change_nothing_may_come_or_go(served, own, cut):
    (model, _, url), ones = served, torch.ones_like(IDS)
    with cutline.connect(url, "tagger", model if own else None, cut=cut) as split:
        for more in ({}, {"clip": False, "scale": 2}, {"token_type_ids": ones * 0}, {"token_type_ids": None}):
            zoo.assert_same(split(IDS, ones, **more), {"tags": model(IDS, ones)["tags"]})
        zoo.assert_same(split(IDS[:1], ones[:1])["tags"], model(IDS[:1], ones[:1])["tags"])
        for name, value in (("clip", True), ("scale", 3), ("token_type_ids", ones), ("unknown", None)):
            with pytest.raises(BadInput, match=name):
                split(IDS, ones, **{name: value})
        for arguments in ((IDS,), (IDS, None)):
            with pytest.raises(BadInput, match="attention_mask"):
                split(*arguments)
        with pytest.raises(BadInput, match=r"12 tokens.* at most 8"):
            split(IDS.repeat(1, 3), ones.repeat(1, 3))


def test_other_outputs_are_not_in_the_bundle(served, tmp_path):
    model, bundle, _ = served
    assert "out" in bundle.cuts and "extra" not in bundle.graph.args and len(bundle.graph.outputs) == 1
    with pytest.raises(BadOption, match="Did you mean 'tags'"):
        cutline.prepare(model, (IDS,), tmp_path / "typo", outputs=["tag"])
    with pytest.raises(BadOption, match="no fields"):
        cutline.prepare(nn.Identity(), (IDS,), tmp_path / "lone", outputs=["tags"])


@dataclass(frozen=True)
class Pair:
    a: int
    b: int


def test_a_result_keeps_its_type():
    named = namedtuple("Named", "a b")
    assert only_fields(Pair(1, 2), ["b"]) == Pair(None, 2)
    assert only_fields(named(1, 2), ["a"])._asdict() == {"a": 1, "b": None}
    assert only_fields((1, 2), ["1"]) == (None, 2)
    assert only_fields([{"a": 1, "b": 2}] * 2, ["a"]) == [{"a": 1}] * 2


class Strided(nn.Module):
    """As YOLO's head fills its strides."""

    def __init__(self):
        super().__init__()
        self.conv, self.strides = nn.Conv2d(3, 2, 3, 2), torch.tensor([8.0, 16.0])

    def forward(self, x):
        x = self.conv(x).flatten(2)
        return x * x.new_full((x.shape[2],), self.strides[0]) + torch.full((x.shape[2],), self.strides[1])


def test_a_tensor_filled_from_a_tensor_gets_an_onnx_engine(tmp_path):
    model = Strided().eval()
    bundle = cutline.prepare(model, (zoo.image(),), tmp_path / "strided")
    assert bundle.manifest.no_onnx is None
    zoo.assert_every_cut(bundle, model, zoo.image(1, height=20))


class Anchored(nn.Module):
    """As YOLO's head makes its anchors again only when the size changes. `classes` is a size that is no cache."""

    def __init__(self):
        super().__init__()
        self.conv, self.shape, self.classes = nn.Conv2d(3, 2, 3, 2), None, torch.Size([2])

    def forward(self, x):
        x = self.conv(x)
        if self.shape != x.shape:
            self.anchors, self.shape = (
                torch.arange(x.shape[2] * x.shape[3]).type_as(x) + x.new_ones(1),
                x.shape,
            )
        return x.flatten(2) * self.classes.numel() + self.anchors


@pytest.mark.parametrize(("rows", "used_at"), [(1, None), (1, 1), (1, 2), (2, 2)])
def test_a_model_that_remembers_its_last_size_takes_any_batch(tmp_path, rows, used_at):
    model = Anchored().eval()
    if used_at:
        model(zoo.image(batch=used_at))
    bundle = cutline.prepare(model, (zoo.image(batch=rows),), tmp_path / "anchored")
    assert bundle.by_row(bundle.graph.outputs)
    for batch in (1, 2, 5):
        zoo.assert_every_cut(bundle, model, zoo.image(1, batch, height=20))


def test_a_model_without_a_config_is_not_taken_to_follow_its_conventions(served, monkeypatch):
    model, _, _ = served
    monkeypatch.delattr(Tagger, "config")
    example = Example(model, (IDS, torch.ones_like(IDS)), {})
    signature = example.signature
    find_harmless_keywords(signature, example, example.run(example.leaves))
    assert not signature.neutrals and signature.defaults["clip"] == [False]


def test_an_outline_has_numbers_and_no_text():
    model = nn.Sequential(nn.Conv1d(1, 1, 3, 2))
    model.seen, model.paths, model.count = {"/home/list.csv": 1}, ["/home"], 3
    attributes = outline_of(model).attributes
    assert attributes[""] == {"count": 3} and attributes["0"]["stride"]["items"] == [2]
