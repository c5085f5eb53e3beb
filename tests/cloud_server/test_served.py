import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import cutline
from dag.layers import OpLayer
from shared.errors import BadBundle, BadOption


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def copy(tiny, tmp_path):
    """A copy of `tiny`, and one of its layer files."""
    return shutil.copytree(tiny.folder, tmp_path / "tiny"), tiny.layer_files(["fc"])[0]


def plant(folder, file, layer):
    """With a checksum to match, so that only the loader stands in the way."""
    torch.save(layer, folder / file)
    data, manifest = (folder / file).read_bytes(), json.loads((folder / "manifest.json").read_text())
    manifest["files"][file] = {"sha256": hashlib.sha256(data).hexdigest(), "size_bytes": len(data)}
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("engine", ["onnx", "walker"])
def test_a_hostile_pickle_is_refused_without_running(copy, tmp_path, engine):
    layer = nn.Linear(16, 10)
    layer.payload = Touch(tmp_path / "ran")
    plant(*copy, layer)
    with pytest.raises(BadBundle, match="not an allowed layer class"):
        cutline.create_app(copy[0], engine=engine, device="cpu")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "operator", ["aten.from_file.default", "aten.save.default", "image.read_file.default"]
)
def test_an_operator_that_touches_files_is_refused(copy, tmp_path, operator):
    step = [operator, [str(tmp_path / "made"), True, 4], {}]
    plant(*copy, nn.Sequential(OpLayer(json.dumps({"steps": [step], "results": [1]}), [])))
    with pytest.raises(BadBundle, match="not allowed"):
        cutline.create_app(copy[0])
    assert not (tmp_path / "made").exists()


def test_an_allowed_class_with_broken_state_is_refused(copy):
    layer = nn.ReLU()
    layer._modules = {"child": 3}
    plant(*copy, layer)
    with pytest.raises(BadBundle, match="is refused"):
        cutline.create_app(copy[0])


@pytest.mark.parametrize("file", ["layer", "dag", "manifest.json", "graph.onnx", "example.msgpack"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-20])])
def test_a_damaged_bundle_is_refused_by_file_name(copy, file, damage):
    path = copy[0] / (copy[1] if file == "layer" else file)
    damage(path)
    with pytest.raises(BadBundle, match=path.name):
        cutline.create_app(copy[0])


def test_what_a_server_will_not_start_with(tiny, odd, copy):
    with pytest.raises(BadOption, match="--trust-code"):
        cutline.create_app(odd["gated"][1].folder)
    with pytest.raises(BadOption, match="Rename one"):
        cutline.create_app(tiny.folder, copy[0])
    with pytest.raises(BadOption, match="needs a CUDA device"):
        cutline.create_app(tiny.folder, device="cpu", precision="float16")
