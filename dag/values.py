"""A call's values are NumPy arrays or torch's tensors. torch is imported only to meet or to make a tensor."""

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
    """Tagged where an array alone does not describe it. It may share the tensor's memory."""
    return _adapter().to_array(value) if is_tensor(value) else value


def to_tensor(value: Any) -> Any:
    return _adapter().to_tensor(value) if is_array(value) else value


def to_numpy(value: Any) -> Any:
    """A plain array, as a caller gets it. NumPy has no bfloat16, so that is widened."""
    value = to_array(value)
    if not isinstance(value, Tagged):
        return value
    if "scale" in value.layout or value.dtype not in (*NATIVE, "bfloat16"):
        raise BadInput("The model returns a tensor that NumPy cannot hold. Call it with torch tensors.")
    return to_float32(value.array, value.dtype) if value.dtype == "bfloat16" else value.array


def like(values: Iterable[Any], inputs: Sequence[Any]) -> list[Any]:
    """Tensors on the device of the first tensor among `inputs`, or arrays if there is none."""
    first = next(filter(is_tensor, inputs), None)
    if first is None:
        return list(map(to_numpy, values))
    return [value.to(first.device) if is_tensor(value) else value for value in map(to_tensor, values)]


def copied(leaf: Any) -> Any:
    return leaf.clone() if is_tensor(leaf) else copy.deepcopy(leaf)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    leaves, structure = flatten(value, arrays=True)
    return unflatten(structure, list(map(change, leaves)))
