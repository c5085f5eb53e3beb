import argparse
import collections
import pathlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.nn.utils import prune

from cutline.models.checkpoints import load_weights
from shared.errors import BadInput


def net(classes=3, extra=()):
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, classes), *extra).eval()


def assert_loads(path, original, blank=None):
    blank, x = blank or net(), torch.randn(2, 4)
    load_weights(blank, path)
    assert torch.equal(blank(x), original(x))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("nest", ["state_dict", "model_state_dict", "net", "model"])
def test_weights_are_found_among_training_extras(tmp_path, nest, zipped):
    model = net()
    saved = {
        nest: {f"module._orig_mod.{key}": value for key, value in model.state_dict().items()},
        "epoch": 3,
        "accuracy": np.float64(0.9),
        "losses": np.ones(3),
        "history": collections.defaultdict(list, loss=[1.0], top1=[2.0]),
        "args": argparse.Namespace(lr=0.1, data=pathlib.Path("data")),
        "optimizer": torch.optim.Adam(model.parameters()).state_dict(),
    }
    torch.save(saved, tmp_path / "best.t7", _use_new_zipfile_serialization=zipped)
    assert_loads(tmp_path / "best.t7", model)


@pytest.mark.parametrize("attribute", ["model", "backbone"])
def test_a_lightning_checkpoint_loads_into_the_model_that_it_wraps(tmp_path, attribute):
    model = net()
    torch.save(
        {"state_dict": nn.ModuleDict({attribute: model}).state_dict(), "epoch": 3}, tmp_path / "last.ckpt"
    )
    assert_loads(tmp_path / "last.ckpt", model)


def test_a_checkpoint_from_a_gpu_loads(tmp_path, monkeypatch):
    model = net()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(model.state_dict(), tmp_path / "gpu.pth")
    assert_loads(tmp_path / "gpu.pth", model)


@pytest.mark.parametrize("target_is_pruned", [False, True])
def test_pruning_masks_are_applied(tmp_path, target_is_pruned):
    model, blank = net(), net()
    prune.l1_unstructured(model[0], "weight", 0.5)
    if target_is_pruned:
        prune.identity(blank[0], "weight")
    torch.save(nn.ModuleDict({"module": model}).state_dict(), tmp_path / "pruned.pt")
    assert_loads(tmp_path / "pruned.pt", model, blank)


def test_a_tied_weight_is_stored_once(tmp_path):
    model, blank = net(4), net(4)
    model[2].weight, blank[2].weight = model[0].weight, blank[0].weight
    save_model(model, tmp_path / "tied.safetensors")
    assert_loads(tmp_path / "tied.safetensors", model, blank)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (net(7).state_dict(), r"2.weight is \(7, 4\), not \(3, 4\).*--num-classes 7"),
        (net()[:2].state_dict(), r"2 missing \(2.weight, 2.bias\)"),
        (net(extra=[nn.Linear(3, 3)]).state_dict(), r"2 unexpected \(3.weight, 3.bias\)"),
        ({"net": net()}, "pickled torch.nn.modules.container.Sequential"),
        ({"generator": net().state_dict()}, "holds generator"),
        (torch.ones(2), "holds a Tensor"),
    ],
)
def test_what_does_not_fit_is_listed(tmp_path, saved, message):
    torch.save(saved, tmp_path / "other.pth")
    with pytest.raises(BadInput, match=message):
        load_weights(net(), tmp_path / "other.pth")


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
@pytest.mark.parametrize("content", [None, b"", b"<html>Not found</html>", b"PK\x03\x04cut short"])
def test_an_unreadable_file_gets_one_line(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=name) as caught:
        load_weights(net(), tmp_path / name)
    assert "\n" not in str(caught.value) and "weights_only" not in str(caught.value)
