"""A module with no weights that goes where the model went, and answers through the split."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from dag.bundle.calls import Arguments
from dag.bundle.manifest import Outline
from dag.graph.structure import unflatten
from dag.pytorch.tensors import DTYPES

# The output, and its version's outline if that is known.
Call = Callable[[Arguments], tuple[Any, Outline | None]]


class StandIn(nn.Module):
    """Has the attributes that code around a model usually reads. Moving or casting it changes only `device` and `dtype`."""

    _marker: torch.Tensor
    _outline: Outline

    def __init__(self, call: Call, outline: Outline) -> None:
        super().__init__()
        # In a closure, so that a copy of the module, or of its parent, shares the connection.
        self._call = lambda arguments: call(arguments)
        self.register_buffer("_marker", torch.empty(0, dtype=DTYPES[outline.dtype]), persistent=False)
        self._take(outline)
        self.eval()

    def _take(self, outline: Outline) -> None:
        values = {
            path: {name: unflatten(structure, []) for name, structure in attributes.items()}
            for path, attributes in outline.attributes.items()
        }
        known = values.pop("", {}) | {path: SimpleNamespace(**found) for path, found in values.items()}
        known |= {"config": _config_from(outline.config)} if outline.config else {}
        known |= {"main_input_name": outline.main_input, "_outline": outline}
        vars(self).update({name: value for name, value in known.items() if not hasattr(StandIn, name)})

    @property
    def device(self) -> torch.device:
        return self._marker.device

    @property
    def dtype(self) -> torch.dtype:
        return self._marker.dtype

    def can_generate(self) -> bool:
        return False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        output, outline = self._call((args, kwargs))
        if outline is not None and outline is not self._outline:  # a new version's answer needs its labels
            self._take(outline)
        return output


def stand_in(call: Call, outline: Outline) -> nn.Module:
    """Returns a stand-in whose class has the model's name, which is how a pipeline tells whether it suits the task."""
    return type(outline.class_name, (StandIn,), {})(call, outline)


def _config_from(fields: dict[str, Any]) -> Any:
    """The publisher's own class, where transformers is installed and knows it."""
    with suppress(ImportError, KeyError):
        from transformers import CONFIG_MAPPING

        return CONFIG_MAPPING[fields["model_type"]].from_dict(dict(fields))
    labels = {int(index): label for index, label in (fields.get("id2label") or {}).items()}
    return SimpleNamespace(**fields | {"id2label": labels})
