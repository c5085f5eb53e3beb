"""Compares two answers. They are the same if structure, dtypes and shapes are equal, and values within rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dag.graph.structure import flatten

# Relative to a tensor's largest value. Fused kernels reorder sums, so exact equality is too much to ask.
_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 4e-2, torch.float64: 1e-6, torch.complex128: 1e-6}
_FLOAT32_TOLERANCE = 2e-4


def difference(expected: Any, actual: Any, slack: float = 1) -> str | None:
    """Returns how two results differ, or None if they are the same answer. `slack` multiplies the tolerance."""
    (wanted, wanted_structure), (got, got_structure) = flatten(expected), flatten(actual)
    if wanted_structure != got_structure:
        return "the results differ in their structure, or in a value that is not a tensor"
    return leaf_difference(wanted, got, slack)


def leaf_difference(wanted: Sequence[Any], got: Sequence[Any], slack: float = 1) -> str | None:
    """Returns how two lists of tensors differ, or None if they are the same within rounding."""
    if len(wanted) != len(got):
        return f"there are {len(got)} tensors instead of {len(wanted)}"
    for index, (first, second) in enumerate(zip(wanted, got, strict=True)):
        a, b = (torch.as_tensor(leaf).detach().cpu().to_dense() for leaf in (first, second))
        if a.dtype != b.dtype or a.shape != b.shape:
            return f"tensor {index} is {b.dtype} {tuple(b.shape)} instead of {a.dtype} {tuple(a.shape)}"
        if torch.equal(a, b):
            continue
        if not (a.is_floating_point() or a.is_complex()):
            return f"tensor {index} holds other values"
        tolerance = slack * _TOLERANCE.get(a.dtype, _FLOAT32_TOLERANCE)
        if a.element_size() < 4:
            a, b = a.float(), b.float()
        # Masks fill with huge numbers, which must not set the scale.
        sizes = a.abs().nan_to_num(0, 0, 0)
        scale = sizes.masked_fill(sizes > 1e30, 0).max().item()
        if not torch.allclose(b, a, rtol=tolerance, atol=tolerance * scale, equal_nan=True):
            return f"tensor {index} is off by up to {(a - b).abs().max().item():.3g}, on values up to {scale:.3g}"
    return None
