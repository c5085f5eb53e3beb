"""Holding an engine that was not tested operator by operator to the trusted one, at each size of input."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from dag.engines.backend import Part
from dag.engines.trust import NOISE_TOLERANCE
from dag.graph.sizes import Shapes
from dag.values import to_numpy
from shared.calibration import FLOAT32
from shared.errors import LayerFailed
from shared.messages import Engine

_KEPT_SIZES = 1024  # the oldest is forgotten, and compared again if it returns
_TOLERANCE = 2e-4  # of a tensor's largest value
_MASKED = 1e30  # masks fill with huge numbers, which must not set the scale

Size = tuple[tuple[int, ...], ...]


def _size(shapes: Shapes) -> Size:
    return tuple(map(tuple, shapes))


def _scrambled(leaf: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Finite, uneven values of the same signs and scale. Two engines may agree on a blank frame by chance."""
    if leaf.dtype.kind != "f":
        return leaf
    filled = np.where(np.isfinite(leaf) & (leaf != 0), leaf, 1)
    return np.asarray(filled * random.random(leaf.shape, np.float32), leaf.dtype)


def _is_close(made: np.ndarray, wanted: np.ndarray, exact: np.ndarray) -> bool:
    """Whether `made` equals `wanted` within rounding, or errs from float32's `exact` about as little as that does."""
    if made.shape != wanted.shape or wanted.dtype.kind != "f":
        return np.array_equal(made, wanted)
    sizes = np.abs(wanted)
    slack = _TOLERANCE * sizes.max(initial=0, where=sizes < _MASKED)
    return np.allclose(made, wanted, _TOLERANCE, slack) or bool(
        np.linalg.norm(made - exact) < NOISE_TOLERANCE * np.linalg.norm(wanted - exact)
    )


class ComparedPart:
    """Runs `part` at the sizes where its engine gave the trusted one's answer, and the trusted one at all others."""

    def __init__(
        self,
        part: Part,
        make_own: Callable[[str], Part],
        make_trusted: Callable[[str], Part],
        precision: str,
        example: Shapes,
    ) -> None:
        """Each `make_` gives the same layers at a precision. The engines are compared at `precision`, which both have."""
        self._part, self._example, self._precision = part, _size(example), precision
        self._own, self._trusted = cache(make_own), cache(make_trusted)
        self._agrees: dict[Size, bool] = {}
        self._has_differed, self._comparing = False, threading.Lock()

    def engine_for(self, shapes: Shapes) -> Engine:
        return self._chosen(self._agrees.get(_size(shapes), True)).engine_for(shapes)

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        if (agrees := self._agrees.get(size := _size(shapes))) is None:
            with self._comparing:
                agrees = self._agrees[size] if size in self._agrees else self._admit(inputs, size)
        return self._chosen(agrees)(inputs, shapes)

    def accept(self, shapes: Shapes) -> None:
        """Take these shapes as compared, because the caller checks them in another way."""
        self._agrees[_size(shapes)] = True

    def _chosen(self, agrees: bool) -> Part:
        return self._part if agrees else self._trusted(self._precision)

    def _admit(self, inputs: Sequence[Any], size: Size) -> bool:
        """Compare the engines at a new size, and remember the outcome."""
        agrees = self._compare(inputs, size)
        if not agrees and not self._has_differed:
            self._has_differed = True
            logging.getLogger("cutline").warning(
                "The engine %s does not give the trusted answer for the shapes %s, so %s runs such sizes.",
                self._part.engine_for(size),
                list(size),
                self._chosen(agrees).engine_for(size),
            )
        if agrees and size == self._example and not self._agrees:
            self._trusted.cache_clear()  # most programs have one size, and need no second copy of the weights
        if len(self._agrees) >= _KEPT_SIZES:
            del self._agrees[next(iter(self._agrees))]
        self._agrees[size] = agrees
        return agrees

    def _compare(self, inputs: Sequence[Any], size: Size) -> bool:
        random, own, trusted = (
            np.random.default_rng(0),
            self._own(self._precision),
            self._trusted(self._precision),
        )
        probe = [_scrambled(to_numpy(leaf), random) for leaf in inputs]
        try:
            made, wanted = own(probe, size), trusted(probe, size)
            exact = wanted if self._precision == FLOAT32 else self._trusted(FLOAT32)(probe, size)
        except LayerFailed:
            return False
        return all(map(_is_close, made, wanted, exact))
