import sys
from urllib.error import URLError

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torchvision import models

from cutline.models.sources import load_model
from shared.errors import BadInput, BadOption, CutlineError, Unavailable, UnknownModel


def same_weights(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.fixture(autouse=True)
def no_torchvision_downloads(monkeypatch):
    def refuse(*args, **kwargs):
        raise URLError("no route")

    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", refuse)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_timm_brings_its_labels_and_preprocessing():
    source = load_model("timm:resnet18.a1_in1k")
    assert source.labels[0].startswith("tench") and len(source.labels) == 1000
    assert (source.preprocess.resize, source.preprocess.interpolation) == (235, "bicubic")
    assert not source.model.training and not source.notes


def test_a_new_head_is_announced_and_has_no_labels():
    source = load_model("timm:resnet18.a1_in1k", num_classes=5)
    assert source.labels is None and "random" in source.notes[0]


def test_a_failed_download_offers_both_ways_out():
    with pytest.raises(Unavailable, match=r"--weights FILE.*--random-weights"):
        load_model("torchvision:squeezenet1_1")


def test_random_weights_are_seeded_and_leave_the_generator_alone():
    first = load_model("torchvision:squeezenet1_1", random_weights=True)
    torch.rand(1)
    before = torch.get_rng_state()
    second = load_model("torchvision:squeezenet1_1", random_weights=True)
    assert same_weights(first.model, second.model) and torch.equal(before, torch.get_rng_state())
    assert first.labels is None and "random" in first.notes[0]


@pytest.mark.parametrize(
    "name", ["googlenet", "lraspp_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn", "mnasnet0_5"]
)
def test_a_checkpoint_gives_the_model_that_torchvision_publishes(tmp_path, monkeypatch, name):
    state = load_model(f"torchvision:{name}", random_weights=True).model.state_dict()
    save_file(state, tmp_path / "w.safetensors")
    source = load_model(f"torchvision:{name}.DEFAULT", weights=tmp_path / "w.safetensors")
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *args, **kwargs: state)
    published, x = models.get_model(name, weights="DEFAULT").eval(), torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        torch.testing.assert_close(source.model(x), published(x), rtol=0, atol=0)
        torch.testing.assert_close(load_model(f"torchvision:{name}").model(x), published(x), rtol=0, atol=0)
    assert source.labels


def test_a_fine_tuned_checkpoint_needs_no_aux_heads(tmp_path):
    torch.save(
        models.googlenet(num_classes=4, aux_logits=False, init_weights=False).state_dict(), tmp_path / "w.pt"
    )
    with pytest.raises(BadInput, match="--num-classes 4"):
        load_model("torchvision:googlenet", weights=tmp_path / "w.pt")
    source = load_model("torchvision:googlenet.SCRATCH", weights=tmp_path / "w.pt", num_classes=4)
    assert source.labels is None and source.model(torch.rand(1, 3, 64, 64)).shape == (1, 4)


def test_a_video_model_has_a_shape_instead_of_preprocessing():
    source = load_model("torchvision:s3d", random_weights=True)
    assert source.preprocess is None and source.input_shape == (1, 3, 16, 224, 224)


def test_hugging_face_from_a_folder(tmp_path, capfd):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=32, id2label={0: "cat", 1: "dog"}, **sizes)
    model = transformers.ViTForImageClassification(config)
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    capfd.readouterr()
    for weights in (None, tmp_path / "model.safetensors"):
        source = load_model(f"hf:{tmp_path}", weights=weights)
        assert same_weights(source.model, model)
        assert (source.labels, source.preprocess.size) == (["cat", "dog"], (32, 32))
    assert capfd.readouterr() == ("", "")
    with pytest.raises(BadInput, match="--num-classes 2"):
        load_model(f"hf:{tmp_path}", weights=weights, num_classes=3)

    transformers.ViTModel(config).save_pretrained(tmp_path / "headless")
    assert type(load_model(f"hf:{tmp_path / 'headless'}").model) is transformers.ViTModel
    config.architectures = ["ViTForImageClassification"]
    config.save_pretrained(tmp_path / "headless")
    with pytest.raises(BadOption, match="no trained classifier"):
        load_model(f"hf:{tmp_path / 'headless'}")


def test_a_factory_may_import_its_siblings(tmp_path):
    (tmp_path / "sibling_sizes.py").write_text("WIDTH = 5\n")
    (tmp_path / "my net.py").write_text(
        "import torch\nfrom sibling_sizes import WIDTH\ndef build(): return torch.nn.Linear(WIDTH, 2)\n"
    )
    source = load_model(f"{tmp_path}/my net.py:build")
    assert source.model.in_features == 5 and sys.modules[source.code.__name__] is source.code
    assert same_weights(source.model, load_model(f"{tmp_path}/my net.py:build").model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ndef build(:\n", r"net.py, line 2: SyntaxError"),
        ("import torch\ndef build():\n    return torch.nn.Linear(1)\n", r"net.py, line 3: TypeError"),
        ("raise SystemExit(2)\n", r"net.py, line 1: SystemExit"),
        ("def build(width): ...\n", "no arguments"),
        ("def build(): return 3\n", "torch.nn.Module"),
        ("def built(): ...\n", "Did you mean 'built'"),
    ],
)
def test_a_fault_in_the_users_file_is_one_line(tmp_path, text, message):
    (tmp_path / "net.py").write_text(text)
    with pytest.raises(CutlineError, match=message):
        load_model(f"{tmp_path}/net.py:build")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("torchvision:alexnt", "'alexnet'"),
        ("timm:resnet18.a1_in1", "'resnet18.a1_in1k'"),
        ("torchvison:alexnet", "'torchvision'"),
        ("alexnet", "torchvision:NAME"),
        ("absent.py:build", "no file absent.py"),
    ],
)
def test_an_unknown_name_suggests_the_nearest(spec, message):
    with pytest.raises(UnknownModel, match=message):
        load_model(spec)
