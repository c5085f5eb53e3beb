"""Turns the names of a model's classes into a list by index."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Set
from numbers import Integral
from typing import Any

from shared.errors import BadOption

Labels = Iterable[Any] | Mapping[Any, Any]
_MOST_CLASSES = 10**7


def _is_index(value: Any) -> bool:
    return isinstance(value, Integral) or (isinstance(value, str) and value.strip().isdecimal())


def by_index(labels: Labels) -> list[str]:
    """Returns the names from a list, `{index: name}` or `{name: index}`. A class with no name is called by its index."""
    if isinstance(labels, str | bytes | os.PathLike | Set) and not isinstance(labels, type({}.keys())):
        raise BadOption(f"labels is a list of names or a dict, not a {type(labels).__name__}.")
    if not isinstance(labels, Mapping):
        return list(map(str, labels))
    # ImageFolder's names may be digits too, and then only the types tell which side is the index.
    name_first = all(isinstance(key, str) and isinstance(value, Integral) for key, value in labels.items())
    if name_first or not all(map(_is_index, labels)):
        pairs = [(index, name) for name, index in labels.items()]
    else:
        pairs = list(labels.items())
    names: dict[int, str] = {}
    for index, name in pairs:
        if not (_is_index(index) and 0 <= int(index) < _MOST_CLASSES):
            raise BadOption(
                f"Each of the {len(pairs)} labels needs an index from 0 up, and {index!r} is none. Correct that entry."
            )
        if int(index) in names:
            raise BadOption(
                f"Two of the {len(pairs)} labels have the index {index}: {names[int(index)]!r} and {name!r}. "
                "Keep one of them."
            )
        names[int(index)] = str(name)
    return [names.get(index, str(index)) for index in range(max(names, default=-1) + 1)]


def published(config: Mapping[str, Any], count: int) -> list[str] | None:
    """Returns a Hugging Face model's names for its first `count` classes, or None if they are placeholders."""
    names = {int(index): name for index, name in (config.get("id2label") or {}).items()}
    if all(name == f"LABEL_{index}" for index, name in names.items()):
        return None
    return [str(names.get(index, index)) for index in range(count)]
