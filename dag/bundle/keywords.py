"""Accepts a call whose keywords differ from the example's, where `prepare` found that they change nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dag.bundle.manifest import Manifest, Signature
from dag.graph.structure import flatten, unflatten
from dag.values import is_tensor, like
from shared.errors import BadInput


def _changes_nothing(signature: Signature, name: str, value: Any) -> bool:
    """Whether passing `value` for this keyword gives the same answer as leaving the keyword out."""
    if is_tensor(value) or isinstance(value, np.ndarray):
        neutral = signature.neutrals.get(name)
        return neutral is not None and (neutral.value is None or bool((value == neutral.value).all()))
    try:
        return flatten(value, arrays=True)[1] in signature.defaults.get(name, ())
    except BadInput:
        return False


def _in_place_of(manifest: Manifest, name: str, prepared: Any, named: Mapping[str, Any]) -> Any:
    """Returns the value to pass for an argument that the example had and this call leaves out."""
    signature = manifest.signature
    if prepared in signature.defaults.get(name, ()):
        return unflatten(prepared, [])
    neutral, first = signature.neutrals.get(name), named.get(signature.names[0])
    inputs = manifest.inputs
    if neutral and name in signature.names and getattr(first, "ndim", None) == len(inputs[0].shape):
        shape, dtype = [first.shape[axis] for axis in neutral.axes], inputs[signature.names.index(name)].dtype  # type: ignore[union-attr]
        return like([np.full(shape, neutral.value or 0, dtype)], [first])[0]
    raise BadInput(
        f"The argument {name!r} is missing. The model was prepared with ({', '.join(signature.arguments['keys'])}); "
        "pass those, or prepare it again without it."
    )


def as_prepared(manifest: Manifest, named: dict[str, Any]) -> dict[str, Any]:
    """Returns the call with exactly the example's keywords. Raises BadInput for one that may change the answer."""
    signature = manifest.signature
    expected = dict(zip(signature.arguments["keys"], signature.arguments["items"], strict=True))
    for name, value in named.items():
        if name not in expected and not _changes_nothing(signature, name, value):
            raise BadInput(
                f"The argument {name!r} may change the answer, and the model was prepared with only "
                f"({', '.join(expected)}). Leave it out, or prepare the model again with it."
            )
    result = {}
    for name, prepared in expected.items():
        given = named.get(name)
        has_stand_in = name in signature.neutrals or prepared in signature.defaults.get(name, ())
        is_default = not hasattr(given, "shape") and has_stand_in and _changes_nothing(signature, name, given)
        is_given = name in named and not is_default
        result[name] = given if is_given else _in_place_of(manifest, name, prepared, named)
    return result
