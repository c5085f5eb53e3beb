"""Each source against its publisher's own way from a file to a label and a score. All weights are random."""

import json
from functools import partial

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from torchvision import models

from cutline.files.inputs import PHOTO
from cutline.models.options import Preparing
from cutline.models.preparing import example_for, with_flags
from cutline.models.sources import load_model
from cutline.server_process import ServerProcess
from shared.errors import BadInput, BadOption, UnknownModel
from shared.media.photos import photo_array

PETS = {"id2label": {0: "cat", 1: "dog", 2: "hen"}, "initializer_range": 0.5}
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VIT = TINY | {"image_size": 32}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}


def save(folder, model, *parts):
    for part in (model, *parts):
        part.save_pretrained(folder)
    return f"hf:{folder}"


def rename(folder, *architectures):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": architectures}))


@torch.no_grad()
def answer(source, photo=PHOTO):
    return source.model(torch.from_numpy(photo_array(source.preprocess, photo)))


def settled(model, side=32):
    """With batch statistics under which the answer depends on the pixels."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            module.reset_parameters()
    with torch.no_grad():
        model.train()(torch.rand(16, 3, 1, 1) + torch.randn(16, 3, side, side) / 4)
    return model.eval()


def inferred(cli, tmp_path, *source):
    """The answer through `prepare`, a server and `infer`."""
    prepared = cli("prepare", *source, "--out", tmp_path / "net")
    assert prepared.returncode == 0, prepared.stderr
    with ServerProcess(tmp_path / "net", "--device", "cpu") as server:
        result = cli(
            "infer",
            PHOTO,
            "--server",
            server.url,
            "--model",
            "net",
            "--cut",
            "input",
            "--min-score",
            0,
            "--json",
        )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def served(*how):
    return {entry["label"]: entry["score"] for entry in inferred(*how)["top"]}


def piped(folder):
    classify = hf.pipeline("image-classification", str(folder), device="cpu")
    return {entry["label"]: entry["score"] for entry in classify(str(PHOTO))}


def mobilevit():
    sizes = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "num_attention_heads": 1}
    return settled(hf.MobileViTForImageClassification(hf.MobileViTConfig(image_size=32, **sizes, **PETS)))


def efficientnet():
    sizes = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
    return settled(hf.EfficientNetForImageClassification(hf.EfficientNetConfig(**sizes, **PETS)))


CLASSIFIERS = {
    "mobilevit": (mobilevit, partial(hf.MobileViTImageProcessor, **CROPPED)),
    "efficientnet": (efficientnet, partial(hf.EfficientNetImageProcessor, resample=0, **SQUARE)),
    "distilled": (
        lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**VIT, **PETS)),
        partial(hf.DeiTImageProcessor, size={"height": 36, "width": 36}, crop_size=32),
    ),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_hf_classifier_scores_as_its_pipeline(tmp_path, name):
    model, processor = (make() for make in CLASSIFIERS[name])
    source = load_model(save(tmp_path, model, processor))
    expected = piped(tmp_path)
    scores = answer(source).logits[0].softmax(0).tolist()
    assert dict(zip(source.labels, scores, strict=True)) == pytest.approx(expected, abs=5e-4)
    other = answer(source, Image.new("RGB", (40, 40), "blue")).logits[0].softmax(0).tolist()
    assert other != pytest.approx(scores, abs=5e-3)


@pytest.mark.parametrize("problem", [None])
def test_hf_through_a_server_scores_as_its_pipeline(cli, tmp_path, problem):
    model = hf.ViTForImageClassification(hf.ViTConfig(problem_type=problem, **VIT, **PETS))
    spec = save(tmp_path / "saved", model, hf.MobileViTImageProcessor(**CROPPED))
    assert served(cli, tmp_path, spec) == pytest.approx(piped(tmp_path / "saved"), abs=1e-4)


def test_hf_detector_through_a_server_finds_what_its_pipeline_finds(cli, tmp_path):
    config = hf.YolosConfig(image_size=[32, 48], num_detection_tokens=4, **TINY, **PETS)
    processor = hf.YolosImageProcessor(size={"shortest_edge": 50, "longest_edge": 90})
    spec = save(tmp_path / "saved", hf.YolosForObjectDetection(config), processor)
    expected = hf.pipeline("object-detection", spec[3:], device="cpu")(str(PHOTO), threshold=0)
    found = inferred(cli, tmp_path, spec)["boxes"]
    assert len(found) == 4
    for ours, theirs in zip(found, sorted(expected, key=lambda box: -box["score"]), strict=True):
        assert (ours["label"], ours["score"]) == (theirs["label"], pytest.approx(theirs["score"], abs=1e-4))
        assert ours["box"] == pytest.approx(list(theirs["box"].values()), abs=1)


@pytest.mark.parametrize("mixes_layers", [False, True])
def test_hf_audio_classifier_through_a_server_scores_as_its_pipeline(cli, tmp_path, mixes_layers):
    convolutions = {
        "conv_dim": (8, 8),
        "conv_stride": (10, 8),
        "conv_kernel": (10, 8),
        "num_conv_pos_embedding_groups": 2,
    }
    config = hf.Wav2Vec2Config(**TINY | PETS | convolutions, use_weighted_layer_sum=mixes_layers)
    extractor = hf.Wav2Vec2FeatureExtractor()
    spec = save(tmp_path / "hub", model := hf.Wav2Vec2ForSequenceClassification(config).eval(), extractor)
    sound = np.random.default_rng(0).normal(0, 0.1, 9000).astype(np.float32)
    np.savez(tmp_path / "sound.npz", **extractor(sound, sampling_rate=16_000, return_tensors="np"))
    assert cli("prepare", spec, "--out", tmp_path / "net").returncode == 0
    with ServerProcess(tmp_path / "net", "--device", "cpu") as server:
        ran = cli(
            "infer",
            tmp_path / "sound.npz",
            "--server",
            server.url,
            "--model",
            "net",
            "--cut",
            "input",
            "--json",
        )
    expected = hf.pipeline("audio-classification", model, feature_extractor=extractor, device="cpu")(sound)
    found = {one["label"]: one["score"] for one in json.loads(ran.stdout)["top"]}
    assert found == pytest.approx({one["label"]: one["score"] for one in expected}, abs=1e-4)


def test_hf_wrapper_around_timm_scores_as_its_pipeline():
    source, expected = load_model("hf:timm/resnet18.a1_in1k"), piped("timm/resnet18.a1_in1k")
    scores = dict(zip(source.labels, answer(source).logits[0].softmax(0).tolist(), strict=True))
    assert {label: scores[label] for label in expected} == pytest.approx(expected, abs=1e-5)


def test_hf_keeps_the_head_of_the_class_that_saved_it(tmp_path):
    model = hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(projection_dim=4, **VIT)).eval()
    spec = save(tmp_path, model, processor := hf.CLIPImageProcessor(**CROPPED))
    expected = model(**processor(Image.open(PHOTO), return_tensors="pt")).image_embeds
    for weights in (None, tmp_path / "model.safetensors"):
        torch.testing.assert_close(answer(load_model(spec, weights=weights)).image_embeds, expected)
    for name in ("CLIPVisionModel", "OurOwnEncoder"):
        rename(tmp_path, name)
        with pytest.raises(BadOption, match="visual_projection"):
            load_model(spec)


def test_hf_subclass_loads_as_the_class_of_its_task(tmp_path):
    spec = save(tmp_path, hf.ViTForImageClassification(hf.ViTConfig(**VIT, **PETS)))
    rename(tmp_path, "OursForImageClassification")
    assert type(load_model(spec).model) is hf.ViTForImageClassification


def test_hf_says_when_it_leaves_out_a_head_for_pretraining(tmp_path):
    source = load_model(save(tmp_path, hf.BertForMaskedLM(hf.BertConfig(vocab_size=9, **TINY))))
    assert "BertForMaskedLM" in source.notes[0]


def test_hf_weights_of_an_encoder_keep_their_precision(tmp_path):
    spec = save(tmp_path, hf.ViTModel(hf.ViTConfig(**VIT)).half())
    tuned = hf.ViTModel(hf.ViTConfig(**VIT))
    tuned.save_pretrained(tmp_path / "tuned")
    model = load_model(spec, weights=tmp_path / "tuned" / "model.safetensors").model
    torch.testing.assert_close(model.state_dict(), tuned.state_dict(), rtol=0, atol=0)


def test_hf_grey_model_gets_one_channel(tmp_path):
    model = hf.ViTForImageClassification(hf.ViTConfig(num_channels=1, **VIT, **PETS)).eval()
    source = load_model(
        save(tmp_path, model, processor := hf.ViTImageProcessor(do_normalize=False, **SQUARE))
    )
    expected = model(**processor(Image.open(PHOTO).convert("L"), return_tensors="pt")).logits
    torch.testing.assert_close(answer(source).logits, expected)


def test_hf_labels_are_by_index(cli, tmp_path):
    def spec(id2label):
        model = hf.ViTForImageClassification(hf.ViTConfig(id2label=id2label, **VIT))
        return save(tmp_path / "saved", model, hf.ViTImageProcessor(**SQUARE))

    assert load_model(spec({str(n): f"n{n}" for n in range(11, -1, -1)})).labels == [
        f"n{n}" for n in range(12)
    ]
    assert load_model(spec({0: "LABEL_0", 1: "cat"})).labels == ["LABEL_0", "cat"]
    assert load_model(spec({0: "cat", 5: "dog"})).labels == {0: "cat", 5: "dog"}


def test_hf_preprocessing_that_cannot_be_kept_has_no_stand_in(cli, tmp_path):
    model = hf.ViTForImageClassification(hf.ViTConfig(**VIT, **PETS))
    processor = hf.PerceiverImageProcessor(crop_size=40, **SQUARE)
    spec = save(tmp_path / "saved", model, processor)
    source = load_model(spec)
    assert "center_crop" in source.notes[0] and "--size" not in source.notes[0]
    assert with_flags(source, Preparing(input_shape=(1, 3, 32, 32))).preprocess is None
    pruned = cli("prune", spec, "--rate", 50, "--size", 32, "--out", tmp_path / "pruned.pth")
    assert "wrong pixels" in pruned.stderr and not (tmp_path / "pruned.pth").exists()
    pixels = processor(Image.open(PHOTO), return_tensors="pt").pixel_values
    torch.testing.assert_close(example_for(source, None, None, None), ((), {"pixel_values": pixels}))


def timm_scores(name, file, **options):
    model = timm.create_model(name, checkpoint_path=file, **options).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(transform(Image.open(PHOTO).convert("RGB"))[None]).detach()[0].softmax(0)


@pytest.mark.parametrize(
    "nests", [("state_dict", "state_dict_ema"), ("model", "model_ema"), ("model_ema",), ("model", "ema")]
)
def test_timm_takes_the_weights_that_its_own_loader_takes(tmp_path, nests):
    states = {nest: timm.create_model("test_vit", num_classes=3).state_dict() for nest in nests}
    torch.save({"state_dict_ema": None} | states, tmp_path / "last.pth.tar")
    source = load_model("timm:test_vit", weights=tmp_path / "last.pth.tar", num_classes=3)
    expected = timm_scores("test_vit", tmp_path / "last.pth.tar", num_classes=3)
    torch.testing.assert_close(answer(source)[0].softmax(0), expected)


def test_timm_through_a_server_scores_as_timm(cli, tmp_path):
    last, averaged = (settled(timm.create_model("test_resnet", num_classes=3)).state_dict() for _ in range(2))
    torch.save({"state_dict": last, "state_dict_ema": averaged}, file := tmp_path / "last.pth.tar")
    expected = dict(zip("012", timm_scores("test_resnet", file, num_classes=3).tolist(), strict=True))
    scores = served(cli, tmp_path, "timm:test_resnet", "--weights", file, "--num-classes", 3)
    assert scores == pytest.approx(expected, abs=1e-4)


def test_torchvision_through_a_server_scores_as_torchvision(cli, tmp_path):
    model, published = models.squeezenet1_1().eval(), models.SqueezeNet1_1_Weights.DEFAULT
    torch.nn.init.normal_(model.classifier[1].weight, std=0.3)
    torch.save(
        {"model": model.state_dict(), "model_ema": models.squeezenet1_1().state_dict()}, tmp_path / "w.pth"
    )
    best = model(published.transforms()(Image.open(PHOTO).convert("RGB"))[None])[0].softmax(0).topk(5)
    labels = [published.meta["categories"][index] for index in best.indices]
    scores = served(cli, tmp_path, "torchvision:squeezenet1_1", "--weights", tmp_path / "w.pth")
    assert scores == pytest.approx(dict(zip(labels, best.values.tolist(), strict=True)), abs=1e-4)


@pytest.fixture
def downloads(monkeypatch):
    """Lets torchvision's builders run as they do for published weights, and leaves the weights random."""
    load = torch.nn.Module.load_state_dict
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: None)
    monkeypatch.setattr(
        torch.nn.Module, "load_state_dict", lambda self, state, **how: state and load(self, state, **how)
    )


