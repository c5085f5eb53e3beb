"""Whether this machine's int8 gives the answers that the calibration was measured with."""

from __future__ import annotations

import logging
from contextlib import suppress

import numpy as np

from dag.bundle.reader import Bundle
from dag.engines.select import Engine, Part
from dag.graph.cuts import Cut
from shared.calibration import Int8
from shared.errors import LayerFailed, MissingExtra

_VALUES = 128
_MASKED = 1e4  # an attention mask's values would drown all others
_TOLERANCE = 2  # times int8's own noise. Processors round differently, and each then has noise of its own.


def sampled_answer(bundle: Bundle, head: Part) -> np.ndarray:
    """Evenly spread values of what `head` makes of the example."""
    inputs = bundle.example_inputs()
    made = head(inputs, [leaf.shape for leaf in inputs])
    floats = [leaf.reshape(-1) for leaf in made if leaf.dtype.kind == "f" and leaf.size]
    flat = np.concatenate(floats or [np.zeros(1)])
    picks = np.arange(min(len(flat), _VALUES)) * (len(flat) // _VALUES | 1) % len(flat)
    return np.where(np.abs(flat[picks]) < _MASKED, flat[picks], 0).astype(float)


def distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.sqrt(np.mean((first - second) ** 2)))


def checked_head(engine: Engine, int8: Int8, cut: Cut) -> Part | None:
    """The cut's int8 head, or None if it cannot be trusted here."""
    if (stored := int8.answers.get(cut.key)) is None:
        return None
    # An older ONNX Runtime may refuse it, with no walker to step in.
    with suppress(LayerFailed, MissingExtra):
        head = engine.part(engine.bundle.inputs, cut.head_values, int8)
        own, wanted = sampled_answer(engine.bundle, head), np.array(stored.values)
        slack = _TOLERANCE * stored.noise + 1e-3 * np.abs(wanted).mean()
        if own.shape == wanted.shape and distance(own, wanted) <= slack:
            return head
    logging.getLogger("cutline").warning(
        "In int8, this machine does not give the calibrated answer of %s, so it stays in float32.",
        engine.bundle.name,
    )
    return None
