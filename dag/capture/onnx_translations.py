"""Translates to ONNX the operators that the exporter rounds differently from torch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18 as op

_aten = torch.ops.aten
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def _alike(a: Any, b: Any) -> tuple[Any, Any, Callable[[float], Any]]:
    """Returns both operands as tensors of one type, and a function that makes constants of that type."""
    dtype: Any = next(one.dtype for one in (a, b) if isinstance(one, ir.Value))

    def constant(number: float) -> Any:
        return op.Constant(value=ir.tensor(np.array(number, dtype.numpy())))

    a, b = (op.Cast(one, to=dtype) if isinstance(one, ir.Value) else constant(one) for one in (a, b))
    a.dtype = b.dtype = dtype
    return a, b, constant


def _is_float(*operands: Any) -> bool:
    return any(one.dtype and one.dtype.is_floating_point() for one in operands if isinstance(one, ir.Value))


def _quotient(a: Any, b: Any, is_float: bool) -> Any:
    """Divides, truncating integers. It never divides by -1, which kills the process for the lowest integer."""
    if is_float or b.dtype == ir.DataType.UINT8:
        return op.Div(a, b)
    one, minus_one = (op.Cast(op.Constant(value_int=number), to=b.dtype) for number in (1, -1))
    sign = op.Where(op.Equal(b, minus_one), minus_one, one)
    return op.Mul(op.Div(a, op.Mul(b, sign)), sign)


def _rest(a: Any, b: Any, zero: Any, is_float: bool) -> tuple[Any, Any]:
    """Returns the remainder with the sign of `a`, and where flooring must go one further than truncating."""
    rest = op.Mod(a, b, fmod=1) if is_float else op.Sub(a, op.Mul(_quotient(a, b, is_float), b))
    return rest, op.And(op.Not(op.Equal(rest, zero)), op.Xor(op.Less(rest, zero), op.Less(b, zero)))


def _divide(self: Any, other: Any, rounding_mode: str | None = "floor") -> Any:
    """Divides as torch does. The exporter divides integers as float32, and makes 1 // 0.1 ten."""
    is_float, (a, b, constant) = _is_float(self, other), _alike(self, other)
    quotient, zero = _quotient(a, b, is_float), constant(0)
    if rounding_mode is None or (rounding_mode == "trunc" and not is_float):
        return quotient
    if rounding_mode == "trunc":
        return op.Where(op.Less(quotient, zero), op.Ceil(quotient), op.Floor(quotient))
    rest, further = _rest(a, b, zero, is_float)
    if is_float:
        quotient = op.Where(op.Equal(b, zero), quotient, op.Round(op.Div(op.Sub(a, rest), b)))
    return op.Sub(quotient, op.Cast(further, to=b.dtype))


def _remainder(self: Any, other: Any) -> Any:
    is_float, (a, b, constant) = _is_float(self, other), _alike(self, other)
    rest, further = _rest(a, b, constant(0), is_float)
    return op.Where(further, op.Add(rest, b), rest)


def _nearest(offset: float) -> Callable[..., Any]:
    """Returns a translation of nearest upsampling that picks torch's pixels. At some sizes, Resize picks the next."""

    def translate(
        input: Any, output_size: Sequence[Any] | None, scale_factors: Sequence[float] | None
    ) -> Any:
        rank = len(input.shape)
        # For these factors, Resize is exact and quicker.
        if scale_factors and all(factor in (1, 2, 4, 8, 16, 32) for factor in scale_factors):
            scales = op.Constant(value_floats=[1.0, 1.0, *map(float, scale_factors)])
            return op.Resize(
                input, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
            )
        sizes = op.Shape(input)
        for axis in reversed(range(2, rank)):
            size = op.Gather(sizes, op.Constant(value_int=axis))
            if scale_factors:
                factor = op.Constant(value=ir.tensor(np.float64(scale_factors[axis - 2])))
                count = op.Cast(op.Mul(op.Cast(size, to=ir.DataType.DOUBLE), factor), to=_INT64)
                step = op.Constant(value_float=1 / scale_factors[axis - 2])
            else:
                count = op.Squeeze(op.Cast(output_size[axis - 2], to=_INT64))  # type: ignore[index]
                step = op.Div(op.Cast(size, to=_FLOAT), op.Cast(count, to=_FLOAT))
            zero, one = op.Constant(value_int=0), op.Constant(value_int=1)
            centres = op.Add(op.Cast(op.Range(zero, count, one), to=_FLOAT), op.Constant(value_float=offset))
            picks = op.Min(op.Cast(op.Mul(centres, step), to=_INT64), op.Sub(size, one))
            input = op.Gather(input, picks, axis=axis)
        return input

    return translate


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    operator.floordiv: _divide,  # of sizes, which the exporter takes never to be negative
    _aten.div.Tensor_mode: _divide,
    _aten.div.Scalar_mode: _divide,
    _aten.floor_divide.default: _divide,
    _aten.remainder.Tensor: _remainder,
    _aten.remainder.Scalar: _remainder,
    _aten.remainder.Scalar_Tensor: _remainder,
    **{getattr(_aten, f"upsample_nearest{rank}d").vec: _nearest(0.0) for rank in (1, 2, 3)},
    **{getattr(_aten, f"_upsample_nearest_exact{rank}d").vec: _nearest(0.5) for rank in (1, 2, 3)},
}
