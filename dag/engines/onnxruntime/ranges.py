"""Finds the ranges of a model's values on some samples. Its int8 slices are made from those."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import onnx

from dag.engines.onnxruntime.graph import OnnxGraph
from dag.engines.onnxruntime.int8 import ranged_values, to_int8, uses_int8
from dag.engines.onnxruntime.session import OnnxPart, cpu_session
from dag.engines.onnxruntime.uses import Users
from dag.graph.sizes import holds
from shared.calibration import INT8, Range, short

_SAMPLES = 32  # more only widen the ranges for the rarest values, which coarsens all others
_FEWEST_SAMPLES, _PASS_BYTES = 8, 800_000_000
# A channel's scale is a power of its share of the largest. A higher power, or a smaller share, makes the weights coarse.
_POWER, _LEAST_SHARE = 0.5, 1 / 16
_OVERSHOOT = 1.25  # how far a sample may pass the range that the other samples would give its channel
_WORTHWHILE = 0.8  # scales that are nearer to 1 on average are left out


class _Channels(NamedTuple):
    """One value's figures, by sample and then by channel. A value that is not a stack of pictures has one channel."""

    lows: np.ndarray
    highs: np.ndarray
    means: np.ndarray


def int8_ranges(graph: OnnxGraph, samples: Sequence[Sequence[Any]], threads: int) -> dict[str, Range] | None:
    """Returns each value's range, or None if ONNX Runtime cannot run the samples or nothing can use int8."""
    bundle, guards = graph.bundle, graph.bundle.manifest.onnx_guards
    usable = [one for one in samples if all(holds(guard, [x.shape for x in one]) for guard in guards)]
    if not usable:
        return None
    whole = graph.slice(bundle.inputs, bundle.graph.outputs)
    ranged, seen = ranged_values(whole.graph), defaultdict[str, list[np.ndarray]](list)
    # A large picture's values would take gigabytes at once, so it takes several passes, over fewer samples.
    value_bytes = sum(one.size_bytes for node in bundle.manifest.nodes.values() for one in node.outputs)
    passes = 1 + value_bytes // _PASS_BYTES
    picked = usable[:: -(-len(usable) // max(_SAMPLES // passes, _FEWEST_SAMPLES))]
    for names in filter(None, (ranged[start::passes] for start in range(passes))):
        watched = graph.slice(bundle.inputs, bundle.graph.outputs)
        known = {value.name for value in watched.graph.output}
        watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
        program = graph.program_of(watched, bundle.inputs, bundle.graph.outputs)._replace(wanted=names)
        part = OnnxPart(program, cpu_session(bundle, program, threads))
        for leaves in picked:
            made = part([leaf.numpy(force=True) for leaf in leaves], [leaf.shape for leaf in leaves])
            for name, values in zip(names, made, strict=True):
                if values.size and np.isfinite(figures := _figures(values)).all():
                    seen[name].append(figures)
    ranges = _ranges(whole.graph, {name: _Channels(*np.stack(one, axis=1)) for name, one in seen.items()})
    to_int8(whole, ranges, graph.reader(), INT8)
    return ranges if uses_int8(whole) else None


def _figures(values: np.ndarray) -> np.ndarray:
    rows = values.reshape(*values.shape[:2], -1) if values.ndim == 4 else values.reshape(1, 1, -1)
    return np.array([rows.min((0, 2)), rows.max((0, 2)), rows.mean((0, 2))], np.float32)


def _ranges(graph: onnx.GraphProto, seen: dict[str, _Channels]) -> dict[str, Range]:
    users = Users(graph)
    # These nodes work on the levels themselves, so the values on both sides need the same scales.
    tied = nx.Graph()
    tied.add_nodes_from(seen)
    for node in graph.node:
        if node.op_type in ("Add", "Relu", "Clip", "MaxPool"):
            nx.add_path(tied, [name for name in (*node.input, node.output[0]) if name in seen])
    lows = {name: one.lows.min(0) for name, one in seen.items()}
    for node in graph.node:
        if node.op_type == "Add" and users.sole(node.output[0], "Relu") and seen.keys() >= set(node.input):
            # Before a ReLU, a term that is too negative for the other to outweigh needs no levels.
            for name, other in (node.input, node.input[::-1]):
                if users.sole(name, "Add") and lows[name].shape == lows[other].shape:
                    lows[name] = np.maximum(lows[name], -seen[other].highs.max(0))
    clipped, ranges = {node.output[0] for node in graph.node if node.op_type == "Clip"}, {}
    for group in nx.connected_components(tied):
        read = [seen[name] for name in group if not users.sole(name, "Add", "Relu", "BatchNormalization")]
        is_alike = len({seen[name].lows.shape for name in group}) == 1
        # Levels can do a Clip's work only while all channels have the same.
        scales = _scales(read) if read and is_alike and not group & clipped else ()
        for name in group:
            is_convolved = any(node.op_type == "Conv" for node in users[name])
            means = seen[name].means.mean(0)
            ranges[name] = Range(
                short((lows[name] / (scales or 1)).min()),
                short((seen[name].highs / (scales or 1)).max()),
                scales,
                tuple(float(f"{mean:.2g}") for mean in means) if is_convolved and len(means) > 1 else (),
            )
    return {name: ranges[name] for name in seen}


def _scales(values: Sequence[_Channels]) -> tuple[float, ...]:
    """Returns a scale for each channel, which gives finer levels to those that are small on all the samples.

    The samples agree on those in a model's first layers. In its last ones, a channel may be quiet until its class appears.
    """
    peaks = np.sort(np.max([np.maximum(one.highs, -one.lows) for one in values], axis=0), axis=0)
    if len(peaks) < _FEWEST_SAMPLES or not peaks.max():
        return ()
    second, first = np.maximum(peaks[-2:] / peaks.max(), _LEAST_SHARE)
    power = min((np.log(first / _OVERSHOOT) / np.log(np.minimum(second, 0.999))).min(), _POWER)
    scales = first**power
    return tuple(float(f"{scale:.2g}") for scale in scales) if scales.mean() < _WORTHWHILE else ()
