"""Measuring what each layer costs on this machine, with the engine that will really run."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dag.bundle.calls import unbind
from dag.bundle.manifest import ModuleCall, When
from dag.bundle.reader import Bundle
from dag.devices import device_kind, settle, usable_threads
from dag.engines.select import Engine, Part
from dag.graph.cuts import Cut
from dag.profiling.codecs import call_ms, codec_speeds
from dag.values import to_tensor
from shared.calibration import Int8
from shared.messages import LayerCost, Profile

if TYPE_CHECKING:
    from dag.engines.hooks import Hooked

_WARM_UP = 2
_MIN_RUNS, _MAX_RUNS, _BUDGET_S = 4, 20, 1.5

Runs = list[dict[str, float]]  # milliseconds per layer, for each run


class _Stopwatch:
    """Laps by layer. GPU work is asynchronous: on CUDA they are events, read at the end, and on MPS each waits."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._cuda: Any = sys.modules["torch"].cuda if device_kind(device) == "cuda" else None
        self._stream: Any = self._cuda and self._cuda.current_stream(device)
        self._laps = [("", self._now())]

    def _now(self) -> Any:
        if self._cuda:
            return self._stream.record_event(self._cuda.Event(enable_timing=True))
        settle(self._device)
        return time.perf_counter()

    def lap(self, layer: str, *_: Any) -> None:
        self._laps.append((layer, self._now()))

    def read(self) -> dict[str, float]:
        if self._cuda:
            self._stream.synchronize()
        times: dict[str, float] = {}
        for (_, start), (layer, end) in zip(self._laps, self._laps[1:], strict=False):
            times[layer] = times.get(layer, 0) + (
                start.elapsed_time(end) if self._cuda else (end - start) * 1000
            )
        return times


def time_ms(run: Callable[[], Any], device: Any) -> float:
    watch = _Stopwatch(device)
    run()
    watch.lap("all")
    return watch.read()["all"]


def _whole_times(run: Callable[[], Any], device: Any, repeats: int | None) -> list[float]:
    """`repeats` timings after a warm-up; by default, as many as fit a short budget."""
    warm_ms = [time_ms(run, device) for _ in range(_WARM_UP)][-1]
    count = repeats or int(np.clip(_BUDGET_S * 1000 / max(warm_ms, 1e-3), _MIN_RUNS, _MAX_RUNS))
    return [time_ms(run, device) for _ in range(count)]


def profile_layers(
    engine: Engine, edge: str, head: Cut, part: Part | None = None, repeats: int | None = None
) -> Profile:
    """The layers on the device side of `head`. `part` is that head, if the caller has made it already."""
    part = part or engine.part(engine.bundle.inputs, head.head_values)
    return assemble_profile(
        engine.bundle, edge, engine.name, engine.device, _layer_costs(engine, head, part, repeats)
    )


def int8_times(
    engine: Engine, head: Cut, part: Part, int8: Int8, repeats: int | None = None
) -> dict[str, float]:
    return {layer.name: layer.time_ms for layer in _layer_costs(engine, head, part, repeats, int8)}


def _layer_costs(
    engine: Engine, head: Cut, part: Part, repeats: int | None, int8: Int8 | None = None
) -> list[LayerCost]:
    bundle = engine.bundle
    inputs, wanted = bundle.example_inputs(), head.head_values
    if not (nodes := bundle.graph.between(bundle.inputs, wanted)):
        return []
    if engine.name == "walker":
        inputs = list(map(to_tensor, inputs))
    shapes = [leaf.shape for leaf in inputs]
    totals = _whole_times(partial(part, inputs, shapes), engine.device, repeats)
    runs: Runs = []
    if part.engine_for(shapes) != "walker":
        from dag.engines.onnx import kernel_times

        ranges = int8.ranges if int8 else None
        runs += kernel_times(engine.onnx_graph, wanted, engine.threads, len(totals) + 1, ranges)[1:]
        runs = runs or [dict.fromkeys(nodes, 1.0)]  # on a full disk, only the whole is known
    else:
        walker = engine.walker(bundle.inputs, wanted)
        for _ in totals:
            watch = _Stopwatch(engine.device)
            walker(inputs, shapes, watch.lap)
            runs.append(watch.read())
    return _costs(bundle, nodes, runs, totals, engine.load_ms)


def profile_model(
    bundle: Bundle, hooked: Hooked, edge: str, engine: str, repeats: int | None = None
) -> Profile:
    """A live model, timed between its hooks. A layer that no hook sees is charged to the next that one does."""
    ends = bundle.kind.layer_ends()

    def run(watch: _Stopwatch | None = None) -> None:
        def lap(call: ModuleCall, when: When, _: Any) -> None:
            if watch and (call, when) in ends:
                watch.lap(ends[call, when])

        arguments = unbind(bundle.manifest.signature, [leaf.to(hooked.device, copy=True) for leaf in inputs])
        hooked.forward(arguments, {call[0] for call, _ in ends} if watch else (), lap)

    inputs = list(map(to_tensor, bundle.example_inputs()))
    totals = _whole_times(run, hooked.device, repeats)
    runs: Runs = []
    for _ in totals if bundle.graph.layers else ():
        watch = _Stopwatch(hooked.device)
        run(watch)
        watch.lap(bundle.graph.layers[-1])
        runs.append(watch.read())
    return assemble_profile(
        bundle, edge, engine, hooked.device, _costs(bundle, bundle.graph.layers, runs, totals, {})
    )


def _costs(
    bundle: Bundle, nodes: Sequence[str], runs: Runs, totals: list[float], load_ms: Mapping[str, float]
) -> list[LayerCost]:
    """Each layer's mean, scaled so that the layers add up to the whole's median.

    The mean, because a throttled device pauses rarely within any one short layer, and a median would miss it.
    """
    if not nodes:
        return []
    table = np.array([[run.get(node, 0.0) for node in nodes] for run in runs])
    typical = table[np.argsort(table.sum(axis=1))[: max(1, len(table) * 3 // 4)]].mean(axis=0)
    shares = typical * np.median(totals) / max(typical.sum(), 1e-9)
    low, median, high = np.percentile(table, [25, 50, 75], axis=0)
    return [
        LayerCost(
            name=node,
            time_ms=round(shares[index], 5),
            median_ms=round(median[index], 5),
            spread_ms=round(high[index] - low[index], 5),
            output_bytes=sum(info.size_bytes for info in bundle.manifest.nodes[node].outputs),
            weight_bytes=bundle.manifest.nodes[node].weight_bytes,
            load_ms=round(load_ms.get(node, 0), 5),
        )
        for index, node in enumerate(nodes)
    ]


def assemble_profile(bundle: Bundle, edge: str, engine: str, device: Any, layers: list[LayerCost]) -> Profile:
    return Profile(
        edge=edge,
        fingerprint=bundle.fingerprint,
        engine=engine,  # type: ignore[arg-type]
        device=device_kind(device),  # type: ignore[arg-type]
        threads=usable_threads(),
        layers=layers,
        codecs=codec_speeds(),
        call_ms=call_ms(),
    )
