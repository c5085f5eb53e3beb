"""Maps the class names and numbers in a dataset to a model's output indices."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from dag.bundle.manifest import Meaning
from shared.errors import BadInput, suggest

_NUMBER = re.compile(r"([+-]?\d{1,9})(?:[.,]0{1,2})?")  # 1.000 could be a thousand


def _key(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


class Classes:
    """Finds a classifier's output index from a label, one of its synonyms, or a number."""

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

    def are_unrelated(self, names: Collection[str]) -> bool:
        """Returns whether folders of these names cannot be the classes, by label, by index or by their count."""
        indices = (int(number[1]) for number in map(_NUMBER.fullmatch, names) if number)
        is_known = any(_key(name) in self._named for name in names) or any(i < self.count for i in indices)
        return not is_known and len(names) != self.count

    def index(self, name: str, place: str, by_label: bool) -> int:
        """Returns a class's output index. With `by_label`, a name such as "10" is a label and not an index."""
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
        """Returns each folder's class, by label or by number, or else in sorted order if every class has a folder."""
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


def classes_of(meaning: Meaning) -> Classes | None:
    """Returns a classifier's classes, or None for another model. One logit has two, for no and for yes."""
    if meaning.task not in ("classification", "multi-label") or not meaning.classes:
        return None
    labels = meaning.labels
    return Classes(
        max(meaning.classes, 2), [f"not {labels[0]}", *labels] if labels and len(labels) == 1 else labels
    )
