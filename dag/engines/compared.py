"""Checks OpenVINO and the providers against the trusted engine, ONNX Runtime on the CPU, at each size of input."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from dag.engines.backend import Part
from dag.graph.sizes import Shapes
from dag.values import to_numpy
from shared.calibration import FLOAT32, INT7, INT8
from shared.errors import LayerFailed, OutOfMemory, Unusual
from shared.messages import Engine

_KEPT_SIZES = 1024  # the oldest is forgotten, and compared again if it returns
_TOLERANCE = 2e-4  # of a tensor's largest value
_MASKED = 1e30  # masks fill with huge numbers, which must not set the scale
# How many times a precision's own noise an engine may err by. Processors and engines each round in their own way.
NOISE_TOLERANCE = 2
_FAILURES = LayerFailed, OutOfMemory

Size = tuple[tuple[int, ...], ...]
Maker = Callable[[str], Part]  # loads the same layers at any precision


def _size(shapes: Shapes) -> Size:
    return tuple(map(tuple, shapes))


def _scrambled(leaf: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Makes finite, uneven values of an input's signs and scale. Two engines may agree on a blank frame by chance."""
    if np.asarray(leaf).dtype.kind != "f":
        return leaf
    filled = np.where(np.isfinite(leaf) & (leaf != 0), leaf, 1)
    return np.asarray(filled * random.random(leaf.shape, np.float32), leaf.dtype)


def _are_finite(leaves: Sequence[Any]) -> bool:
    arrays = map(np.asarray, map(to_numpy, leaves))
    return all(np.isfinite(one).all() for one in arrays if one.dtype.kind == "f")


def relative_error(made: np.ndarray, wanted: np.ndarray) -> float:
    """Returns the largest difference, as a share of the largest wanted value."""
    if np.shape(made) != np.shape(wanted):
        return math.inf
    made, wanted = np.asarray(made, float), np.asarray(wanted, float)
    ordinary = np.abs(wanted) < _MASKED
    largest = np.abs(wanted[ordinary]).max(initial=0)
    return float(np.abs(made[ordinary] - wanted[ordinary]).max(initial=0) / (largest or 1))


def is_close(made: np.ndarray, wanted: np.ndarray, exact: np.ndarray) -> bool:
    """Returns whether `made` equals `wanted` within rounding, or is about as near as `wanted` to float32's `exact`."""
    if np.shape(made) != np.shape(wanted) or np.asarray(wanted).dtype.kind != "f":
        return np.array_equal(made, wanted)
    sizes = np.abs(wanted)
    slack = _TOLERANCE * sizes.max(initial=0, where=sizes < _MASKED)
    if np.allclose(made, wanted, _TOLERANCE, slack):
        return True
    return bool(np.linalg.norm(made - exact) < NOISE_TOLERANCE * np.linalg.norm(wanted - exact))


class ComparedPart:
    """Runs layers on their engine at the sizes where it gave the trusted one's answer, and else on the trusted one.

    The trusted one also takes a call that the other fails on, and one with a NaN or an infinity, which a GPU may lose.
    """

    def __init__(self, make_own: Maker, make_trusted: Maker, precision: str, example: Shapes) -> None:
        """Loads the layers on their own engine, and on the trusted one only when that is first needed."""
        self._own, self._trusted = cache(make_own), cache(make_trusted)
        self._part, self._example = self._own(precision), _size(example)
        # The trusted engine has no half precision, so such a draft's layers are compared in float32.
        self._precision = precision if precision in (INT8, INT7) else FLOAT32
        # None where the trusted one refused the probe. At the example's size, `drafters` checks a draft.
        self._agrees: dict[Size, bool | None] = {} if precision == FLOAT32 else {self._example: True}
        self._has_differed, self._comparing = False, threading.Lock()

    def engine_for(self, shapes: Shapes) -> Engine:
        agrees = self._agrees.get(_size(shapes), True)
        return (self._part if agrees else self._trusted(self._precision)).engine_for(shapes)

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        if self._agrees.get(size := _size(shapes)) is None:
            with self._comparing:
                if self._agrees.get(size) is None:
                    self._compare(inputs, size)
        failure = None
        if self._agrees.get(size) and _are_finite(inputs):
            try:
                if _are_finite(made := self._part(inputs, shapes)):
                    return made
            except _FAILURES as error:
                failure = None if isinstance(error, Unusual) else str(error.__cause__ or error)
        made = self._trusted(self._precision)(inputs, shapes)  # it raises if the input is to blame
        if failure:
            self._note(size, False, failure)
        return made

    def _compare(self, inputs: Sequence[Any], size: Size) -> None:
        random = np.random.default_rng(0)
        probe = [_scrambled(to_numpy(leaf), random) for leaf in inputs]
        try:
            wanted = self._trusted(self._precision)(probe, size)
            exact = wanted if self._precision == FLOAT32 else self._trusted(FLOAT32)(probe, size)
        except LayerFailed:
            return self._note(size, None)
        try:
            agrees = all(map(is_close, self._own(self._precision)(probe, size), wanted, exact))
        except _FAILURES as error:
            return self._note(size, False, str(error.__cause__ or error))
        if agrees and size == self._example and not self._agrees:
            self._trusted.cache_clear()  # most programs have one size, and need no second copy of the weights
        return self._note(size, agrees, "it does not give the trusted answer")

    def _note(self, size: Size, agrees: bool | None, why: str = "") -> None:
        """Records whether the engines agree at a size. It replaces the table, so that calls read it with no lock."""
        self._agrees = dict([*self._agrees.items(), (size, agrees)][-_KEPT_SIZES:])
        if agrees is False and not self._has_differed:
            self._has_differed = True
            line = "The engine %s runs the shapes %s in place of %s, because %s."
            trusted, own = self.engine_for(size), self._part.engine_for(size)
            logging.getLogger("cutline").warning(line, trusted, list(size), own, why.rstrip("."))
