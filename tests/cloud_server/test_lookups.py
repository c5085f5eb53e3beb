import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cutline
from cutline.server_process import ServerProcess
from dag.engines.walker.lookups import CheckedLookups
from shared.errors import CutlineError, LayerFailed
from tests import zoo
from tests.cloud_server.tails import CPU, CUDA, DEVICES, StandIn, whole

# Each takes a table of 5 x 7 and two indices, which are good from 0 to 4.
LOOKUPS = {
    "embedding": lambda t, i: F.embedding(i, t),
    "embedding with max_norm": lambda t, i: F.embedding(i, t.clone(), max_norm=1),
    "embedding_bag": lambda t, i: F.embedding_bag(i[None], t),
    "embedding_bag's offsets": lambda t, i: F.embedding_bag(i.new_ones(4), t, i),
    "take_along_dim": lambda t, i: torch.take_along_dim(t, i[:, None], 0),
    "take": lambda t, i: t[:, 0].take(i),
    "put": lambda t, i: t[:, 0].put(i, t[0, :2]),
    "subscript": lambda t, i: t[i],
    "index_select": lambda t, i: t.index_select(dim=0, index=i),
    "gather": lambda t, i: torch.gather(input=t, dim=0, index=i[:, None]),
    "scatter": lambda t, i: t.scatter(0, i[:, None], 1.0),
    "scatter_": lambda t, i: t.clone().scatter_(0, i[:, None], t),
    "scatter_add": lambda t, i: t.scatter_add(0, i[:, None], t),
    "scatter_reduce": lambda t, i: t.scatter_reduce(0, i[:, None], t, "amax"),
    "index_put": lambda t, i: t.index_put((i,), t[0], accumulate=True),
    "assignment": lambda t, i: (t := t.clone(), t.__setitem__(i, 1.0))[0],
    "index_add": lambda t, i: t.index_add(0, i, t[:2]),
    "index_copy": lambda t, i: t.index_copy(0, i, t[:2]),
    "index_fill": lambda t, i: t.index_fill(0, i, 1.0),
    "nll_loss": lambda t, i: F.nll_loss(t.T[:2], i),
    "cross_entropy of maps": lambda t, i: F.cross_entropy(t[None, :, :2, None], i[None, :, None]),
    "multi_margin_loss": lambda t, i: F.multi_margin_loss(t.T[:2], i),
    "multilabel_margin_loss": lambda t, i: F.multilabel_margin_loss(t[:, 0], F.pad(i, (0, 3), value=-1)),
    "max_unpool": lambda t, i: F.max_unpool1d(t[None, :1, :2], i[None, None], 3, 2),
    "binary_cross_entropy": lambda t, i: F.binary_cross_entropy(i / 4, t[0, :2].sigmoid()),
    "masked_scatter": lambda t, i: t[0].masked_scatter(
        torch.arange(7, device=i.device) < i.abs().max(), t[1, :4]
    ),
}
MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def assert_guarded(look_up, device):
    table = torch.randn(5, 7)
    for indices, stray in (([0, 4], False), ([0, 5], True), ([-6, 1], True), ([0, 2**40], True)):
        inputs = table.to(device), torch.tensor(indices, device=device)
        with CheckedLookups() as lookups:
            found = look_up(*inputs)
        try:
            expected = (
                look_up(table, torch.tensor(indices)) if not stray or not any(lookups.verdict()) else None
            )
        except (RuntimeError, IndexError):
            pytest.fail(f"{indices} was let through")
        if expected is not None:  # some versions of torch wrap an index around
            zoo.assert_same(found.cpu(), expected)
        assert stray or not any(lookups.verdict())


@MODES
@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("name", LOOKUPS)
def test_no_stray_index_reaches_a_kernel(name, device, mode):
    with mode():
        assert_guarded(LOOKUPS[name], device)


@MODES
@zoo.needs_gpu
def test_one_hot_is_guarded_on_cuda_where_torch_does_not_check_it(mode):
    with mode():
        assert_guarded(lambda _, index: F.one_hot(index, 5), CUDA)


def test_an_ignored_class_is_no_stray():
    scores, classes = torch.randn(2, 5), torch.tensor([1, -100])
    with CheckedLookups() as lookups:
        loss = F.cross_entropy(scores, classes)
    assert not any(lookups.verdict()) and loss == F.cross_entropy(scores, classes)


class Looks(nn.Module):
    def __init__(self, branches=False):
        super().__init__()
        self.bag, self.out, self.branches = nn.EmbeddingBag(10, 4), nn.Linear(4, 4), branches

    def forward(self, ids):
        x = self.bag(ids[:, :1]) + F.one_hot(ids[:, 1], 4) + self.out.weight[:1].scatter(1, ids[:1, 2:], 1.0)
        return self.out(-x if self.branches and x.sum() < -1e3 else x)


GOOD = torch.tensor([[9, 3, 3], [1, 0, 2]])
STRAYS = [GOOD + step for step in torch.eye(3, dtype=torch.long)]


def test_a_captured_model_refuses_each_stray(tmp_path):
    model = Looks().eval()
    tail = whole(cutline.prepare(model, (GOOD,), tmp_path / "looks"), CPU, capture=StandIn())
    for ids in STRAYS * 2:
        with pytest.raises(LayerFailed):
            tail([ids], [ids.shape])
        zoo.assert_same(tail([GOOD], [GOOD.shape]), [model(GOOD).detach()])


@zoo.needs_gpu
@pytest.mark.parametrize("replayed", [False, True], ids=["captured", "replayed"])
def test_a_cuda_server_outlives_each_stray(replayed, tmp_path):
    model = Looks(replayed).eval()
    bundle = cutline.prepare(model, (GOOD,), tmp_path / "looks")
    assert bool(bundle.manifest.replay) == replayed
    with (
        ServerProcess(bundle.folder, "--device", "cuda", "--trust-code") as server,
        cutline.connect(server.url, "looks", model, cut="input", codec="raw", fallback=False) as split,
    ):
        for ids in STRAYS * 2:
            with pytest.raises(CutlineError, match="out of range"):
                split(ids)
            zoo.assert_same(split(GOOD), model(GOOD).detach())
