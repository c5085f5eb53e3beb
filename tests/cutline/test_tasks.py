"""The manual's examples of detection, text and speech, as they are written.

Each publisher's model is replaced by a small one of its kind with random weights. `benchmarks/tasks.py` runs the real ones.
"""

import copy
import json
import shlex
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import cutline
from benchmarks.tasks import DETR, SENTIMENT, WHISPER
from cutline.files.inputs import PHOTO
from cutline.models.sources import load_model
from cutline.server_process import ServerProcess
from shared.errors import BadInput, BadOption, NoPlan
from tests import zoo
from tests.manual import blocks, section

ADDRESS = "http://127.0.0.1:8000"
LAYERS = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
}
LAYERS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}


@pytest.fixture
def example(cli, tmp_path, monkeypatch, fresh_home):
    """Runs a section's commands and code with `parts` saved as `repo`. Yields the address, the outputs and the variables."""
    monkeypatch.chdir(tmp_path)

    @contextmanager
    def run(title, repo, parts, **scope):
        for part in parts:
            part.save_pretrained("small")
        text = section("reference/tasks.md", title).replace(repo, "small")
        lines = "".join(blocks("sh", text)).splitlines()
        prepare, serve, *others = (shlex.split(line, comments=True)[1:] for line in lines)
        assert (prepared := cli(*prepare)).returncode == 0, prepared.stderr
        with ServerProcess(*serve[1:], "--device", "cpu") as server:
            results = [cli(*(word.replace(ADDRESS, server.url) for word in words)) for words in others]
            assert [result.stderr for result in results if result.returncode] == []
            for code in blocks("python", text):
                exec(code.replace(ADDRESS, server.url), scope)
            yield server.url, [result.stdout for result in results], scope

    return run


def test_detection(example, cli, tmp_path):
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", out_indices=[1]
    )
    labels = {0: "cat", 1: "dog"}
    model = hf.DetrForObjectDetection(
        hf.DetrConfig(backbone_config=backbone, num_queries=4, id2label=labels, **LAYERS)
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, 0.3)
        model.class_labels_classifier.bias[0] = 5
    processor = hf.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 100})
    (tmp_path / "photos").mkdir()
    turned = Image.Exif()
    turned[0x0112] = 6
    for name, size, exif in (
        ("wide", (451, 120), b""),
        ("tall", (200, 251), b""),
        ("turned", (300, 200), turned),
    ):
        Image.open(PHOTO).convert("RGB").resize(size).save(tmp_path / f"photos/{name}.jpg", exif=exif)
    with example("Detect objects", DETR, [model, processor]) as (url, printed, _):
        assert "4 cat" in printed[0] and printed[1].startswith("Calibrated detr on 3 samples.")
        lines = cli(
            "infer", "photos", "--server", url, "--model", "detr", "--json", "--cut", "model.backbone"
        ).stdout
        pipeline = hf.pipeline("object-detection", "small", device="cpu")
        for line in map(json.loads, lines.splitlines()):
            expected = sorted(pipeline(line["file"]), key=lambda one: -one["score"])
            posted = httpx.post(
                f"{url}/models/detr/predict", content=(tmp_path / line["file"]).read_bytes(), timeout=60
            ).json()
            for boxes in (line["boxes"], posted["boxes"]):
                assert [one["label"] for one in boxes] == [one["label"] for one in expected] == ["cat"] * 4
                corners = [list(one["box"].values()) for one in expected]
                np.testing.assert_allclose([one["box"] for one in boxes], corners, atol=1.05)
        with cutline.connect(url, "detr", cut="input") as split:
            inputs = processor(Image.open(PHOTO), return_tensors="pt")
            assert list(split(**inputs, return_dict=True)) == ["logits", "pred_boxes"]
    assert Image.open("drawn/turned.jpg").size == (200, 300)
    assert json.loads((tmp_path / "bundles/detr/calibration.json").read_text())["metric"] == "boxes"


