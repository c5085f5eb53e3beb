"""`hf:REPO`: a Hugging Face model for pictures, text or speech, from the hub or a folder. Its own code never runs."""

from __future__ import annotations

import inspect
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from cutline.models import checkpoints
from cutline.models.request import Request, Source
from cutline.models.transforms import describe
from shared.errors import BadOption, UnknownModel, one_line, require

_CLASSIFIER, _DETECTOR, _SPEECH = "ForImageClassification", "ForObjectDetection", "ForSpeechSeq2Seq"
_OTHER_HEADS = """ForSemanticSegmentation ForSequenceClassification ForTokenClassification ForQuestionAnswering
    ForCTC ForAudioClassification"""
# One is for training, and the other's output is left out.
_NOT_NEEDED = re.compile(r"(^|\.)masked_spec_embed$|^pooler\.")
# Of unequal length, so that the example has padding and its mask is checked.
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
        head = _head(transformers, config, request)
        published = [label for _, label in sorted(config.id2label.items())]
        new_head = request.changes_head(len(published))
        if new_head:
            config.num_labels = request.num_classes
        model, untrained = _model(getattr(transformers, f"AutoModel{head}"), repo, config, request, new_head)
        model = (model.get_encoder() if head == _SPEECH else model).float()
        labels = None if published[:1] == ["LABEL_0"] or not head else request.labels(published)
        source = Source(model, None, labels, notes=request.notes(len(published)))
        if head == _DETECTOR:  # its hidden states would be most of every reply
            source = replace(source, outputs=["logits", "pred_boxes"])
        elif any(key.startswith("pooler.") for key in untrained):
            source = replace(source, outputs=["last_hidden_state"])
        if model.main_input_name == "pixel_values":
            return _for_photos(transformers, repo, source)
        return _with_example(transformers, repo, source)


def _head(transformers: Any, config: Any, request: Request) -> str:
    """The end of the name of the class that loads it, which is empty for a bare encoder."""
    published = " ".join(config.architectures or ())
    for head in (_CLASSIFIER, _DETECTOR, *_OTHER_HEADS.split()):
        if head in published:
            return head
    if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return _SPEECH
    fine_tuned = not published or not request.pretrained or request.num_classes
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING and fine_tuned:
        return _CLASSIFIER
    generates = config.is_encoder_decoder or re.search("CausalLM|LMHead|Generation", published)
    if generates or type(config) not in transformers.MODEL_MAPPING:
        raise BadOption(
            f"{request.spec} is a {published or config.model_type}, and not a classifier, detector, segmenter or encoder. "
            "Load it in a function of your own, and give that as file.py:factory."
        )
    if request.num_classes:
        raise BadOption(f"{request.spec} is an encoder with no classifier, so --num-classes does not apply.")
    return ""


def _for_photos(transformers: Any, repo: str, source: Source) -> Source:
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(repo, trust_remote_code=False)
        return replace(source, preprocess=describe(processor))
    except (OSError, ValueError, BadOption):
        source.notes.append(
            "Found no preprocessing that a bundle can hold. Send .npy, or give --size, --mean, --std."
        )
        side = getattr(config := source.model.config, "image_size", None)
        shape = (1, getattr(config, "num_channels", 3), side, side) if isinstance(side, int) else None
        return replace(source, input_shape=shape)


def _with_example(transformers: Any, repo: str, source: Source) -> Source:
    """Two sentences or a few seconds of a rising tone, through the publisher's tokenizer or feature extractor."""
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
        return source
    taken = inspect.signature(model.forward).parameters
    return replace(source, example={name: inputs[name] for name in taken if name in inputs})


def _model(auto: Any, repo: str, config: Any, request: Request, new_head: bool) -> tuple[Any, list[str]]:
    """The model, and those of its weights that are random and not needed."""
    options = {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
    if request.pretrained:
        try:
            model, report = auto.from_pretrained(repo, trust_remote_code=False, **options)
        except Exception as error:
            raise request.download_failed(error) from error
        untrained = [*report["missing_keys"], *_mismatched(report)]
        needed = (key for key in untrained if not _NOT_NEEDED.search(key))
        if missing := sorted(key for key in needed if not (new_head and "classifier" in key)):
            raise BadOption(
                f"{request.spec} has no trained {', '.join(missing[:3])}, so its answers would be random. "
                "Name a fine-tuned model, or give --weights FILE or --random-weights."
            )
        return model, untrained

    model = auto.from_config(config, trust_remote_code=False)
    if request.weights:
        state = checkpoints.read_state(model, request.weights)
        if model.state_dict().keys() <= state.keys():
            checkpoints.fill(model, state, request.weights)
            return model, []
        # Only transformers knows how it has renamed a model's weights since they were saved.
        model, report = type(model).from_pretrained(None, state_dict=state, **options)
        own = model.state_dict()
        checkpoints.check_fit(
            request.weights,
            missing=sorted(report["missing_keys"]),
            unexpected=sorted(report["unexpected_keys"]),
            wrong={name: (state.get(name, own[name]).shape, own[name].shape) for name in _mismatched(report)},
        )
    return model, []


def _mismatched(report: dict[str, Any]) -> list[str]:
    """Some releases of transformers report each name alone, and others with its shapes."""
    return [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the library's advice, and its progress bars unless someone is watching."""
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
