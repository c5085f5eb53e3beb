"""Chooses the backend for each lower precision: the fastest here that gives the answer which was calibrated."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from dag.bundle.reader import Bundle
from dag.engines.backend import Backend, Part
from dag.engines.compared import NOISE_TOLERANCE
from dag.graph.cuts import Cut
from dag.profiling.kept import machine_state
from dag.profiling.stopwatch import time_ms
from shared.calibration import Answer, short
from shared.errors import LayerFailed, MissingExtra

_VALUES = 128
_RUNS, GAIN = 3, 0.85  # a later backend must take less than this share of the time
_MASKED = 1e4  # an attention mask's values would drown all others


def _sampled(bundle: Bundle, head: Part) -> np.ndarray:
    """Runs `head` on the example, and returns a few evenly spread values of its results."""
    inputs = bundle.example_inputs()
    made = head(inputs, [leaf.shape for leaf in inputs])
    floats = [leaf.reshape(-1) for leaf in made if leaf.dtype.kind == "f" and leaf.size]
    flat = np.concatenate(floats or [np.zeros(1)])
    picks = np.arange(min(len(flat), _VALUES)) * (len(flat) // _VALUES | 1) % len(flat)
    return np.where(np.abs(flat[picks]) < _MASKED, flat[picks], 0).astype(float)


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.sqrt(np.mean((first - second) ** 2)))


def answer_of(bundle: Bundle, exact: Part, rounded: Part) -> Answer:
    """Makes the answer that a calibration stores for a cut, from its head in float32 and at a lower precision."""
    values = _sampled(bundle, rounded)
    return Answer(values=list(map(short, values)), noise=short(_distance(values, _sampled(bundle, exact))))


class Drafter(NamedTuple):
    """The backend that computes one lower precision on this machine."""

    backend: Backend
    precision: str
    cut: Cut  # the last cut up to which it was checked
    head: Part | None  # that cut's head, if the check has just made it


def drafters(
    backend: Backend, head: Cut, before: Callable[[Cut], None] = lambda cut: None
) -> Iterator[Drafter]:
    """Yields the drafter of each calibrated precision that `backend` or one of its peers gets right.

    Each is checked on as much of `head` as has a stored answer. `before` is called with a cut before its head is made.
    """
    bundle, calibration = backend.bundle, backend.calibration
    if calibration is None:
        return
    backends = {str(one): one for one in (backend, *backend.peers)}
    for precision, answers in calibration.answers.items():
        if not (cuts := [cut for cut in map(bundle.cut, answers) if cut.device <= head.device]):
            continue
        cut, stored, made = cuts[-1], answers[cuts[-1].key], dict[str, Part]()
        choose = partial(_fastest, list(backends.values()), precision, cut, stored, made, before)
        # Making every engine takes seconds, so a device keeps its choice while nothing that it depends on changes.
        key = precision, stored, calibration.digest, list(backends), machine_state()
        if name := bundle.derived(repr(key), choose).decode():
            yield Drafter(backends[name], precision, cut, made.get(name))


def _fastest(
    backends: Sequence[Backend],
    precision: str,
    cut: Cut,
    stored: Answer,
    made: dict[str, Part],
    before: Callable[[Cut], None],
) -> bytes:
    """Returns the name of the fastest backend that gives the `stored` answer, or b"". Its head is left in `made`."""
    able, best_ms = [one for one in backends if precision in one.draft_precisions], math.inf
    for backend in able:
        before(cut)
        if (head := _checked_head(backend, precision, cut, stored)) is None:
            continue
        inputs = backend.example()
        run = partial(head, inputs, [leaf.shape for leaf in inputs])
        ms = min(time_ms(run, backend.device) for _ in range(_RUNS)) if len(able) > 1 else 0
        if ms < GAIN * best_ms:
            made.clear()
            made[str(backend)], best_ms = head, ms
    if able and not made:
        line = "In %s, this machine does not give the calibrated answer of %s, so it stays in float32."
        logging.getLogger("cutline").warning(line, precision, able[0].bundle.name)
    return next(iter(made), "").encode()


def _checked_head(backend: Backend, precision: str, cut: Cut, stored: Answer) -> Part | None:
    """Makes a cut's head at a precision, and returns it only if it gives the `stored` answer."""
    bundle = backend.bundle
    with suppress(LayerFailed, MissingExtra):  # an older library may refuse it, with no walker to step in
        head = backend.part(bundle.inputs, cut.head_values, precision)
        own, wanted = _sampled(bundle, head), np.array(stored.values)
        slack = NOISE_TOLERANCE * stored.noise + 1e-3 * np.abs(wanted).mean()
        engine = head.engine_for([leaf.shape for leaf in bundle.example_inputs()])
        if (
            engine == (backend.name, precision)
            and own.shape == wanted.shape
            and _distance(own, wanted) <= slack
        ):
            return head
    return None
