import shutil

import httpx
import pytest
import torch
from torch import nn

import cutline
from benchmarks.fuzz import Gated
from tests import zoo
from tests.cloud_server.live import running


class Words(nn.Module):
    """A token that is out of range makes its first layer fail."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(10, 4), nn.Linear(4, 2)

    def forward(self, tokens):
        return self.out(self.embed(tokens))


class Centred(nn.Module):
    """Its rows mix, and it makes a tensor inside forward."""

    def forward(self, x):
        return x - x.mean(0) + torch.arange(x.shape[1])


@pytest.fixture(scope="session")
def odd(tmp_path_factory):
    """Small models, each with its bundle, by name."""
    folder = tmp_path_factory.mktemp("odd")
    examples = {
        "words": (Words(), torch.tensor([[1, 2, 3], [4, 5, 6]])),
        "centred": (Centred(), torch.randn(2, 5)),
        "gated": (Gated(), zoo.image()),
    }
    return {
        name: (model.eval(), cutline.prepare(model, (example,), folder / name))
        for name, (model, example) in examples.items()
    }


@pytest.fixture(scope="session")
def live(tiny, odd, tmp_path_factory):
    """`tiny`, the odd bundles, and `spare`: a copy of `tiny` whose folder tests may replace."""
    spare = shutil.copytree(tiny.folder, tmp_path_factory.mktemp("spare") / "spare")
    folders = [tiny.folder, spare, *(bundle.folder for _, bundle in odd.values())]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLINE_HOME", str(tmp_path_factory.mktemp("live")))
        context = running(*folders, device="cpu", trust_code=True, max_queue=6)
        server = context.__enter__()
    yield server
    context.__exit__(None, None, None)


@pytest.fixture(scope="session")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        yield client
