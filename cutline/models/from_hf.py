"""`hf:REPO`: a Hugging Face image classifier, from the hub or a folder. Code in the repository never runs."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cutline.models import checkpoints
from cutline.models.request import Request, Source
from cutline.models.transforms import describe
from shared.errors import BadOption, UnknownModel, one_line, require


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
        if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise BadOption(
                f"{request.spec} is a {config.model_type} model, not an image classifier. "
                "Load it in a function of your own, and give that as file.py:factory."
            )
        published = [label for _, label in sorted(config.id2label.items())]
        new_head = request.changes_head(len(published))
        if new_head:
            config.num_labels = request.num_classes
        model = _model(transformers.AutoModelForImageClassification, repo, config, request, new_head).float()
        labels = None if published[:1] == ["LABEL_0"] else request.labels(published)
        notes = request.notes(len(published))
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(repo, trust_remote_code=False)
            return Source(model, describe(processor), labels, notes=notes)
        except (OSError, ValueError, BadOption):
            notes.append(
                "Found no preprocessing that a bundle can hold. Send .npy, or give --size, --mean, --std."
            )
            side = getattr(config, "image_size", None)
            shape = (1, getattr(config, "num_channels", 3), side, side) if isinstance(side, int) else None
            return Source(model, None, labels, shape, notes=notes)


def _model(auto: Any, repo: str, config: Any, request: Request, new_head: bool) -> Any:
    options = {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
    if request.pretrained:
        try:
            model, report = auto.from_pretrained(repo, trust_remote_code=False, **options)
        except Exception as error:
            raise request.download_failed(error) from error
        untrained = [*report["missing_keys"], *_mismatched(report)]
        if untrained := sorted(key for key in untrained if not (new_head and "classifier" in key)):
            raise BadOption(
                f"{request.spec} has no trained {', '.join(untrained[:3])}, so its answers would be random. "
                "Name a fine-tuned classifier, or give --weights FILE or --random-weights."
            )
        return model

    model = auto.from_config(config, trust_remote_code=False)
    if request.weights:
        state = checkpoints.read_state(model, request.weights)
        if model.state_dict().keys() <= state.keys():
            checkpoints.fill(model, state, request.weights)
            return model
        # Only transformers knows how it has renamed a model's weights since they were saved.
        model, report = type(model).from_pretrained(None, state_dict=state, **options)
        own = model.state_dict()
        checkpoints.check_fit(
            request.weights,
            missing=sorted(report["missing_keys"]),
            unexpected=sorted(report["unexpected_keys"]),
            wrong={name: (state.get(name, own[name]).shape, own[name].shape) for name in _mismatched(report)},
        )
    return model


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
