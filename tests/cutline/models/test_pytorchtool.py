import sys

import pytest
import torch
from torch import nn

from cutline.models.pytorchtool import load_layers
from dag.capture.build import Recipe, build_bundle
from dag.engines.backend import open_backend
from dag.graph.cuts import layer_states
from shared.errors import BadInput

CHAIN = """input features.0
features.0 features.1
features.1 pool
pool flatten
flatten head.0
head.0 head.1
head.1"""
JOIN = """
from torch import nn
class Minus(nn.Module):
    def forward(self, xs):
        return xs[0] - xs[1]
"""


def save(folder, dag, layers, **options):
    for name, layer in layers.items():
        torch.save(layer, folder / f"{name}.pkl", **options)
    (folder / "dag").write_text(dag)
    return folder, folder / "dag"


def chain():
    return {
        "features.0": nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)),
        "features.1": nn.ReLU(inplace=True),
        "pool": nn.AdaptiveAvgPool2d(1),
        "head.0": nn.Dropout(),
        "head.1": nn.Linear(4, 3),
    }


def whole(layers):
    *features, dropout, linear = layers.values()
    return nn.Sequential(*features, nn.Flatten(), dropout, linear).eval()


def test_a_bundle_carries_their_names_and_takes_their_layer_maps(tmp_path):
    layers, x = chain(), torch.randn(1, 2, 10, 10)
    source = load_layers(*save(tmp_path, CHAIN, layers), trust_code=False)
    assert source.input_shape == (1, 2, 224, 224)
    bundle = build_bundle(source.model, (x,), {}, tmp_path / "out", Recipe(closed=source.closed))
    names = ["input", "features.0", "features.1", "pool", "flatten", "head.0", "head.1"]
    assert bundle.cuts == [*names[:-1], "output"]
    assert bundle.manifest.no_onnx is None
    for end in range(len(names) - 1):
        states = {name: 0 if at < end else 1 if at == end else 2 for at, name in enumerate(names)}
        assert layer_states(bundle.graph, bundle.cut(states)) == states
    (y,) = open_backend(bundle).part(bundle.inputs, bundle.graph.outputs)([x], [x.shape])
    torch.testing.assert_close(y, whole(layers)(x))


@pytest.mark.parametrize("trust_code", [False, True])
def test_files_from_an_old_torch_on_a_gpu_load(tmp_path, monkeypatch, trust_code):
    from torch.nn.backends.thnn import _get_thnn_function_backend

    class Backend:
        def __reduce__(self):
            return _get_thnn_function_backend, ()

    layers, x = chain() | {"features.1": nn.GELU()}, torch.randn(1, 2, 10, 10)
    expected = whole(layers)(x)
    del layers["features.1"].approximate
    for layer in layers.values():
        layer.train()._backend = Backend()
        del layer._non_persistent_buffers_set, layer._forward_hooks_with_kwargs
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    paths = save(tmp_path, CHAIN, layers, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(load_layers(*paths, trust_code).model(x), expected)


@pytest.mark.parametrize("zipped", [False, True])
def test_their_own_classes_need_trust_and_get_a_list_in_line_order(tmp_path, monkeypatch, zipped):
    (tmp_path / "their_joins.py").write_text(JOIN)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        layers = {
            "block.relu": nn.ReLU(inplace=True),
            "block.tanh": nn.Tanh(),
            "block": __import__("their_joins").Minus(),
        }
        dag = "input block.relu block.tanh\nblock.tanh block\nblock.relu block\nblock"
        paths = save(tmp_path, dag, layers, _use_new_zipfile_serialization=zipped)
    del sys.modules["their_joins"]
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(BadInput, match=rf"{tmp_path.name}.block\.pkl names their_joins\.Minus.*--trust-code"):
        load_layers(*paths, trust_code=False)
    assert "their_joins" not in sys.modules
    source, x = load_layers(*paths, trust_code=True), torch.randn(2, 5)
    del sys.modules["their_joins"]
    torch.testing.assert_close(source.model(x), x.tanh() - x.relu())
    if zipped:
        bundle = build_bundle(source.model, (x,), {}, tmp_path / "out", Recipe(closed=source.closed))
        assert bundle.graph.layers == ["block.tanh", "block.relu", "block"]


def test_an_omitted_flatten_is_named_with_the_line_to_add(tmp_path):
    source = load_layers(*save(tmp_path, CHAIN.replace("flatten\nflatten ", ""), chain()), False)
    message = r"between 'pool' and 'head\.0'.*line 4 to 'pool flatten' and add the line 'flatten head\.0'"
    with pytest.raises(BadInput, match=message):
        build_bundle(source.model, (torch.ones(1, 2, 8, 8),), {}, tmp_path / "out", Recipe())
    with pytest.raises(BadInput, match=r"The layer 'features\.0' fails on \(1, 3, 8, 8\)"):
        source.model(torch.ones(1, 3, 8, 8))


def test_missing_and_wrong_files_are_named(tmp_path):
    paths = save(tmp_path, "input a\na b\nb", {})
    with pytest.raises(BadInput, match=r"lacks a\.pkl, b\.pkl"):
        load_layers(*paths, False)
    save(tmp_path, "input a\na", {"a": nn.Linear(1, 1).state_dict()})
    with pytest.raises(BadInput, match=r"a\.pkl holds a.*not a layer"):
        load_layers(*paths, False)
    (tmp_path / "a.pkl").write_text("not a pickle")
    with pytest.raises(BadInput, match=r"a\.pkl is not a file from torch\.save"):
        load_layers(*paths, False)
