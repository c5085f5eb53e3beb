"""Loads `hf:REPO`, a Hugging Face model for pictures, text or speech. The repository's own code never runs."""

from __future__ import annotations

import inspect
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from cutline.files.inputs import PHOTO
from cutline.models import checkpoints
from cutline.models.pooling import add_pooling
from cutline.models.request import Labels, Request, Source
from cutline.models.transforms import Unstorable
from shared.errors import BadOption, UnknownModel, one_line, require
from shared.media.photos import read_photo

_PRETRAINING = re.compile("For(MaskedLM|PreTraining|MaskedImageModeling)")
_GENERATES = re.compile("CausalLM|LMHead|Generation|ForSpeechToText|EncoderDecoderModel")
# Weights that may be missing: the first only serves training, and the pooler's output is left out.
_NOT_NEEDED = re.compile(r"(^|\.)masked_spec_embed$|^pooler\.")
# What checkpoints keep from pretraining, and tables that a model makes for itself. No answer reads them.
_LEFT_OVER = re.compile(
    r"^(cls\.(predictions|seq_relationship)|lm_head\.(dense|layer_norm|decoder|bias)|vocab_\w+\.)"
    r"|(^|\.)pooler\.|\.(attn|attention)\.(masked_)?bias$"
    r"|(_ids|_index|_idxs|inv_freq|num_batches_tracked|mask_token|masked_spec_embed)$"
)
# The sentences differ in length, so that the example has padding and its mask is checked.
_SENTENCES = [
    "The camera at the gate saw a grey cat asleep on the warm bonnet of a delivery van.",
    "It stayed there.",
]
_EXAMPLE_S = 4


def load(repo: str, request: Request) -> Source:
    transformers = require("transformers", "models")
    with _quiet():
        try:
            config = transformers.AutoConfig.from_pretrained(repo, trust_remote_code=False)
        except Exception as error:
            raise UnknownModel(
                f"Cannot open {request.spec} ({one_line(error).rstrip('.')}). "
                "Check the connection and the name: OWNER/MODEL, or a folder with a config.json."
            ) from error
        if hasattr(config, "dtype"):  # or --weights would be rounded to the publisher's half precision
            config.dtype = torch.float32
        kind, named = _class_of(transformers, config, request)
        published = config.id2label or {}
        new_head = request.changes_head(len(published))
        if new_head:
            config.num_labels = request.num_classes
        beheaded = bool(_PRETRAINING.search(named)) and kind is transformers.AutoModel
        model, untrained = _model(kind, repo, config, request, new_head, beheaded)
        model = (model.get_encoder() if kind is transformers.AutoModelForSpeechSeq2Seq else model).float()

        name, notes = type(model).__name__, request.notes(len(published))
        if beheaded:
            notes.append(f"The bundle holds the encoder, without the head that {named} has for pretraining.")
        source = Source(model, notes=notes)
        if name.endswith("ForObjectDetection"):  # its hidden states would be most of every reply
            source.outputs = ["logits", "pred_boxes"]
        elif any(key.startswith("pooler.") for key in untrained):
            source.notes.append("Its pooler was never trained, so pooler_output would be random.")
            source.outputs = ["last_hidden_state"]
        if re.search("For[A-Z]", name):
            source.labels = request.labels(_labels(published))
        else:
            add_pooling(repo, source)
        add_input = _add_preprocessing if model.main_input_name == "pixel_values" else _add_example
        add_input(transformers, repo, source)
    return source


def _class_of(transformers: Any, config: Any, request: Request) -> tuple[Any, str]:
    """Returns the class that loads the model, and the name of the class that saved it."""
    named = (config.architectures or [""])[0]
    bare = not named or named.endswith("Model") or _PRETRAINING.search(named)
    generates = _GENERATES.search(named)
    if (bare or generates) and type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq, named
    if generates or (not named and config.is_encoder_decoder):
        raise BadOption(
            f"{request.spec} is a {named or config.model_type}, and not a classifier, detector, segmenter or encoder. "
            "Load it in a function of your own, and give that as file.py:factory."
        )
    if bare and type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        saved = checkpoints.saved_weights(request.weights) if request.weights else ()
        fine_tuned = request.random_weights or any("classifier" in str(key) for key in saved)
        if request.num_classes or fine_tuned or (not named and config.num_labels):
            return transformers.AutoModelForImageClassification, named
    if bare and request.num_classes:
        raise BadOption(
            f"{request.spec} is an encoder with no classifier, so --num-classes does not apply. Leave it out."
        )
    if not _PRETRAINING.search(named):
        # A subclass of the publisher's own, or a former spelling, is tried as the class of its task.
        for name in (named, "AutoModelFor" + named.rpartition("For")[2]):
            if hasattr(kind := getattr(transformers, name, None), "from_pretrained"):
                return kind, named
    return transformers.AutoModel, named


def _labels(published: dict[int, str]) -> Labels | None:
    """Returns the publisher's labels, unless they are placeholders."""
    if all(label == f"LABEL_{index}" for index, label in published.items()):
        return None
    indices = range(len(published))
    return [published[index] for index in indices] if published.keys() == {*indices} else dict(published)


