"""Which cuts `keep_input` may choose. Every model has random weights, unless it is named by a source."""

import json
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from torch import nn

import cutline
from cloud_server.models.folders import KeptBundle
from dag.bundle.reader import Bundle
from dag.planning.costs import Machine, bundle_costs
from dag.planning.planner import Planner
from dag.planning.timing import Conditions
from dag.privacy.decoder import Decoder
from dag.privacy.layout import Layout
from dag.privacy.pictures import made_up_picture
from shared.errors import NoPlan
from shared.messages import Engine
from shared.options import LINKS, Goal
from tests import zoo

KEEP = Goal(keep_input=True)


def allowed(bundle, **goal):
    return {plan.first.cut for plan in Planner(bundle_costs(bundle), Goal(keep_input=True, **goal)).allowed}


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Edges(nn.Module):
    """How sharply each place differs from its neighbour, which tells a linear decoder nothing of its brightness."""

    def forward(self, x):
        return (x - x.roll(1, -1)).abs()


def convolutions(channels=3, before=None, between=None):
    """`shown` shows the picture, and `hidden` does not."""
    return chain(
        before=Apply(before or (lambda x: x)),
        conv=nn.Conv2d(channels, 16, 2, 2),
        between=Apply(between or (lambda x: x)),
        shown=nn.ReLU(),
        edges=Edges(),
        mix=nn.Conv2d(16, 4, 1),
        hidden=nn.ReLU(),
        pool=nn.AdaptiveAvgPool2d(1),
        flat=nn.Flatten(),
        fc=nn.Linear(4, 3),
    )


@pytest.mark.parametrize(
    ("example", "options"),
    [
        (zoo.image(), {}),
        (zoo.image(batch=3, height=24, width=40), {}),
        (torch.rand(1, 1, 28, 28), {"channels": 1}),
        (torch.full((1, 32, 32, 3), 200).byte(), {"before": lambda x: x.permute(0, 3, 1, 2) / 255}),
    ],
    ids=["normalised", "a wide batch", "grey", "bytes with channels last"],
)
def test_a_cut_is_allowed_once_the_picture_cannot_be_rebuilt(tmp_path, example, options):
    cuts = allowed(cutline.prepare(convolutions(**options), (example,), tmp_path / "m"))
    assert cuts >= {"hidden", "pool", "output"} and not cuts & {"input", "conv", "shown"}


@pytest.mark.parametrize("shuffle", [lambda x: x.flip(-1), lambda x: x.transpose(2, 3)])
def test_a_map_whose_places_are_moved_does_not_pass_for_hidden(tmp_path, shuffle):
    assert "shown" not in allowed(
        cutline.prepare(convolutions(between=shuffle), (zoo.image(),), tmp_path / "m")
    )


def test_a_flattened_picture_stays_private_through_a_perceptron(tmp_path):
    model = chain(flat=nn.Flatten(), wide=nn.Linear(3072, 256), act=nn.ReLU(), fc=nn.Linear(256, 3))
    assert allowed(cutline.prepare(model, (zoo.image(),), tmp_path / "m")) == {"output"}


class Tokens(nn.Module):
    def __init__(self, arrange):
        super().__init__()
        self.patches, self.others = nn.Conv2d(3, 24, 4, 4), nn.Parameter(torch.randn(1, 5, 24))
        self.shown, self.mix, self.hidden = nn.GELU(), nn.Linear(24, 6), nn.GELU()
        self.fc, self.arrange = nn.Linear(6, 3), arrange

    def forward(self, x):
        x = self.shown(self.arrange(self.patches(x).permute(0, 2, 3, 1), self.others))
        return self.fc(self.hidden(self.mix((x - x.roll(1, -2)).abs()))).flatten(1).mean(1)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x, others: torch.cat([others, x.flatten(1, 2)], 1),
        lambda x, others: torch.cat([others[:, :1], x.flatten(1, 2), others[:, 1:]], 1),
        lambda x, others: x,
    ],
    ids=["registers first", "registers last", "channels last"],
)
def test_tokens_and_maps_with_channels_last_are_measured(tmp_path, arrange):
    bundle = cutline.prepare(Tokens(arrange), (zoo.image(height=32, width=48),), tmp_path / "m")
    assert 0.5 < bundle.info(("shown", 0)).leaks["x"] < 1
    assert "hidden" in allowed(bundle) and "shown" not in allowed(bundle)


class Skip(nn.Module):
    """The map that shows the picture is used again, beside two branches that hide it."""

    def __init__(self):
        super().__init__()
        self.stem, self.edges = chain(conv=nn.Conv2d(3, 16, 2, 2), act=nn.ReLU()), Edges()
        self.left, self.right = (chain(conv=nn.Conv2d(16, 2, 1), act=nn.ReLU()) for _ in range(2))
        self.squeeze, self.hidden, self.fc = nn.AdaptiveAvgPool2d(1), nn.ReLU(), nn.Conv2d(2, 3, 1)

    def forward(self, x):
        x = self.stem(x)
        edges = self.edges(x)
        return self.fc(self.hidden(self.left(edges) + self.right(edges) + self.squeeze(x)[:, :2]))


