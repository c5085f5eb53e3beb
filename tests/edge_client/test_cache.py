"""The device's cache: what is downloaded, what is kept, and what goes."""

import json
import re
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from torch import nn

import cutline
from benchmarks.faults import FaultyLink
from cutline.server_process import ServerProcess
from dag.bundle.reader import Bundle
from tests import zoo
from tests.edge_client.links import held

IDS = torch.tensor([[1, 5, 9], [2, 4, 8]])
TABLE_BYTES = 2000 * 64 * 4
GOLDEN = Path(__file__).parents[1] / "golden" / "v1" / "tiny"


def tied(retrained=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(2000, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 2000))
    model[3].weight = model[0].weight
    if retrained:
        with torch.enable_grad():
            model[2](torch.randn(64)).sum().backward()
        torch.optim.SGD(model[2].parameters(), 0.1).step()
    return model.eval()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    for name in ("first", "second"):
        cutline.prepare(tied(name == "second"), (IDS,), folder / name)
    with ServerProcess(*folder.iterdir(), GOLDEN, "--device", "cpu") as process:
        yield process


@pytest.fixture
def link(served, fresh_home):
    with FaultyLink(served.port) as faulty:
        yield faulty


def downloads(link, name, engine="onnx"):
    link.requests.clear()
    with cutline.connect(link.url, name, cut="output", engine=engine, device="cpu") as split, torch.no_grad():
        model, x = (zoo.tiny_model(), zoo.image()) if name == "tiny" else (tied(name == "second"), IDS)
        zoo.assert_same(split(x), model(x))
    return {
        found[1].decode() for _, sent in link.requests if (found := re.match(rb"GET \S+/files/([^?]+)", sent))
    }


def listed(cli, *flags):
    return json.loads(cli("cache", "--json", *flags).stdout)


@pytest.mark.parametrize("engine", ["onnx", "walker"])
def test_tied_weights_are_fetched_and_kept_once(link, cli, engine):
    downloads(link, "first", engine)
    assert TABLE_BYTES < link.down_bytes < 1.3 * TABLE_BYTES
    assert TABLE_BYTES < listed(cli)["size_bytes"] < 1.3 * TABLE_BYTES


def test_after_retraining_one_layer_only_that_and_the_index_files_come(link):
    downloads(link, "first")
    assert downloads(link, "second") == {"layers/2.pkl", "manifest.json", "example.msgpack", "graph.onnx"}
    assert downloads(link, "first") == set()


def test_the_limit_evicts_the_oldest_and_never_what_is_in_use(link, cli, monkeypatch):
    downloads(link, "tiny")
    downloads(link, "first")
    monkeypatch.setenv("CUTLINE_CACHE_MB", str(listed(cli)["size_bytes"] / 1e6))
    downloads(link, "second")
    assert [row["model"] for row in listed(cli)["versions"]] == ["second", "first"]
    monkeypatch.setenv("CUTLINE_CACHE_MB", "0")
    with cutline.connect(link.url, "first", cut="output"):
        downloads(link, "tiny")
        assert {row["model"]: row["in_use"] for row in listed(cli)["versions"]} == {
            "tiny": False,
            "first": True,
        }
    assert downloads(link, "first") == set()
    monkeypatch.setenv("CUTLINE_CACHE_MB", "lots")
    assert "CUTLINE_CACHE_MB" in cli("cache").stderr


def test_clearing_spares_what_is_in_use_and_what_others_need(link, cli):
    downloads(link, "first")
    downloads(link, "second")
    assert (
        "second" in cli("cache").stdout and "Did you mean 'first'" in cli("cache", "--model", "frist").stderr
    )
    cli("cache", "--clear", "--model", "first")
    assert downloads(link, "second") == set()
    with cutline.connect(link.url, "tiny", cut="output"):
        assert [row["model"] for row in listed(cli, "--clear")["versions"]] == ["tiny"]
    assert listed(cli, "--clear") == {"versions": [], "size_bytes": 0, "limit_bytes": 2 * 10**9}


def test_a_cache_of_version_1_is_used_listed_and_cleared(link, cli, fresh_home):
    key = sha256(sha256((GOLDEN / "manifest.json").read_bytes()).hexdigest().encode()).hexdigest()[:32]
    old = shutil.copytree(GOLDEN, fresh_home / "bundles" / key)
    assert len(listed(cli)["versions"]) == 1
    assert downloads(link, "tiny") == {"manifest.json"}  # in today's format
    assert not held(Bundle(GOLDEN), "layers/fc.pkl").exists()
    assert "tiny" in [row["model"] for row in listed(cli)["versions"]]
    assert listed(cli, "--clear")["size_bytes"] == 0 and not old.exists()


def test_a_warm_start_slices_nothing_and_a_damaged_slice_is_made_again(link, fresh_home, monkeypatch):
    downloads(link, "tiny")
    (kept,) = fresh_home.rglob("*.derived")
    with monkeypatch.context() as patch:
        patch.delattr("dag.engines.onnxruntime.graph.OnnxGraph")
        patch.delattr("dag.engines.walker.WalkerBackend._layer")
        downloads(link, "tiny")
    whole = kept.read_bytes()
    kept.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    downloads(link, "tiny")
    assert kept.read_bytes() == whole
