"""Turns a call of the model into a flat list of tensors and back, and checks that the bundle can answer it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from dag.bundle.manifest import Manifest, Signature, ValueInfo
from dag.graph.sizes import Shapes, describe, evaluate, holds
from dag.graph.structure import Structure, flatten, unflatten
from dag.values import is_tensor, like
from shared.arrays import FLOATS, Tagged, dtype_name, from_float32
from shared.errors import BadInput
from shared.media.photos import needed, preprocessed

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def by_parameter(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a call's arguments by the names of the forward method's parameters."""
    known = signature.positional
    named = {known[i] if i < len(known) else f"args[{i}]": value for i, value in enumerate(args)}
    for name in kwargs.keys() & named.keys():
        raise BadInput(f"The argument {name!r} was given twice. Pass it by position or by name.")
    return {**named, **kwargs}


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


def _as_prepared(manifest: Manifest, named: dict[str, Any]) -> dict[str, Any]:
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


def _ordered_like(value: Any, node: Structure) -> Any:
    """Returns `value` with its plain dicts in the example's order, and its lists and tuples of the example's type."""
    if not isinstance(node, dict) or "type" in node:
        return value
    kind, items = node.get("kind"), node.get("items", ())
    if kind == "dict" and isinstance(value, Mapping) and set(value) == set(map(str, node["keys"])):
        return {key: _ordered_like(value[key], item) for key, item in zip(node["keys"], items, strict=True)}
    if kind in ("list", "tuple") and type(value) in (list, tuple) and len(value) == len(items):
        return (list if kind == "list" else tuple)(map(_ordered_like, value, items))
    return value


