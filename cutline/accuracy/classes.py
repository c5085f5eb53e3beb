"""Which of a model's outputs a dataset means by a class's name or number."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from shared.errors import BadInput, suggest

_NUMBER = re.compile(r"([+-]?\d{1,9})(?:[.,]0{1,2})?")  # 1.000 could be a thousand


def _key(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


class Classes:
    def __init__(self, count: int, labels: Sequence[str] | None) -> None:
        self.count, self._labels = count, labels if labels and len(labels) == count else ()
        whole: dict[str, set[int]] = {}
        synonyms: dict[str, set[int]] = {}  # ImageNet writes "tench, Tinca tinca"
        for index, label in enumerate(self._labels):
            whole.setdefault(_key(label), set()).add(index)
            for synonym in label.split(","):
                synonyms.setdefault(_key(synonym), set()).add(index)
        self._named = synonyms | whole

    def are_labels(self, names: Collection[str]) -> bool:
        return all(_key(name) in self._named for name in names)

    def index(self, name: str, place: str, by_label: bool) -> int:
        """`by_label` settles a name such as "10", which may be both a label and another class's index."""
        if not by_label and (number := _NUMBER.fullmatch(name)):
            if not 0 <= int(number[1]) < self.count:
                raise BadInput(
                    f"{place}: the class {name} is out of range. Number the model's classes from 0 to "
                    f"{self.count - 1}."
                )
            return int(number[1])
        found = sorted(self._named.get(_key(name), ()))
        if len(found) > 1:
            raise BadInput(f"{place}: {name!r} names the classes {found}. Use the index of the one you mean.")
        if not found:
            hint = suggest(name, self._labels) if self._labels else "The model has no labels."
            raise BadInput(
                f"{place}: {name[:80]!r} is not a class of the model. "
                f"Use a label, or an index from 0 to {self.count - 1}. {hint}"
            )
        return found[0]

    def of_folders(self, names: Sequence[str], path: Path) -> list[int]:
        """By label or by number; failing that in ImageFolder's sorted order, if every class has a folder."""
        by_label, order = self.are_labels(names), sorted(names)
        in_order = (
            len(names) == self.count
            and not by_label
            and not all(map(_NUMBER.fullmatch, names))
            and all(index in self._named.get(_key(name), {index}) for index, name in enumerate(order))
        )
        if not in_order:
            return [self.index(name, str(path / name), by_label) for name in names]
        logging.getLogger("cutline").warning(
            "The classes in %s are taken in sorted order: %r is 0 and %r is %d.",
            *(path, order[0], order[-1], self.count - 1),
        )
        return [order.index(name) for name in names]