def _add_preprocessing(transformers: Any, repo: str, source: Source) -> None:
    """Adds the publisher's preprocessing of photos, or the reason why a bundle cannot have it."""
    side = getattr(config := source.model.config, "image_size", None)
    channels = getattr(config, "num_channels", 3)
    source.input_shape = (1, channels, side, side) if isinstance(side, int) else None
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(repo, trust_remote_code=False)
    except OSError:
        source.advice = (
            "It has no image processor. "
            "Send .npy, or give the --size, --mean and --std that it was trained with."
        )
    except (ValueError, ImportError) as error:  # there is one, and nothing else may stand in for it
        cause = one_line(error).split(". ")[0]
        source.unstorable = str(Unstorable(f"Its image processor cannot be loaded ({cause})"))
        source.notes.append(source.unstorable)
    else:
        source.take_photos(processor, channels)
        if source.unstorable:
            with suppress(Exception):  # then --example or --input-shape must say
                source.example = _taken(source.model, processor(read_photo(PHOTO), return_tensors="pt"))


def _add_example(transformers: Any, repo: str, source: Source) -> None:
    """Adds an example from the publisher's tokenizer or feature extractor: two sentences, or a rising tone."""
    model, is_text = source.model, source.model.main_input_name == "input_ids"
    try:
        if is_text:
            tokenizer = transformers.AutoTokenizer.from_pretrained(repo, trust_remote_code=False)
            can_pad = tokenizer.pad_token is not None
            inputs = tokenizer(_SENTENCES[: 1 + can_pad], padding=can_pad, return_tensors="pt")
        else:
            extractor = transformers.AutoFeatureExtractor.from_pretrained(repo, trust_remote_code=False)
            times = np.arange(_EXAMPLE_S * extractor.sampling_rate) / extractor.sampling_rate
            sound = 0.1 * np.sin(2000 * times**2) + np.random.default_rng(0).normal(0, 0.01, len(times))
            inputs = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    except (OSError, ValueError, TypeError, AttributeError):
        source.notes.append(
            f"Found no {'tokenizer' if is_text else 'feature extractor'} to make an example with."
        )
    else:
        source.example = _taken(model, inputs)


def _taken(model: Any, inputs: Any) -> dict[str, Any]:
    return {name: inputs[name] for name in inspect.signature(model.forward).parameters if name in inputs}


def _model(
    kind: Any, repo: str, config: Any, request: Request, new_head: bool, beheaded: bool
) -> tuple[Any, list[str]]:
    """Returns the model, and the names of its weights that are random and that no answer needs."""
    options = {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
    if request.pretrained:
        with request.downloading():
            model, report = kind.from_pretrained(repo, trust_remote_code=False, **options)
        utils = require("transformers.utils", "models")
        if not utils.is_peft_available() and utils.find_adapter_config_file(repo):
            raise BadOption(f"{request.spec} has an adapter, which would be left out. Run: pip install peft")
        untrained = [*report["missing_keys"], *_mismatched(report)]
        needed = (key for key in untrained if not _NOT_NEEDED.search(key))
        if missing := sorted(key for key in needed if not (new_head and "classifier" in key)):
            raise BadOption(
                f"{request.spec} has no trained {', '.join(missing[:3])}, so its answers would be random. "
                "Name a fine-tuned model, or give --weights FILE or --random-weights."
            )
        if (dropped := _unexpected(report)) and not (new_head or beheaded):
            raise BadOption(
                f"{request.spec} has trained weights that {type(model).__name__} would leave out: "
                f"{checkpoints.listed(dropped)}. Name its class under architectures in config.json, "
                "or load it in a function of your own and give that as file.py:factory."
            )
        return model, untrained

    model = (
        kind.from_config(config, trust_remote_code=False) if hasattr(kind, "from_config") else kind(config)
    )
    if request.weights:
        state = checkpoints.read_state(model, request.weights, averaged=config.model_type == "timm_wrapper")
        if model.state_dict().keys() <= state.keys():
            checkpoints.fill(model, state, request.weights)
            return model, []
        # Only transformers knows how it has renamed a model's weights since they were saved.
        model, report = type(model).from_pretrained(None, state_dict=state, **options)
        own = model.state_dict()
        checkpoints.check_fit(
            request.weights,
            missing=sorted(report["missing_keys"]),
            unexpected=_unexpected(report),
            wrong={name: (state.get(name, own[name]).shape, own[name].shape) for name in _mismatched(report)},
        )
    return model, []


def _unexpected(report: dict[str, Any]) -> list[str]:
    return sorted(key for key in report["unexpected_keys"] if not _LEFT_OVER.search(key))


def _mismatched(report: dict[str, Any]) -> list[str]:
    """Returns the names of misshapen weights, which some releases of transformers report with their shapes."""
    return [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the library's advice, and its progress bars unless stderr is a terminal."""
    bars = require("transformers.utils.logging", "models")
    hide_bars = bars.is_progress_bar_enabled() and not sys.stderr.isatty()
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    if hide_bars:
        bars.disable_progress_bar()
    try:
        yield
    finally:
        logging.disable(before)
        if hide_bars:
            bars.enable_progress_bar()
