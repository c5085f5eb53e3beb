"""Making a bundle's int8 engines: the ranges of its values on some samples, and the answers that check a machine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from dag.engines.int8_check import distance, sampled_answer
from dag.engines.onnx_int8 import ranged_values, to_int8, uses_int8
from dag.engines.runtime import OnnxPart
from dag.engines.select import Engine, Part
from dag.graph.cuts import Cut
from dag.graph.sizes import holds
from shared.calibration import Answer, Int8

_SAMPLES = 32  # more only widen the ranges for the rarest values, which coarsens all others
_FEWEST_SAMPLES, _PASS_BYTES = 8, 800_000_000


def make_int8(engine: Engine, samples: Sequence[Sequence[Any]]) -> Int8 | None:
    """None if ONNX Runtime cannot run the samples, or nothing in the model can use int8. It has no answers yet."""
    bundle, graph = engine.bundle, engine.onnx_graph
    guards = bundle.manifest.onnx_guards
    usable = [
        leaves for leaves in samples if all(holds(guard, [x.shape for x in leaves]) for guard in guards)
    ]
    if not usable:
        return None
    whole = graph.slice(bundle.inputs, bundle.graph.outputs)
    ranged, ranges = list(ranged_values(whole.graph)), dict[str, tuple[float, float]]()
    # A large picture's values would take gigabytes at once, so it takes several passes, over fewer samples.
    passes = (
        1
        + sum(one.size_bytes for node in bundle.manifest.nodes.values() for one in node.outputs)
        // _PASS_BYTES
    )
    picked = usable[:: -(-len(usable) // max(_SAMPLES // passes, _FEWEST_SAMPLES))]
    for names in filter(None, (ranged[start::passes] for start in range(passes))):
        watched = graph.slice(bundle.inputs, bundle.graph.outputs)
        known = {value.name for value in watched.graph.output}
        watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
        program = graph.program_of(watched, bundle.inputs, bundle.graph.outputs)._replace(wanted=names)
        part = OnnxPart(bundle, program, engine.threads)
        for leaves in picked:
            made = part([leaf.numpy(force=True) for leaf in leaves], [leaf.shape for leaf in leaves])
            for name, values in zip(names, made, strict=True):
                finite, (low, high) = np.isfinite(values), ranges.get(name, (math.inf, -math.inf))
                ranges[name] = (
                    float(values.min(initial=low, where=finite)),
                    float(values.max(initial=high, where=finite)),
                )
    ranges = {name: (_short(low), _short(high)) for name, (low, high) in ranges.items() if low <= high}
    to_int8(whole, ranges, graph.reader())
    return Int8(ranges=ranges, answers={}) if uses_int8(whole) else None


def store_answer(engine: Engine, int8: Int8, cut: Cut, exact: Part, rounded: Part) -> None:
    """From the cut's head in float32 and in int8."""
    values = sampled_answer(engine.bundle, rounded)
    noise = distance(values, sampled_answer(engine.bundle, exact))
    int8.answers[cut.key] = Answer(values=list(map(_short, values)), noise=_short(noise))


def _short(value: float) -> float:
    return float(f"{value:.4g}")
