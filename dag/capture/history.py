"""Refuses a model whose answer depends on earlier calls, and empties a model's caches before a trace."""

from __future__ import annotations

from typing import Any

from torch import Size, nn

from dag.capture import probes
from dag.capture.example import Case, Example
from dag.capture.export import Stateful
from dag.pytorch.compare import difference
from dag.pytorch.state import holders

_MUCH_LATER = 10**6  # added to the model's counters, as if that many calls had passed
_STRICT = 0.01  # of the usual tolerance, since a slow average moves the answer only a little in a few calls


def _values(model: nn.Module) -> dict[tuple[str, Any], tuple[Any, Any]]:
    return {(one.name, key): (one.items, value) for one in holders(model) for key, value in one.entries()}


def check_history(example: Example, first: Case) -> None:
    """Raises Stateful if an input's answer changes after other inputs. `first` has the example's first answer."""
    model, other = example.model, probes.varied(first.leaves, seed=6)
    louder = [leaf * 3 if leaf.is_floating_point() else leaf for leaf in probes.varied(first.leaves, seed=7)]
    with example.undoing():
        alone = example.try_run(other)
    with example.undoing():
        before = _values(model)
        example.try_run(louder)
        written = [place for place, new in _values(model).items() if before.get(place, new)[1] is not new[1]]
        slack = _STRICT if written else 1
        for leaves, expected in ((first.leaves, first), (other, alone), (first.leaves, first)):
            between = _values(model)
            got = example.try_run(leaves)
            if problem := expected and difference(expected.answer, got and got.answer, slack):
                names = ", ".join(repr(f"{name}.{key}".lstrip(".")) for name, key in written[:3])
                raise Stateful(
                    f"The model gives two answers to one input even in eval mode ({problem}), so no split can match it. "
                    + (f"It keeps {names} between calls. " if names else "")
                    + "Pass its randomness or state in as a tensor."
                )
            for place, (items, value) in _values(model).items():
                has_counted = type(value) is int and between.get(place, (None, None))[1] == value - 1
                if has_counted and place in written:
                    items[place[1]] = value + _MUCH_LATER


def forget_sizes(example: Example) -> None:
    """Empties each size that the model caches and would fill in again, such as that of a YOLO head's anchors.

    A trace would otherwise compare its sizes with those of the last call, and hold only for the same outcome.
    """
    values = _values(example.model)
    sizes = [(items, key) for (_, key), (items, value) in values.items() if type(value) is Size]
    if not sizes:
        return
    with example.undoing():
        for items, key in sizes:
            items[key] = Size()
        example.try_run(example.leaves)
        refilled = [(items, key) for items, key in sizes if items[key]]
    for items, key in refilled:
        items[key] = Size()
