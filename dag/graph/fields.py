"""Keeps only the wanted fields of a model's result."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection
from typing import Any

from shared.errors import BadOption, suggest


def _is_per_sample(result: Any) -> bool:
    """Whether the result is a list with a dict for each picture, as torchvision's detectors give."""
    return type(result) is list and bool(result) and all(isinstance(item, dict) for item in result)


def _field_names(result: Any) -> list[str]:
    if _is_per_sample(result):
        return _field_names(result[0])
    if isinstance(result, dict):
        return list(map(str, result))
    if isinstance(result, tuple | list):
        return list(getattr(result, "_fields", map(str, range(len(result)))))
    return [name for name, value in getattr(result, "__dict__", {}).items() if value is not None]


def check_fields(result: Any, wanted: Collection[str]) -> None:
    """Raises BadOption unless `wanted` names one or more fields of the result."""
    known = _field_names(result)
    if not known:
        raise BadOption("The model's result has no fields to choose from. Leave outputs out.")
    if not wanted:
        raise BadOption(f"outputs must name at least one of {', '.join(known)}.")
    for name in wanted:
        if name not in known:
            raise BadOption(f"The model's result has no field {name!r}. {suggest(name, known)}")


def only_fields(result: Any, wanted: Collection[str] | None) -> Any:
    """Returns the result with only the wanted fields. A dict loses its other keys, and other types hold None there."""
    if wanted is None:
        return result
    if _is_per_sample(result):
        return [only_fields(item, wanted) for item in result]
    kind: Any = type(result)
    if isinstance(result, tuple | list):
        fields = zip(_field_names(result), result, strict=True)
        items = [item if name in wanted else None for name, item in fields]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    kept = kind.__new__(kind)  # a constructor might insist on the others
    if isinstance(result, dict):
        base: Any = OrderedDict if isinstance(result, OrderedDict) else dict
        for key in (key for key in result if str(key) in wanted):
            base.__setitem__(kept, key, result[key])
    for name, value in getattr(result, "__dict__", {}).items():
        vars(kept)[name] = value if name in wanted else None
    return kept
