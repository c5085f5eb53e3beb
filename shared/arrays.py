"""Holds tensors as NumPy arrays, including those of torch's dtypes and layouts that NumPy lacks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_NATIVE = """
    bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128
"""
_HELD_AS_WORDS = {
    "u1": """
        float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e5m3fnu float8_e8m0fnu float4_e2m1fn_x2
        uint1 uint2 uint3 uint4 uint5 uint6 uint7 int1 int2 int3 int4 int5 int6 int7 bits1x8 bits2x4 bits4x2 bits8
    """,
    "u2": "bfloat16 bits16",
    "u4": "complex32 bcomplex32",
}
NATIVE = {name: np.dtype(name) for name in _NATIVE.split()}
# Every dtype that can cross, by torch's name for it, with the NumPy dtype that holds its bits.
STORAGE = NATIVE | {name: np.dtype(word) for word, names in _HELD_AS_WORDS.items() for name in names.split()}
FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Tagged:
    """A tensor that an array alone does not describe. `layout` has a record's `channels_last`, `sparse` or `scale`."""

    array: np.ndarray  # dense, in the dtype's storage
    dtype: str
    layout: Mapping[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def nbytes(self) -> int:
        return self.array.nbytes


def dtype_name(dtype: Any) -> str:
    """Returns the name of a torch or NumPy dtype, such as `float32`."""
    return str(dtype).removeprefix("torch.")


def to_float32(array: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (array.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)


def from_float32(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":  # the upper half of each value, rounded to even
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return values.astype(NATIVE[dtype], copy=False)
