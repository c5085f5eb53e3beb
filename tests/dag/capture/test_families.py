"""A small member of each family of models, with random weights, through a real server."""

import pytest
import timm
import torch
import transformers as hf
from torchvision.models import detection, video

import cutline
from benchmarks.coverage import same
from cutline.models.sources import load_model
from cutline.server_process import ServerProcess
from tests.zoo import AUTO_ENGINE, assert_every_cut

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def images(*shape):
    return lambda batch: ((torch.randn(batch, *shape),), {})


def tokens(batch):
    mask = torch.ones(batch, 2 + 3 * batch, dtype=torch.long)
    mask[1:, -2:] = 0
    return (), {"input_ids": torch.randint(50, mask.shape), "attention_mask": mask}


def torchvision_model(name):
    return load_model(f"torchvision:{name}", random_weights=True).model


def small_video():
    parts = video.resnet
    model = video.VideoResNet(parts.BasicBlock, [parts.Conv3DSimple] * 4, [1, 1, 1, 1], parts.BasicStem, 5)
    model.layer3, model.layer4, model.fc = torch.nn.Identity(), torch.nn.Identity(), torch.nn.Linear(128, 5)
    return model


def small_detector():
    """With no thresholds, or random weights would find no box to compare."""
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, 2), torch.nn.ReLU(), torch.nn.Conv2d(4, 8, 3, 4))
    backbone.out_channels = 8
    anchors = detection.rpn.AnchorGenerator(((16, 32),), ((0.5, 1, 2),))
    limits = {"min_size": 64, "max_size": 96, "rpn_post_nms_top_n_test": 20, "box_score_thresh": 0}
    return detection.FasterRCNN(backbone, 3, rpn_anchor_generator=anchors, **limits)


def small_segmenter():
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.segmentation import LRASPP

    stages = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, 2), torch.nn.ReLU(), torch.nn.Conv2d(4, 8, 3, 2))
    return LRASPP(IntermediateLayerGetter(stages, {"1": "low", "2": "high"}), 4, 8, 5)


FAMILIES = {
    "resnet18": (lambda: torchvision_model("resnet18"), images(3, 64, 64)),
    "segmentation": (small_segmenter, lambda batch: ((torch.randn(batch, 3, 32, 20 + 9 * batch),), {})),
    "video": (small_video, images(3, 4, 32, 32)),
    "timm": (lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1), images(3, 32, 32)),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **SMALL)),
        tokens,
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=32, intermediate_size=16, **SMALL)),
        lambda batch: ((), {"pixel_values": torch.randn(batch, 3, 32, 32)}),
    ),
    "detection": (small_detector, lambda batch: ((list(torch.rand(batch, 3, 60, 60 + 9 * batch)),), {})),
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("families"), {}
    for name, (build, inputs) in FAMILIES.items():
        torch.manual_seed(0)
        model, (args, kwargs) = build().eval(), inputs(1)
        depth = 1 if name == "detection" else -1
        made[name] = model, inputs, cutline.prepare(model, args, folder / name, kwargs, depth=depth)
    return made


@pytest.fixture(scope="module")
def url(prepared):
    with ServerProcess(*(bundle.folder for *_, bundle in prepared.values()), "--trust-code") as server:
        yield server.url


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_family_matches_on_another_input_and_keeps_its_output_type(prepared, url, name):
    model, inputs, _ = prepared[name]
    args, kwargs = inputs(2)
    expected = model(*args, **kwargs)
    assert name != "detection" or all(len(found["boxes"]) for found in expected)
    for own in [model] if name == "detection" else [model, None]:
        with cutline.connect(url, name, own, cut="input", codec="raw", fallback=False) as split:
            cuts = split.cuts[:-1]
        assert len(cuts) >= 4
        for cut in cuts[:: max(len(cuts) // 3, 1)]:
            with cutline.connect(url, name, own, cut=cut, codec="raw", fallback=False) as split:
                result = split.run(*args, **kwargs)
            assert type(result.output) is type(expected) and same(result.output, expected), cut
            assert result.engines["server"] == ("replay" if name == "detection" else AUTO_ENGINE)


def test_resnet18_matches_at_every_third_cut(prepared):
    """`benchmarks/every_cut.py` tries them all, and AlexNet's too."""
    model, _, bundle = prepared["resnet18"]
    assert_every_cut(bundle, model, torch.randn(1, 3, 72, 64), cuts=bundle.cuts[::3])
