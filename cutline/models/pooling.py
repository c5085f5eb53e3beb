"""How the publisher of a sentence-transformers model makes one vector of its tokens."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from cutline.models.request import Source
from shared.errors import require

# In the order in which that library joins them.
_MODES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "lasttoken": "lasttoken"}


def _published(repo: str, file: str) -> Any:
    hub = require("transformers.utils.hub", "models")
    path = hub.cached_file(
        repo, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return json.loads(Path(path).read_bytes()) if path else None


def with_pooling(repo: str, source: Source) -> Source:
    fields: dict[str, Any] = {}
    for module in _published(repo, "modules.json") or ():
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = _published(repo, f"{module['path']}/config.json") or {}
            flagged = {
                key.removeprefix("pooling_mode_")
                for key, on in config.items()
                if key.startswith("pooling_mode_") and on
            }
            named = config.get("pooling_mode") or [mode for mode, flag in _MODES.items() if flag in flagged]
            modes = [named] if isinstance(named, str) else list(named)
            if modes and set(modes) <= _MODES.keys() and flagged <= set(_MODES.values()):
                fields |= {"output": "last_hidden_state", "pooling": modes}
                continue
        if kind == "Normalize":
            fields["normalised"] = True
        elif kind != "Transformer":
            note = (
                f"Its {kind} module is yours to apply to last_hidden_state, so its answer has no embedding."
            )
            return replace(source, notes=[*source.notes, note])
    return replace(source, embedding=fields) if "pooling" in fields else source