@torch.no_grad()
def test_text(example):
    config = hf.AutoConfig.from_pretrained(
        SENTIMENT, dim=16, hidden_dim=16, n_layers=2, n_heads=2, initializer_range=0.3
    )
    model, tokenizer = (
        hf.DistilBertForSequenceClassification(config).eval(),
        hf.AutoTokenizer.from_pretrained(SENTIMENT),
    )
    with example("Classify private text", SENTIMENT, [model, tokenizer]) as (url, _, scope):
        texts = ["The kettle works beautifully.", "The soup was cold and late."]
        plain = hf.pipeline("sentiment-analysis", "small", device="cpu")([texts[0], "The soup was cold."])
        assert scope["answers"] == [one | {"score": pytest.approx(one["score"], abs=1e-5)} for one in plain]

        cut = {"cut": "distilbert.transformer.layer.0", "keep_input": True}
        with pytest.raises(NoPlan, match="may_send"):
            cutline.connect(url, "sentiment", **cut)
        with pytest.raises(NoPlan, match="keep_input"):
            cutline.connect(url, "sentiment", cut="input", keep_input=True, may_send=["attention_mask"])
        with pytest.raises(BadOption, match="Did you mean 'attention_mask'"):
            cutline.connect(url, "sentiment", may_send=["attention-mask"], **cut)
        padded = tokenizer(texts, padding=True, return_tensors="pt")
        for own, where in ((None, cut), (model, cut | {"cut": "distilbert.embeddings"})):
            with cutline.connect(url, "sentiment", own, may_send=["attention_mask"], **where) as split:
                module, ids = copy.deepcopy(split.module()), padded.input_ids[1:]
                assert not module.state_dict() and module.config.id2label == config.id2label
                assert not module.config.name_or_path
                zoo.assert_same(module(**padded, return_dict=True, labels=None), model(**padded))
                zoo.assert_same(module(ids, token_type_ids=torch.ones_like(ids)), model(ids))
                zoo.assert_same(module(ids, None), model(ids))
                for name, value in (
                    ("return_dict", False),
                    ("output_hidden_states", True),
                    ("labels", ids[:, 0]),
                ):
                    with pytest.raises(BadInput, match=name):
                        module(ids, **{name: value})
                with pytest.raises(BadInput, match=r"602 tokens.* at most 512. Truncate"):
                    module(**tokenizer("word " * 600, return_tensors="pt"))
        plan = httpx.get(
            f"{url}/partition/best?model=sentiment&link=lan&keep_input=1&may_send=attention_mask&cut={cut['cut']}",
            timeout=60,
        )
        assert plan.status_code == 200


def test_speech(example):
    config = hf.AutoConfig.from_pretrained(WHISPER, init_std=0.3, **LAYERS)
    model, processor = (
        hf.WhisperForConditionalGeneration(config).eval(),
        hf.AutoProcessor.from_pretrained(WHISPER),
    )
    model.generation_config = hf.GenerationConfig.from_pretrained(WHISPER, max_length=12, eos_token_id=50257)
    audio = np.random.default_rng(0).normal(0, 0.1, 16_000)
    with example("Transcribe speech", WHISPER, [model, processor], audio=audio) as (_, _, scope):
        expected = processor.batch_decode(model.generate(**scope["inputs"]), skip_special_tokens=True)
    assert scope["transcript"] == expected and expected[0]
    assert not list(scope["model"].model.encoder.parameters())


def test_a_checkpoint_is_loaded_as_what_it_was_trained_for(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    stages = {
        "depths": [1] * 4,
        "hidden_sizes": [8] * 4,
        "num_attention_heads": [1] * 4,
        "decoder_hidden_size": 8,
    }
    segmenter = hf.SegformerForSemanticSegmentation(
        hf.SegformerConfig(id2label={0: "sky", 1: "road"}, **stages)
    )
    for part in (segmenter, hf.SegformerImageProcessor()):
        part.save_pretrained(tmp_path / "segmenter")
    source = load_model(f"hf:{tmp_path / 'segmenter'}")
    assert (type(source.model), source.labels, source.preprocess.size) == (
        type(segmenter),
        ["sky", "road"],
        (512, 512),
    )

    for part in (hf.BertForMaskedLM(hf.BertConfig(**sizes)), hf.AutoTokenizer.from_pretrained(SENTIMENT)):
        part.save_pretrained(tmp_path / "encoder")
    source = load_model(f"hf:{tmp_path / 'encoder'}")
    assert (type(source.model), source.outputs) == (hf.BertModel, ["last_hidden_state"])
    assert not source.example["attention_mask"].all()

    hf.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path / "generator")
    with pytest.raises(BadOption, match="GPT2LMHeadModel"):
        load_model(f"hf:{tmp_path / 'generator'}")
