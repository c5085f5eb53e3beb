import itertools
import json
import random

import pytest
import torch
from torch import nn

import cutline
from dag.bundle.calls import bind
from dag.bundle.reader import Bundle
from dag.engines.backend import open_backend
from dag.engines.pickles import bundle_layer
from dag.engines.walker.walk import Walker
from dag.graph.cuts import make_cut, resolve_cut
from dag.graph.nodes import Graph
from dag.layers import OpLayer
from tests import awkward, zoo
from tests.zoo import assert_every_cut


def test_layers_are_named_by_module_and_stock_ones_stay_themselves(tiny):
    assert tiny.cuts[:6] == ["input", "stem.0", "stem.1", "block.conv1", "block.bn", "block.relu"]
    relu, add = (bundle_layer(tiny, f"layers/{name}.pkl") for name in ("stem.1", "block.add"))
    assert type(relu) is nn.ReLU and not relu.inplace
    assert type(add) is OpLayer and add(torch.ones(1), torch.ones(1)).item() == 2
    assert "stem.1 block.conv1 block.add\n" in (tiny.folder / "dag").read_text()


def test_blocks_and_vanished_layers_name_the_cut_at_their_end(tiny):
    assert tiny.cut("block").key == "block.relu@1"
    assert tiny.cut("drop").key == "flatten"
    assert tiny.cut("fc").local
    assert len(tiny.cut("block.conv2").crossing) == 2


def test_image_size_and_batch_vary_after_prepare(tiny):
    assert tiny.manifest.no_onnx is None
    assert_every_cut(tiny, zoo.tiny_model(), zoo.image(1, batch=3, height=17, width=40))


def test_cuts_that_are_not_prefixes_run(tiny):
    assert "left" not in tiny.cut("input+right").device
    assert_every_cut(tiny, zoo.tiny_model(), zoo.image(2), cuts=["input+right", "left+right"])


def test_depth_limits_how_far_modules_are_opened(tmp_path):
    model = zoo.tiny_model()
    bundle = cutline.prepare(model, (zoo.image(),), tmp_path / "one", depth=1)
    assert bundle.cuts == ["input", "stem", "block", "left", "right", "cat", "pool", "flatten", "output"]
    assert_every_cut(bundle, model, zoo.image(1))
    assert cutline.prepare(model, (zoo.image(),), tmp_path / "none", depth=0).cuts == ["input", "output"]


def test_a_model_in_training_mode_is_captured_in_eval_and_left_as_it_was(tiny, tmp_path):
    model = zoo.tiny_model().train()
    model.stem.eval()
    flags, state = (
        [m.training for m in model.modules()],
        {k: v.clone() for k, v in model.state_dict().items()},
    )
    random_state = torch.get_rng_state()
    bundle = cutline.prepare(model, (zoo.image(),), tmp_path / "again")
    assert bundle.fingerprint == tiny.fingerprint
    assert [m.training for m in model.modules()] == flags
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


class Branching(awkward.Base):
    def __init__(self, test):
        super().__init__()
        self.test = test

    def forward(self, x):
        return self.a(x) if self.test(x) else self.b(x)


@pytest.mark.parametrize(
    ("test", "example", "same_side", "other_side"),
    [
        (lambda x: x.shape[1] > 4, (1, 8, 6), (3, 5, 6), (1, 4, 6)),
        (lambda x: x.shape[0] == 1, (1, 3, 6), (1, 9, 6), (2, 3, 6)),
        (lambda x: x.shape[0] == 1, (4, 3, 6), (2, 9, 6), (1, 3, 6)),
        (lambda x: x.shape[1] % 2 == 0, (2, 4, 6), (1, 10, 6), (2, 5, 6)),
        (lambda x: len(x) < 3, (1, 4, 6), (1, 2, 6), (3, 4, 6)),
        (lambda x: x.squeeze().ndim == 3, (2, 4, 6), (5, 3, 6), (1, 4, 6)),
    ],
)
def test_a_branch_on_a_shape_is_honoured_or_refused(tmp_path, test, example, same_side, other_side):
    model = Branching(test).eval()
    bundle = cutline.prepare(model, (torch.randn(example),), tmp_path / "m")
    assert_every_cut(bundle, model, torch.randn(same_side))
    with pytest.raises(cutline.CutlineError, match=r"[Pp]repare (it|the model) again"):
        bind(bundle.manifest, (torch.randn(other_side),), {})


