"""Makes other inputs from the example, with other values and other sizes, so that a capture can be checked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from dag.bundle.calls import check_shapes
from dag.bundle.manifest import Manifest
from dag.capture.example import Example, Leaves
from dag.graph.sizes import Expression, Shapes, evaluate, holds
from shared.errors import BadInput

Axis = tuple[int, int]  # an input, and one of its axes


def shapes_of(leaves: Leaves) -> list[list[int]]:
    return [list(leaf.shape) for leaf in leaves]


def resized(leaves: Leaves, shapes: Shapes) -> list[torch.Tensor]:
    """Crops or tiles the leaves to `shapes`, so that ids and masks stay valid."""
    result = []
    for leaf, shape in zip(leaves, shapes, strict=True):
        for axis, size in enumerate(shape):
            if size != leaf.shape[axis]:
                leaf = leaf.index_select(axis, torch.arange(size) % leaf.shape[axis])
        result.append(leaf)
    return result


def varied(leaves: Leaves, seed: int) -> list[torch.Tensor]:
    """Returns other values of the same kind: integers are shuffled, and floats mixed with noise within their range."""
    generator = torch.Generator().manual_seed(seed)
    result = []
    for leaf in leaves:
        other = leaf.reshape(-1)[torch.randperm(leaf.numel(), generator=generator)].reshape(leaf.shape)
        if leaf.is_floating_point() and leaf.numel() and leaf.isfinite().all():
            low, high = leaf.min().item(), leaf.max().item()
            noise = torch.rand(leaf.shape, generator=generator) * ((high - low) or 1) + low
            other = (0.6 * leaf.flip(-1 if leaf.ndim else ()) + 0.2 * other + 0.2 * noise).to(leaf.dtype)
        result.append(other)
    return result


def padded(leaves: Leaves) -> list[torch.Tensor]:
    """Flips the last position of each mask. torch's own encoder treats trailing padding specially in eager mode."""
    result = [leaf.clone() for leaf in leaves]
    for leaf in result:
        if leaf.dtype == torch.bool and leaf.ndim and leaf.shape[-1] > 1:
            leaf[..., -1] ^= True
    return result


def widened(example: Example) -> list[torch.Tensor]:
    """Doubles each axis of size 1 where the model allows, since export would fix such an axis."""
    wide = list(example.leaves)
    for axis in range(max((leaf.ndim for leaf in wide), default=0)):
        shapes = [[2 if (i, n) == (axis, 1) else n for i, n in enumerate(leaf.shape)] for leaf in wide]
        if shapes != shapes_of(wide) and example.try_run(resized(wide, shapes)):
            wide = resized(wide, shapes)
    return wide


def free_axes(manifest: Manifest) -> list[Axis]:
    """Returns the axes of the inputs whose sizes a call may choose."""
    shapes = enumerate(info.shape for info in manifest.inputs)
    return [(i, axis) for i, shape in shapes for axis, size in enumerate(shape) if size == ["dim", i, axis]]


def shapes_with(manifest: Manifest, base: Shapes, sizes: dict[Axis, int]) -> list[list[int]] | None:
    """Returns the inputs' shapes with some free axes set to `sizes`, or None if the guards forbid those shapes."""
    try:
        shapes = following(manifest, base, sizes)
        check_shapes(manifest, shapes)
    except (BadInput, ArithmeticError):
        return None
    return shapes


def admitting_ones(guards: Sequence[Expression], shapes: Shapes) -> list[Expression]:
    """Returns `guards`, with those that `shapes` break rewritten to treat its sizes of 1 as 2.

    Operators often assume "not 1" while tracing and then compute the same thing for 1. Whether they do
    is for the caller to verify.
    """

    def widen(term: Expression) -> Expression:
        if not isinstance(term, list):
            return term
        if term[0] == "dim":
            return ["max", term, 2] if evaluate(term, shapes) == 1 else term
        return [term[0], *map(widen, term[1:])]

    return [guard if holds(guard, shapes) else widen(guard) for guard in guards]


def following(manifest: Manifest, base: Shapes, sizes: dict[Axis, int]) -> list[list[int]]:
    """Returns `base` with some free axes set to `sizes`, and the axes that depend on those changed to match."""
    changed = [[sizes.get((i, axis), n) for axis, n in enumerate(shape)] for i, shape in enumerate(base)]
    return [[evaluate(size, changed) for size in info.shape] for info in manifest.inputs]


def other_shapes(manifest: Manifest, base: Shapes) -> Iterator[list[list[int]]]:
    """Yields a larger and a smaller set of shapes that the guards admit, with every free axis moved if it can be."""
    for sign in (1, -1):
        sizes: dict[Axis, int] = {}
        for order, (i, axis) in enumerate(free_axes(manifest)):
            # A long axis moves far enough to show after pooling by 32. Neighbours move unequally, in case
            # they were mistaken for each other.
            steps = (33, 34, 32, 64, 8, 2, 1) if base[i][axis] >= 64 else (1, 2, 8, 32)
            for step in steps[order % 2 :]:
                size = base[i][axis] + sign * step
                if size > 1 and shapes_with(manifest, base, sizes | {(i, axis): size}):
                    sizes[i, axis] = size
                    break
        if sizes and (shapes := shapes_with(manifest, base, sizes)):
            yield shapes
