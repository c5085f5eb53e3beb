"""Finding the ranges of a model's values on some samples, which its int8 slices are made from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from dag.engines.onnxruntime.graph import OnnxGraph
from dag.engines.onnxruntime.int8 import ranged_values, to_int8, uses_int8
from dag.engines.onnxruntime.session import OnnxPart
from dag.engines.trust import short
from dag.graph.sizes import holds

_SAMPLES = 32  # more only widen the ranges for the rarest values, which coarsens all others
_FEWEST_SAMPLES, _PASS_BYTES = 8, 800_000_000


def int8_ranges(
    graph: OnnxGraph, samples: Sequence[Sequence[Any]], threads: int
) -> dict[str, tuple[float, float]] | None:
    """None if ONNX Runtime cannot run the samples, or nothing in the model can use int8."""
    bundle = graph.bundle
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
        part = OnnxPart(bundle, program, threads)
        for leaves in picked:
            made = part([leaf.numpy(force=True) for leaf in leaves], [leaf.shape for leaf in leaves])
            for name, values in zip(names, made, strict=True):
                finite, (low, high) = np.isfinite(values), ranges.get(name, (math.inf, -math.inf))
                ranges[name] = (
                    float(values.min(initial=low, where=finite)),
                    float(values.max(initial=high, where=finite)),
                )
    ranges = {name: (short(low), short(high)) for name, (low, high) in ranges.items() if low <= high}
    to_int8(whole, ranges, graph.reader())
    return ranges if uses_int8(whole) else None
