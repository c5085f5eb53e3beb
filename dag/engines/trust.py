"""Whether this machine's lower precisions give the answers that the calibration was measured with."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from dag.bundle.reader import Bundle
from dag.engines.backend import Backend, Part
from dag.graph.cuts import Cut
from shared.calibration import Answer
from shared.errors import LayerFailed, MissingExtra

_VALUES = 128
_MASKED = 1e4  # an attention mask's values would drown all others
_TOLERANCE = (
    2  # times the precision's own noise. Processors round differently, and each then has noise of its own.
)


def _sampled(bundle: Bundle, head: Part) -> np.ndarray:
    """Evenly spread values of what `head` makes of the example."""
    inputs = bundle.example_inputs()
    made = head(inputs, [leaf.shape for leaf in inputs])
    floats = [leaf.reshape(-1) for leaf in made if leaf.dtype.kind == "f" and leaf.size]
    flat = np.concatenate(floats or [np.zeros(1)])
    picks = np.arange(min(len(flat), _VALUES)) * (len(flat) // _VALUES | 1) % len(flat)
    return np.where(np.abs(flat[picks]) < _MASKED, flat[picks], 0).astype(float)


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.sqrt(np.mean((first - second) ** 2)))


def short(value: float) -> float:
    """For storing."""
    return float(f"{value:.4g}")


def answer_of(bundle: Bundle, exact: Part, rounded: Part) -> Answer:
    """From a cut's head in float32 and at a lower precision."""
    values = _sampled(bundle, rounded)
    return Answer(values=list(map(short, values)), noise=short(_distance(values, _sampled(bundle, exact))))


def calibrated_cuts(backend: Backend, head: Cut) -> Iterator[tuple[str, Cut]]:
    """Each lower precision that the backend can be checked at, with as much of `head` as has a stored answer."""
    for precision, answers in backend.calibration.answers.items() if backend.calibration else ():
        cuts = [cut for cut in map(backend.bundle.cut, answers) if cut.device <= head.device]
        if cuts and precision in backend.precisions:
            yield precision, cuts[-1]


def checked_head(backend: Backend, precision: str, cut: Cut) -> Part | None:
    """The head of one of those cuts, or None if it cannot be trusted here."""
    assert backend.calibration is not None
    bundle, stored = backend.bundle, backend.calibration.answers[precision][cut.key]
    with suppress(LayerFailed, MissingExtra):  # an older library may refuse it, with no walker to step in
        head = backend.part(bundle.inputs, cut.head_values, precision)
        own, wanted = _sampled(bundle, head), np.array(stored.values)
        slack = _TOLERANCE * stored.noise + 1e-3 * np.abs(wanted).mean()
        if own.shape == wanted.shape and _distance(own, wanted) <= slack:
            return head
    logging.getLogger("cutline").warning(
        "In %s, this machine does not give the calibrated answer of %s, so it stays in float32.",
        precision,
        bundle.name,
    )
    return None
