"""Reads a model's outline: its class's name, its configuration and its plain attributes, as data."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from torch import nn

from dag.bundle.manifest import Outline
from dag.graph.structure import flatten, type_names
from shared.arrays import dtype_name
from shared.errors import BadInput

_MAX_ATTRIBUTE_CHARACTERS = 30_000
_MAX_CHILDREN = 64


def outline_of(model: nn.Module) -> Outline:
    modules = {"": model} | dict(list(model.named_children())[:_MAX_CHILDREN])
    attributes = {path: found for path, module in modules.items() if (found := _plain_attributes(module))}
    dtypes = (dtype_name(weight.dtype) for weight in model.parameters() if weight.is_floating_point())
    return Outline(
        class_name=type(model).__name__,
        main_input=str(getattr(model, "main_input_name", "input")),
        dtype=next(dtypes, "float32"),
        config=_config_of(model),
        attributes=attributes,
    )


def _config_of(model: Any) -> dict[str, Any] | None:
    """Returns a Hugging Face model's configuration, without its name, which may be a folder on this machine."""
    with suppress(AttributeError, TypeError, ValueError):
        text = model.config.to_json_string(use_diff=False)
        return json.loads(
            text, object_hook=lambda part: {k: v for k, v in part.items() if k != "_name_or_path"}
        )
    return None


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Describes the attributes that are numbers or containers of them. Text may be a secret, so it is left out."""
    found = {}
    for name, value in vars(module).items():
        is_public = not name.startswith("_") and name != "training"
        if is_public and isinstance(value, int | float | tuple | list | dict):
            with suppress(BadInput):
                leaves, structure = flatten(value)
                is_plain = not leaves and not type_names(structure) and not _has_text(value)
                if is_plain and len(json.dumps(structure)) <= _MAX_ATTRIBUTE_CHARACTERS:
                    found[name] = structure
    return found


def _has_text(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_text, value.items() if isinstance(value, dict) else value))
    return isinstance(value, str)