def test_no_prefix_and_no_minimum_cut_sends_a_skip_connection_that_shows_the_picture(tmp_path):
    bundle = cutline.prepare(Skip(), (zoo.image(),), tmp_path / "m")
    assert "hidden" in allowed(bundle) and "left.act" not in allowed(bundle)
    slow = Machine({Engine(): dict.fromkeys(bundle.graph.layers, 1000.0)})
    costs = replace(bundle_costs(bundle), device=slow)
    cut = bundle.cut(Planner(costs, KEEP).best(Conditions(LINKS["lan"])).first.cut)
    assert not cut.local and {"left.act", "right.act", "squeeze"} <= cut.device


def test_a_cut_is_ruled_out_if_the_server_would_compute_the_picture_from_it(tmp_path):
    scramble = Apply(lambda x: x * torch.tensor([1.0, -1.0]).repeat(8))
    model = chain(conv=nn.Conv2d(3, 16, 2, 2), act=nn.Tanh(), there=scramble, back=Apply(scramble.function))
    assert allowed(cutline.prepare(model.append(nn.Conv2d(16, 8, 1)), (zoo.image(),), tmp_path / "m")) == {
        "output"
    }


class Branching(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        x = self.layers(x)
        return x if x.sum() > 0 else -x


def words():
    return chain(
        embed=nn.Embedding(50, 8),
        norm=nn.LayerNorm(8),
        up=nn.Linear(8, 16),
        act=nn.GELU(),
        fc=nn.Linear(16, 3),
    )


def test_a_replayed_model_is_measured_too_and_a_stored_one_when_it_is_trusted(tmp_path, fresh_home):
    bundle = cutline.prepare(Branching(convolutions()), (zoo.image(),), tmp_path / "m")
    cuts = allowed(bundle)
    assert bundle.manifest.replay and "layers.hidden" in cuts and not cuts & {"layers.conv", "layers.shown"}
    text = cutline.prepare(Branching(words()), (torch.tensor([[3, 14, 15]]),), tmp_path / "t")
    assert allowed(text) == {"layers.act", "output"}

    manifest = json.loads(bundle.manifest_bytes)
    for info in (info for node in manifest["nodes"].values() for info in node["outputs"]):
        del info["leaks"]
    (bundle.folder / "manifest.json").write_text(json.dumps(manifest))
    assert allowed(Bundle(bundle.folder)) == allowed(KeptBundle(bundle.folder)) == {"output"}
    cuts = allowed(KeptBundle(bundle.folder, trust_code=True))
    assert "layers.hidden" in cuts and not cuts & {"layers.conv", "layers.shown"}


def sound():
    return chain(conv=nn.Conv1d(20, 8, 3), norm=nn.BatchNorm1d(8), act=nn.SiLU(), fc=nn.Conv1d(8, 3, 1))


def vectors():
    return chain(squash=nn.Tanh(), a=nn.Linear(6, 8), b=nn.Linear(8, 8), act=nn.ReLU(), fc=nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("model", "example"),
    [(words, torch.tensor([[3, 14, 15]])), (sound, torch.ones(1, 20, 30)), (vectors, torch.ones(2, 6))],
)
def test_another_input_must_pass_weights_and_an_activation(tmp_path, model, example):
    assert allowed(cutline.prepare(model(), (example,), tmp_path / "m")) == {"act", "output"}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.age, self.fc = words(), nn.Linear(1, 3), nn.Linear(3, 2)

    def forward(self, ids, age):
        return self.fc(self.text(ids).mean(1) + self.age(age))


def test_each_input_is_judged_by_itself_and_may_send_lets_one_go(tmp_path):
    bundle = cutline.prepare(Towers(), (torch.tensor([[3, 14, 15]]), torch.ones(1, 1)), tmp_path / "m")
    assert allowed(bundle) == {"output"}
    cuts = allowed(bundle, may_send=["age"])
    assert {"text.act", "age", "add"} <= cuts and "text.up" not in cuts


def test_a_named_cut_is_obeyed_unless_it_sends_the_input_itself(tiny):
    costs, now = bundle_costs(tiny), Conditions(LINKS["lan"])
    assert "stem.1" not in allowed(tiny)
    assert Planner(costs, KEEP, tiny.cut("stem.1")).best(now).first.cut == "stem.1"
    with pytest.raises(NoPlan, match="keep_input"):
        Planner(costs, KEEP, tiny.cut("input")).best(now)


def test_a_decoder_rebuilds_a_picture_in_colour_from_its_projected_patches():
    projection = nn.Conv2d(3, 96, 4, 4).requires_grad_(False)
    decoder = Decoder(Layout((96, 8, 8), (1, 2), 0, 8, 8), height=32, places=64)
    *known, other = (made_up_picture(seed, 32, 32) for seed in range(20))
    for picture in known:
        decoder.learn(projection(picture), picture)
    assert (decoder.rebuild(projection(other)) - other).abs().mean() < 0.03


def test_a_replayed_cut_is_measured_at_its_own_call_of_a_shared_module(tmp_path):
    class Sharing(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.act, self.fc = nn.Embedding(50, 8), nn.GELU(), nn.Linear(8, 3)
            self.block = nn.Sequential(nn.Linear(8, 8), self.act)

        def forward(self, ids):
            x = self.fc(self.act(self.block(self.embed(ids))))
            return x if x.sum() > 0 else -x

    bundle = cutline.prepare(Sharing(), (torch.tensor([[3, 14, 15]]),), tmp_path / "m", depth=1)
    assert bundle.manifest.replay and allowed(bundle) == {"block", "act", "output"}