def bind(manifest: Manifest, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns a call's tensors. Raises BadInput unless the captured graph answers that call as the model would."""
    signature = manifest.signature
    named = _as_prepared(manifest, by_parameter(signature, args, kwargs))
    leaves, structure = flatten(_ordered_like(named, signature.arguments), arrays=True)
    for name, given, wanted in zip(named, structure["items"], signature.arguments["items"], strict=True):
        if given != wanted:
            is_leaf = isinstance(wanted, dict) and "leaf" in wanted
            was = "a tensor" if is_leaf else "its value and nesting in the example"
            raise BadInput(f"The argument {name!r} must be {was}. To change that, prepare the model again.")
    for name, leaf, info in zip(signature.names, leaves, manifest.inputs, strict=True):
        if (dtype := dtype_name(leaf.dtype)) != info.dtype:
            raise BadInput(f"The input {name!r} has dtype {dtype}; the model takes {info.dtype}. Convert it.")
    check_shapes(manifest, [leaf.shape for leaf in leaves])
    return leaves


def unbind(signature: Signature, leaves: Sequence[Any]) -> Arguments:
    """Returns the call that has these tensors, with its arguments passed as the example passed them."""
    named = list(unflatten(signature.arguments, leaves).items())
    return tuple(value for _, value in named[: signature.by_position]), dict(named[signature.by_position :])


def as_example_takes(manifest: Manifest, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Gives a file's arrays the example's nesting, ranks and dtypes. A file cannot say "a list" or "bfloat16"."""
    signature, infos = manifest.signature, manifest.inputs
    given = dict(zip(signature.names, args, strict=False)) | dict(kwargs)
    if len(args) + len(kwargs) != len(given):
        return tuple(args), dict(kwargs)
    for name, info in zip(signature.names, infos, strict=True):
        if name in given:
            given[name] = _cast(_with_rank(given[name], info, len(infos)), info.dtype or "float32")
    if given.keys() == set(signature.names):
        return unbind(signature, [given[name] for name in signature.names])
    # `bind` judges the arguments that the file adds or leaves out.
    return tuple(given[name] for name in signature.names[: len(args)]), {name: given[name] for name in kwargs}


def _with_rank(leaf: np.ndarray, info: ValueInfo, inputs: int) -> np.ndarray:
    """Adds or removes a batch axis of one, so that `leaf` has the rank of `info`. The model has `inputs` tensors."""
    if leaf.ndim == len(info.shape) + 1 and len(leaf) == 1:  # detectors take images with no batch axis
        return leaf[0, ...]
    batches = [1, *(["dim", index, 0] for index in range(inputs))]  # a free batch may follow any input's
    return leaf[None] if leaf.ndim == len(info.shape) - 1 and info.shape[0] in batches else leaf


def photo_arguments(manifest: Manifest, image: Image.Image) -> Arguments:
    """Returns the call that gives the model this photo, preprocessed."""
    return as_example_takes(manifest, (preprocessed(needed(manifest.preprocess), image),), {})


def _cast(leaf: np.ndarray, dtype: str) -> Any:
    """Casts floats to the model's float type, and integers to int64. Integers never become floats: they may be pixels."""
    if leaf.dtype.kind == "f" and dtype == "bfloat16":
        return Tagged(from_float32(leaf.astype(np.float32), dtype), dtype)
    fits = dtype in FLOATS if leaf.dtype.kind == "f" else dtype == "int64" and leaf.dtype.kind in "biu"
    return leaf.astype(dtype, copy=False) if fits else leaf


def check_shapes(manifest: Manifest, shapes: Shapes) -> None:
    """Raises BadInput unless the captured graph holds for inputs of these shapes."""
    names, infos = manifest.signature.names, manifest.inputs
    if len(shapes) != len(infos):
        raise BadInput(
            f"The model takes {len(infos)} input tensors, not {len(shapes)}. Pass them as the example did."
        )
    ranks_match = all(len(shape) == len(info.shape) for shape, info in zip(shapes, infos, strict=True))
    for index, (shape, info) in enumerate(zip(shapes, infos, strict=True)):
        if len(shape) != len(info.shape) or (ranks_match and not has_shape(info, shape, shapes)):
            raise BadInput(
                f"The input {names[index]!r} has shape {tuple(shape)}; the bundle takes {describe_input(manifest, index)}. "
                "If the model allows this shape, prepare it again with an example of it."
            )
    for guard in manifest.signature.guards:
        if not holds(guard, shapes):
            _check_length(manifest, shapes)
            raise BadInput(
                f"The layer 'input' got the shapes {[tuple(shape) for shape in shapes]}, but the captured graph "
                f"holds only where {describe(guard, names)}. Prepare the model again with an example of this size."
            )


def _check_length(manifest: Manifest, shapes: Shapes) -> None:
    """Raises an error that gives the longest text, if the first input is tokens and only its length is at fault."""
    if manifest.inputs[0].dtype not in ("int64", "int32") or len(shapes[0]) != 2:
        return

    def is_too_long(length: int) -> bool:
        shortened = [[shape[0], length] if shape == shapes[0] else shape for shape in shapes]
        return not all(holds(guard, shortened) for guard in manifest.signature.guards)

    most = bisect_left(range(shapes[0][1]), True, 2, key=is_too_long) - 1
    if most >= 2 and not is_too_long(most) and not is_too_long(most - 1):
        raise BadInput(
            f"The input {manifest.signature.names[0]!r} has {shapes[0][1]:,} tokens, and the model takes at most "
            f"{most:,}. Truncate the text, as tokenizer(text, truncation=True, max_length={most}) does."
        )


def has_shape(info: ValueInfo, shape: Sequence[int], shapes: Shapes) -> bool:
    """Whether `shape` is the one that `info` predicts for a call whose inputs have `shapes`."""
    sizes = zip(info.shape, shape, strict=True)
    try:
        return all(size is None or evaluate(size, shapes) == actual for size, actual in sizes)
    except (ArithmeticError, ValueError):  # which zip raises for another rank
        return False


def describe_input(manifest: Manifest, index: int) -> str:
    """Returns an input's dtype and shape as text, such as `float32 (any, 3, 224, 224)`."""
    info = manifest.inputs[index]
    sizes = [
        "any" if size in (None, ["dim", index, axis]) else describe(size, manifest.signature.names)
        for axis, size in enumerate(info.shape)
    ]
    return f"{info.dtype} ({', '.join(sizes)})"
