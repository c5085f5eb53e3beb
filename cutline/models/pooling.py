"""Reads how the publisher of a sentence-transformers model makes one vector of its tokens.

Each setting is followed, or is known to change no vector. With any other, the model gives no embedding.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from cutline.models.request import Source
from shared.errors import one_line, require

_TOKENS = "last_hidden_state"
# In the order in which that library joins them.
_MODES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "lasttoken": "lasttoken"}
_ENCODERS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# For each file, the settings that are read here or may have any value, and those that must have a certain one.
_POOLING_FREE = {"word_embedding_dimension", "embedding_dimension", "pooling_mode"}
_POOLING_FIXED = {"include_prompt": True}
_ENCODER_FREE = {"max_seq_length", "unpad_inputs"}
_ENCODER_FIXED = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": _TOKENS}},
    "module_output_name": "token_embeddings",
}
_MODEL_FREE = {"__version__", "similarity_fn_name", "prompts", "default_prompt_name", "truncate_dim"}
_MODEL_FIXED = {"model_type": "SentenceTransformer"}
_NORMALISE_FIXED = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


class _NotFollowed(Exception): ...


def _published(repo: str, file: str) -> Any:
    """Returns the contents of one of the repository's JSON files, or None if it has no such file."""
    hub = require("transformers.utils.hub", "models")
    path = hub.cached_file(
        repo, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    try:
        return json.loads(Path(path).read_bytes()) if path else None
    except ValueError as error:
        raise _NotFollowed(f"{file}, which is damaged ({one_line(error)})") from error


def add_pooling(repo: str, source: Source) -> None:
    """Adds the publisher's pooling to the source, or the reason why it cannot be followed."""
    try:
        if modules := _published(repo, "modules.json"):
            source.embedding = _fields(repo, modules, source.model.config)
    except _NotFollowed as error:
        source.embedding = {"output": _TOKENS}
        source.no_embedding = (
            f"Cutline cannot follow its {error}, so its answer has no embedding. Make that from {_TOKENS}."
        )
        source.notes.append(source.no_embedding)


def _fields(repo: str, modules: list[dict[str, Any]], config: Any) -> dict[str, Any]:
    """Returns the pooling as fields of `Meaning`."""
    for module, kind in zip(modules, ["Transformer", "Pooling", *["Normalize"] * len(modules)], strict=False):
        name = module.get("type", "")
        if not (name.startswith("sentence_transformers.") and name.endswith(f".{kind}")):
            raise _NotFollowed(f"{name.removeprefix('sentence_transformers.models.')} module")
    if len(modules) < 2:
        raise _NotFollowed("modules.json, which has no Pooling module")
    encoder, pooling, *normalisers = (f"{module.get('path', '')}/".lstrip("/") for module in modules)
    if encoder and _published(repo, f"{encoder}config.json"):
        raise _NotFollowed(f"modules.json, whose encoder is in the folder {encoder}")
    for folder in filter(None, normalisers):
        _settings(repo, f"{folder}config.json", set(), _NORMALISE_FIXED)
    model = _settings(repo, "config_sentence_transformers.json", _MODEL_FREE, _MODEL_FIXED)
    if (model.get("prompts") or {}).get(model.get("default_prompt_name")):
        raise _NotFollowed("default_prompt_name, which puts a prompt before each text")
    return {
        "output": _TOKENS,
        "pooling": _modes(repo, f"{pooling}config.json"),
        "normalised": bool(normalisers),
        "dimensions": model.get("truncate_dim"),
        "max_tokens": _max_tokens(repo, encoder, config),
    }


def _settings(repo: str, file: str, free: set[str], fixed: dict[str, Any]) -> dict[str, Any]:
    """Returns a file's settings. It raises for a `fixed` one that differs, and for any unknown one that is set."""
    settings = _published(repo, file) or {}
    for key, value in settings.items():
        if key not in free and (value != fixed[key] if key in fixed else value):
            raise _NotFollowed(f"setting {key}: {json.dumps(value)} in {file}")
    return settings


def _modes(repo: str, file: str) -> list[str]:
    flags = {f"pooling_mode_{flag}": mode for mode, flag in _MODES.items()}
    settings = _settings(repo, file, _POOLING_FREE | flags.keys(), _POOLING_FIXED)
    named = settings.get("pooling_mode") or [mode for flag, mode in flags.items() if settings.get(flag)]
    modes = [named] if isinstance(named, str) else list(named)
    if not modes or not set(modes) <= _MODES.keys():
        raise _NotFollowed(f"setting pooling_mode: {json.dumps(named or None)} in {file}")
    return modes


def _max_tokens(repo: str, folder: str, config: Any) -> int | None:
    """Returns the length at which the publisher cuts a text off. It raises for lower-casing that the tokenizer lacks."""
    tokenizer = _published(repo, "tokenizer_config.json") or {}
    free = _ENCODER_FREE | ({"do_lower_case"} if tokenizer.get("do_lower_case") else set())
    files = (f"{folder}sentence_{name}_config.json" for name in _ENCODERS)
    settings = next(filter(None, (_settings(repo, file, free, _ENCODER_FIXED) for file in files)), {})
    limits = tokenizer.get("model_max_length"), getattr(config, "max_position_embeddings", None)
    return settings.get("max_seq_length") or min(
        (int(one) for one in limits if one and 0 < one < 2**31), default=None
    )