def test_the_callers_autocast_is_captured(tmp_path):
    model, x = awkward.Repeated().eval(), torch.randn(2, 6)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        bundle = cutline.prepare(model, (torch.randn(1, 6),), tmp_path / "m")
        expected = model(x)
    assert expected.dtype == torch.bfloat16
    zoo.assert_same(zoo.run_split(bundle, open_backend(bundle), bundle.cuts[2], x), expected)


def test_a_branch_on_batch_one_is_kept_even_where_the_example_shows_no_difference(tmp_path):
    class Clamping(awkward.MadeInside):
        def forward(self, x):
            result = super().forward(x)[0]
            return result.clamp(max=1e4) if x.shape[0] == 1 else result

    model = Clamping()
    assert_every_cut(
        cutline.prepare(model, (torch.randn(1, 6),), tmp_path / "m"), model, torch.randn(1, 6) * 1e8
    )


class Noisy(awkward.Base):
    def forward(self, x):
        return self.a(x) + torch.randn(6)


class Counting(awkward.Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.a(x)


@pytest.mark.parametrize(("kind", "message"), [(Noisy, "two answers"), (Counting, "writes to 'calls'")])
def test_a_model_that_no_split_can_match_is_refused_and_the_old_bundle_stays(tmp_path, kind, message):
    old = cutline.prepare(awkward.NoLayers(), (torch.randn(1, 6),), tmp_path / "m")
    with pytest.raises(cutline.CutlineError, match=message):
        cutline.prepare(kind(), (torch.randn(1, 6),), tmp_path / "m")
    assert Bundle(tmp_path / "m").fingerprint == old.fingerprint
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_a_folder_that_is_not_a_bundle_is_never_replaced(tmp_path):
    (tmp_path / "thesis.txt").write_text("keep")
    with pytest.raises(cutline.CutlineError, match="not a bundle"):
        cutline.prepare(awkward.NoLayers(), (torch.randn(1, 6),), tmp_path)
    assert (tmp_path / "thesis.txt").read_text() == "keep"


def test_labels_must_fit_the_classifier(tmp_path):
    with pytest.raises(cutline.CutlineError, match="2 labels, but the model scores 10"):
        cutline.prepare(zoo.tiny_model(), (zoo.image(),), tmp_path / "m", labels=["a", "b"])


def test_only_independent_rows_are_marked_for_batching(tiny, tmp_path):
    class Mixing(awkward.Base):
        def forward(self, x):
            return self.b(self.a(x).cumsum(0))

    mixing = cutline.prepare(Mixing(), (torch.randn(1, 6),), tmp_path / "m")
    assert tiny.info(tiny.graph.outputs[0]).rowwise
    assert not mixing.info(mixing.graph.outputs[0]).rowwise


def test_a_rearranged_or_rescaled_input_is_still_the_input(tmp_path):
    class Wrapped(awkward.Base):
        def forward(self, x):
            flat = torch.einsum("nab->nba", torch.divide(x - x.mean(), 2)).flatten(1)
            return self.b(self.a(flat) + flat)

    bundle = cutline.prepare(Wrapped(), (torch.randn(2, 2, 3),), tmp_path / "m")
    exposing = {node for node in bundle.graph.layers if bundle.info((node, 0)).exposes_input}
    assert exposing >= {"sub", "divide", "einsum"} and not exposing & {"a", "add", "b"}


@pytest.mark.parametrize("damage", ["layer", "dag", "manifest", "newer"])
def test_a_damaged_bundle_is_named(tmp_path, damage):
    bundle = cutline.prepare(nn.Sequential(nn.Linear(6, 6)), (torch.randn(1, 6),), tmp_path / "m")
    manifest = json.loads(bundle.manifest_bytes)
    file, content, message = {
        "layer": ("layers/0.pkl", "junk", "0.pkl does not match its checksum"),
        "dag": ("dag", "input output\noutput\n", "dag does not match its checksum"),
        "manifest": ("manifest.json", "[1", "manifest.json cannot be read"),
        "newer": ("manifest.json", json.dumps(manifest | {"format_version": 99}), "Upgrade Cutline"),
    }[damage]
    (bundle.folder / file).write_text(content)
    with pytest.raises(cutline.CutlineError, match=message):
        cutline.create_app(bundle.folder)


class RandomModel(nn.Module):
    STEPS = (
        lambda layer, a, b: layer(a),
        lambda layer, a, b: layer(a) + b,
        lambda layer, a, b: a * b.sigmoid(),
        lambda layer, a, b: layer(torch.cat([a[:, :2], b[:, 2:]], 1)).relu_(),
        lambda layer, a, b: a.view(-1, 2, 3).flip(1).flatten(1),
        lambda layer, a, b: layer(a).mul_(b.mean()),
    )

    def __init__(self, seed):
        super().__init__()
        chance = random.Random(seed)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(5))
        self.plan = [[chance.randrange(n) for n in (len(self.STEPS), 5, made, made)] for made in range(1, 11)]

    def forward(self, x):
        values = [x]
        for step, layer, first, second in self.plan:
            values.append(self.STEPS[step](self.layers[layer], values[first], values[second]))
        return values[-1], values[-2] + values[-3]


