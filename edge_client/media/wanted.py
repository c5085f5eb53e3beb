"""The options of `predict` and `watch` that say how much of an answer is listed."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

from dag.bundle.manifest import Meaning
from dag.tasks.answers import Answer, View, read_answer
from shared.errors import BadOption, suggest
from shared.options import as_list

Classes = str | int | Iterable[str | int]


class Wanted(NamedTuple):
    top: int
    min_score: float
    classes: list[str | int] | None = None

    @classmethod
    def of(cls, top: int, min_score: float, classes: Classes | None = None) -> Wanted:
        """Checks what can be checked without the model."""
        if top < 1 or not 0 <= min_score <= 1:
            raise BadOption(f"top must be 1 or more and min_score from 0 to 1, not {top} and {min_score}.")
        listed = None if classes is None else as_list(classes)
        if listed == [] or any(
            type(one) is bool or not isinstance(one, str | Integral) for one in listed or ()
        ):
            raise BadOption(f"classes takes one or more names or indices, not {classes!r}.")
        return cls(top, float(min_score), listed)

    def indices(self, meaning: Meaning) -> set[int] | None:
        """Returns the indices of the wanted classes in this model, or None for all. Raises for one that it lacks."""
        if self.classes is None:
            return None
        if meaning.task in (None, "embedding", "regression"):
            raise BadOption(
                f"The model's task is {meaning.task or 'unknown'}, which has no classes. Leave out classes."
            )
        return {index for one in self.classes for index in _indices_of(one, meaning)}

    def read(self, output: Any, meaning: Meaning, view: View, mask: Any = None) -> Answer:
        """Returns the wanted part of the answer in a model's output."""
        return read_answer(output, meaning, view, self.top, self.min_score, mask, self.indices(meaning))


def _indices_of(one: str | int, meaning: Meaning) -> list[int]:
    """Returns every class of a name, since some models give two the same. Digits that name none are an index."""
    labels = meaning.labels or []
    if named := [index for index, label in enumerate(labels) if label == one]:
        return named
    if isinstance(one, str) and not one.isdecimal():
        advice = suggest(one, labels) if labels else "Its classes have no names, so give their indices."
        raise BadOption(f"The model has no class {one!r}. {advice}")
    count = len(labels) or meaning.classes
    if int(one) < 0 or (count and int(one) >= count):
        raise BadOption(
            f"The model has no class {one}. Give an index from 0{f' to {count - 1}' if count else ' up'}."
        )
    return [int(one)]
