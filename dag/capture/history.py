"""Refuses a model whose answer depends on earlier calls, and empties a model's caches before a trace."""

from __future__ import annotations

from typing import Any

from torch import Size, nn

from dag.bundle.manifest import Signature
from dag.capture import probes
from dag.capture.export import Stateful
from dag.capture.probes import Leaves
from dag.pytorch.compare import difference
from dag.pytorch.state import holders, preserved

_MUCH_LATER = 10**6  # added to the model's counters, as if that many calls had passed
_STRICT = 0.01  # of the usual tolerance, since a slow average moves the answer only a little in a few calls


def _values(model: nn.Module) -> dict[tuple[str, Any], tuple[Any, Any]]:
    return {(one.name, key): (one.items, value) for one in holders(model) for key, value in one.entries()}


def check_history(model: nn.Module, signature: Signature, example: Leaves, answer: Any) -> None:
    """Raises Stateful if an input's answer changes after other inputs. `answer` is the example's first one."""
    other = probes.varied(example, seed=6)
    louder = [leaf * 3 if leaf.is_floating_point() else leaf for leaf in probes.varied(example, seed=7)]
    with preserved(model, parameters=False):
        alone = probes.try_model(model, signature, other)
    with preserved(model, parameters=False):
        before = _values(model)
        probes.try_model(model, signature, louder)
        written = [place for place, new in _values(model).items() if before.get(place, new)[1] is not new[1]]
        for leaves, expected in ((example, (answer,)), (other, alone), (example, (answer,))):
            between = _values(model)
            got = probes.try_model(model, signature, leaves)
            if problem := expected and difference(expected, got, _STRICT if written else 1):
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


def forget_sizes(model: nn.Module, signature: Signature, example: Leaves) -> None:
    """Empties each size that the model caches and would fill in again, such as that of a YOLO head's anchors.

    A trace would otherwise compare its sizes with those of the last call, and hold only for the same outcome.
    """
    sizes = [(items, key) for (_, key), (items, value) in _values(model).items() if type(value) is Size]
    if not sizes:
        return
    with preserved(model, parameters=False):
        for items, key in sizes:
            items[key] = Size()
        probes.try_model(model, signature, example)
        refilled = [(items, key) for items, key in sizes if items[key]]
    for items, key in refilled:
        items[key] = Size()
