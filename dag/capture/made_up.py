"""Makes up the example that a bundle stores. Every device downloads it, so it has none of the real one's values.

It keeps the real one's shapes and dtypes, each tensor's sign and power of two, and how well a picture compresses.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from dag.bundle.manifest import Outline, ValueInfo
from dag.capture.example import Example, Leaves
from dag.graph.structure import flatten
from dag.profiling.codecs import measure
from dag.pytorch.tensors import to_array
from shared.errors import BadInput

_MASKED = -1e4  # a mask that is added to scores hides a place with this value or a lower one
_MOST_SIZES = 16  # in a tensor that describes the shapes of the others
_NOISE_STEPS = 7
_REFUSED, _DIFFERS, _ALIKE = range(3)


def made_up(example: Example, outline: Outline) -> list[torch.Tensor]:
    """Returns inputs that the model accepts. It prefers those that run the same modules as the example, with no new NaN."""
    config, generator = outline.config or {}, torch.Generator().manual_seed(0)
    special = [n for key, n in config.items() if key.endswith(("token_id", "token_index")) and type(n) is int]
    real, wanted = example.leaves, _behaviour(example, example.leaves)

    def fit(leaves: Leaves) -> int:
        found = _behaviour(example, leaves)
        return _REFUSED if found is None else _ALIKE if found == wanted else _DIFFERS

    choices = [list(_stand_ins(leaf, special, generator)) for leaf in real]
    if fit(leaves := [first for first, *_ in choices]) == _ALIKE:
        return leaves
    leaves = list(real)
    for index, name in enumerate(example.signature.names):
        fits = []
        for choice in choices[index]:
            fits.append(fit([*leaves[:index], choice, *leaves[index + 1 :]]))
            if fits[-1] == _ALIKE:
                break
        if max(fits) != _REFUSED:
            leaves[index] = choices[index][fits.index(max(fits))]
        elif not _holds_sizes(real[index], real):
            raise BadInput(
                f"Every device downloads the example, so Cutline stores made-up values, and the model refuses all that "
                f"were tried for {name!r}. Check that input outside the model, and prepare the model without the check."
            )
    return leaves


def _behaviour(example: Example, leaves: Leaves) -> Any:
    """Returns the modules that run, the result's structure and whether it has a NaN, or None if the model refuses."""
    with example.undoing():
        case, calls = example.try_watched(leaves, lambda _: None)
    tensors, structure = flatten(case and case.answer)
    has_nan = any(one.is_floating_point() and one.to_dense().isnan().any() for one in tensors)
    return case and (list(calls), structure, has_nan)


def _holds_sizes(leaf: torch.Tensor, leaves: Leaves) -> bool:
    """Whether `leaf` looks like sizes of the other inputs, such as a grid of patches or the lengths of sequences."""
    largest = max((size for other in leaves if other is not leaf for size in other.shape), default=0)
    return not leaf.is_floating_point() and leaf.numel() <= _MOST_SIZES and bool((leaf <= largest).all())


def _stand_ins(leaf: torch.Tensor, special: list[int], generator: torch.Generator) -> Iterator[torch.Tensor]:
    """Yields made-up tensors of the shape and dtype of `leaf`, with the most lifelike first."""
    values = (leaf.dequantize() if leaf.is_quantized else leaf.real if leaf.is_complex() else leaf).double()
    noise = torch.rand(leaf.shape, generator=generator, dtype=torch.float64)
    sizes = values.abs().nan_to_num(0, 0, 0)
    # No more than the largest real value, so that an id or a coordinate stays in range.
    high = 2.0 ** math.floor(math.log2(sizes.max())) if sizes.any() else 1.0
    low = -high if (values < 0).any() else 0
    has_levels = leaf.is_floating_point() or leaf.dtype == torch.uint8
    if ((values == 0) | (values == 1) | (values <= _MASKED)).all():
        likely = [torch.full_like(noise, leaf.numel() > 1 and bool((values == 1).double().mean() >= 0.5))]
    elif has_levels and leaf.ndim >= 3 and min(leaf.shape[-2:]) > 5:
        likely = [picture := _picture(leaf, low, high, generator), high + low - picture]
    elif leaf.is_floating_point() or leaf.is_complex() or leaf.is_quantized:
        spread = low + (high - low) * noise
        if leaf.shape[-1:] in ((4,), (5,)):  # boxes, maybe after the index of their picture
            spread = spread.sort().values
            spread[..., :-4] = 0
        likely = [spread, spread.abs(), -spread.abs(), noise.softmax(-1)]
    else:  # the upper half is clear of a vocabulary's special tokens, which keep their places
        is_special = torch.isin(values, torch.tensor(special, dtype=torch.float64))
        likely = [torch.where(is_special, values, (high * (1 + noise) / 2).floor())]
    counting = torch.arange(leaf.numel()).reshape(leaf.shape)
    for one in (*likely, torch.ones_like(noise), torch.zeros_like(noise), counting):
        if leaf.is_quantized:
            yield torch.quantize_per_tensor(one.float(), leaf.q_scale(), leaf.q_zero_point(), leaf.dtype)
        else:
            yield one.to(leaf.dtype)


def _picture(leaf: torch.Tensor, low: float, high: float, generator: torch.Generator) -> torch.Tensor:
    """Draws waves in 8-bit levels, with enough noise to compress as the real picture does. `bench` sends them."""

    def packed_bytes(tensor: torch.Tensor) -> int:
        measure(info := ValueInfo(exposes_input=True), to_array(tensor))
        return min(info.packed_bytes.values())

    rows, columns = (torch.linspace(0, 7, size) for size in leaf.shape[-2:])
    phases = 6 * torch.rand((*leaf.shape[:-2], 1, 1), generator=generator)
    waves = 128 + 40 * (rows[:, None] + phases).sin() + 40 * (columns + phases).cos()
    noise, wanted_bytes = torch.randn(leaf.shape, generator=generator), packed_bytes(leaf)
    least, most = 0.1, 100.0
    for _ in range(_NOISE_STEPS):
        amount = math.sqrt(least * most)
        levels = (waves + amount * noise).round().clamp(0, 255)
        picture = (levels if leaf.dtype == torch.uint8 else low + levels * (high - low) / 255).to(leaf.dtype)
        least, most = (amount, most) if packed_bytes(picture) < wanted_bytes else (least, amount)
    return picture