def epsilons(model):
    return {name: module.eps for name, module in model.named_modules() if hasattr(module, "eps")}


def test_torchvision_detector_asks_where_its_training_started(tmp_path, downloads):
    name, file = "retinanet_resnet50_fpn", tmp_path / "w.pth"
    started = {"BACKBONE": models.get_model(name), "coco_v1": models.get_model(name, weights="COCO_V1")}
    torch.save(started["BACKBONE"].state_dict(), file)
    with pytest.raises(BadOption, match=rf"epsilon.*{name}\.COCO_V1.*{name}\.BACKBONE"):
        load_model(f"torchvision:{name}", weights=file)
    for tag, model in started.items():
        assert epsilons(load_model(f"torchvision:{name}.{tag}", weights=file).model) == epsilons(model)
    torch.save((scratch := models.get_model(name, weights_backbone=None)).state_dict(), file)
    assert epsilons(load_model(f"torchvision:{name}", weights=file).model) == epsilons(scratch)


def test_torchvision_googlenet_asks_too(tmp_path):
    model = settled(models.googlenet(num_classes=3, aux_logits=False, init_weights=False))
    torch.save(model.state_dict(), file := tmp_path / "w.pth")
    with pytest.raises(BadOption, match=r"transform_input.*googlenet\.IMAGENET1K_V1.*googlenet\.SCRATCH"):
        load_model("torchvision:googlenet", weights=file, num_classes=3)
    pixels = torch.rand(1, 3, 32, 32)
    for tag, model.transform_input in {"SCRATCH": False, "IMAGENET1K_V1": True}.items():
        source = load_model(f"torchvision:googlenet.{tag}", weights=file, num_classes=3)
        torch.testing.assert_close(source.model(pixels), model(pixels))