@pytest.mark.parametrize("seed", range(6))
def test_random_branching_models_match_at_every_cut(tmp_path, seed):
    model = RandomModel(seed).eval()
    bundle = cutline.prepare(model, (torch.randn(1, 6),), tmp_path / "m")
    graph = bundle.graph
    assert bundle.manifest.no_onnx is None
    frontiers = [random.Random(seed + n).sample(graph.layers, 2) for n in range(6)]
    others = [
        make_cut(graph, set(graph.between((), [(n, 0) for n in pair])) - graph.constant).name
        for pair in frontiers
    ]
    assert_every_cut(bundle, model, torch.randn(3, 6), cuts=bundle.cuts + others)


def test_an_encoder_that_zeroes_padding_only_in_eager_mode_is_not_captured(tmp_path):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
            self.out = nn.Linear(8, 2)

        def forward(self, x, padding):
            return self.out(self.encoder(x, src_key_padding_mask=padding).mean(1))

    bundle = cutline.prepare(
        Pooled(), (torch.randn(2, 5, 8), torch.zeros(2, 5, dtype=torch.bool)), tmp_path / "m"
    )
    assert "differs from the model" in bundle.manifest.replay.reason


def test_a_torchscript_model_is_refused_in_one_line(tmp_path):
    with pytest.raises(cutline.CutlineError, match="TorchScript"):
        cutline.prepare(torch.jit.ScriptModule(), (torch.ones(2),), tmp_path / "m")


def test_a_graph_5000_layers_deep_is_cut_and_walked_without_recursion():
    names = ["input", *map(str, range(5000)), "output"]
    graph = Graph({"input": []} | {after: [(before, 0)] for before, after in itertools.pairwise(names)})
    step = OpLayer(json.dumps({"steps": [["aten.add.Tensor", [{"slot": 0}, 1], {}]], "results": [1]}), [])
    layers, cut, cpu = dict.fromkeys(graph.layers, step), resolve_cut(graph, "2999"), torch.device("cpu")
    middle = Walker(graph, [("input", 0)], cut.crossing, layers, cpu)([torch.zeros(1)], [])
    assert middle[0].item() == 3000
    assert Walker(graph, cut.crossing, cut.returned, layers, cpu)(middle, [])[0].item() == 5000
