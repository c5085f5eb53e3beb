"""Converts a call's values between NumPy arrays and tensors. torch is imported only to read or make a tensor."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from dag.graph.structure import flatten, is_torch, unflatten
from shared.arrays import NATIVE, Tagged, to_float32
from shared.errors import BadInput, require


@cache
def _adapter() -> ModuleType:
    return require("dag.pytorch.tensors", "torch")


def is_tensor(value: Any) -> bool:
    return is_torch(value, "Tensor")


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tagged)


def to_array(value: Any) -> Any:
    """Returns a tensor as an array, or as a `Tagged` one if NumPy cannot describe it. They may share memory."""
    return _adapter().to_array(value) if is_tensor(value) else value


def to_tensor(value: Any) -> Any:
    return _adapter().to_tensor(value) if is_array(value) else value


def to_numpy(value: Any) -> Any:
    """Returns a value as the plain array that a caller gets. NumPy has no bfloat16, so that becomes float32."""
    value = to_array(value)
    if not isinstance(value, Tagged):
        return value
    if "scale" in value.layout or value.dtype not in (*NATIVE, "bfloat16"):
        raise BadInput("The model returns a tensor that NumPy cannot hold. Call it with torch tensors.")
    return to_float32(value.array, value.dtype) if value.dtype == "bfloat16" else value.array


def like(values: Iterable[Any], inputs: Sequence[Any]) -> list[Any]:
    """Returns the values as tensors on the device of the first tensor in `inputs`, or as arrays if there is none."""
    first = next(filter(is_tensor, inputs), None)
    if first is None:
        return list(map(to_numpy, values))
    return [value.to(first.device) if is_tensor(value) else value for value in map(to_tensor, values)]


def copied(leaf: Any) -> Any:
    return leaf.clone() if is_tensor(leaf) else copy.deepcopy(leaf)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Returns a nested value with `change` applied to each of its tensors and arrays."""
    leaves, structure = flatten(value, arrays=True)
    return unflatten(structure, list(map(change, leaves)))