def test_torchvision_tag_or_published_file_picks_the_preprocessing(tmp_path):
    torch.save(models.mobilenet_v2().state_dict(), file := tmp_path / "w.pth")
    assert load_model("torchvision:mobilenet_v2", weights=file).preprocess.resize == 232
    assert load_model("torchvision:mobilenet_v2.IMAGENET1K_V1", weights=file).preprocess.resize == 256
    file = file.rename(tmp_path / models.MobileNet_V2_Weights.IMAGENET1K_V1.url.rpartition("/")[2])
    assert load_model("torchvision:mobilenet_v2", weights=file).preprocess.resize == 256
    with pytest.raises(UnknownModel, match="IMAGENET1K_V2"):
        load_model("torchvision:mobilenet_v2.V3")
    with pytest.raises(BadOption, match="--weights"):
        load_model("torchvision:mobilenet_v2.SCRATCH")


@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_torchvision_detector_sees_a_photo_of_any_size_as_torchvision_shows_it(tmp_path, downloads, name):
    model = models.get_model(name, num_classes=3).eval()  # on the ImageNet backbone
    torch.save(model.state_dict(), file := tmp_path / "w.pth")
    with pytest.raises(BadInput, match="--num-classes"):
        load_model(f"torchvision:{name}", weights=file)
    source = load_model(f"torchvision:{name}", weights=file, num_classes=3)
    assert epsilons(source.model) == epsilons(model)
    torch.testing.assert_close(source.model.state_dict(), model.state_dict())
    for shape in ((200, 300), (768, 1024), (1280, 499)):
        photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
        ours, _ = source.model.transform(torch.from_numpy(photo_array(source.preprocess, photo)))
        theirs, _ = model.transform([models.get_model_weights(name).DEFAULT.transforms()(photo)])
        torch.testing.assert_close(ours.tensors, theirs.tensors, rtol=0, atol=2e-3)
