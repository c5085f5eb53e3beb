"""Measuring what each layer costs on this machine, with the engine that will really run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dag.bundle.calls import unbind
from dag.bundle.manifest import ModuleCall, When
from dag.bundle.reader import Bundle
from dag.devices import as_captured, device_kind, usable_threads
from dag.engines.backend import Backend, Part, Runs, open_backend
from dag.graph.cuts import Cut
from dag.profiling.codecs import call_ms, codec_speeds
from dag.profiling.stopwatch import Stopwatch, time_ms
from dag.values import to_tensor
from shared.calibration import FLOAT32
from shared.messages import LayerCost, Profile

if TYPE_CHECKING:
    from dag.engines.hooks import Hooked

_WARM_UP = 2
_MIN_RUNS, _MAX_RUNS, _BUDGET_S = 4, 20, 1.5


def _repeats(run: Callable[[], Any], device: Any, wanted: int | None) -> int:
    """Warms `run` up, and returns how often to time it: as `wanted`, or else as often as fits a short budget."""
    warm_ms = [time_ms(run, device) for _ in range(_WARM_UP)][-1]
    return wanted or int(np.clip(_BUDGET_S * 1000 / max(warm_ms, 1e-3), _MIN_RUNS, _MAX_RUNS))


def layer_costs(
    backend: Backend,
    head: Cut,
    part: Part | None = None,
    precision: str = FLOAT32,
    repeats: int | None = None,
) -> list[LayerCost]:
    """Times the layers on the device side of `head`. `part` is that head, if the caller has made it already.

    The whole is timed both before and after its layers, since a machine's speed drifts from second to second.
    """
    bundle = backend.bundle
    if not (nodes := bundle.graph.between(bundle.inputs, head.head_values)):
        return []
    part = part or backend.part(bundle.inputs, head.head_values, precision)
    inputs = backend.example()
    shapes = [leaf.shape for leaf in inputs]
    run, device = partial(part, inputs, shapes), backend.device
    with as_captured(device):
        count = _repeats(run, device, repeats)
        totals = [time_ms(run, device) for _ in range(count // 2)]
    if (running := part.engine_for(shapes)).backend != backend.name:  # another has stepped in
        backend, precision = open_backend(bundle, running.backend), running.precision
    with as_captured(backend.device):  # on a full disk, a backend may know only the whole
        runs = backend.time_layers(head.head_values, precision, count) or [dict.fromkeys(nodes, 1.0)]
    with as_captured(device):
        totals += [time_ms(run, device) for _ in range(count - len(totals))]
    return _costs(bundle, nodes, runs, totals, backend.load_ms)


def profile_model(
    bundle: Bundle, hooked: Hooked, edge: str, engine: str, repeats: int | None = None
) -> Profile:
    """Times a live model between its hooks. A layer that no hook sees is charged to the next that one does."""
    ends = bundle.kind.layer_ends()

    def run(watch: Stopwatch | None = None) -> None:
        def lap(call: ModuleCall, when: When, _: Any) -> None:
            if watch and (call, when) in ends:
                watch.lap(ends[call, when])

        arguments = unbind(bundle.manifest.signature, [leaf.to(hooked.device, copy=True) for leaf in inputs])
        hooked.forward(arguments, {call[0] for call, _ in ends} if watch else (), lap)

    inputs = list(map(to_tensor, bundle.example_inputs()))
    totals: list[float] = []
    runs: Runs = []
    for _ in range(_repeats(run, hooked.device, repeats)) if bundle.graph.layers else ():
        totals.append(time_ms(run, hooked.device))
        watch = Stopwatch(hooked.device)
        run(watch)
        watch.lap(bundle.graph.layers[-1])
        runs.append(watch.read())
    costs = _costs(bundle, bundle.graph.layers, runs, totals, {})
    return assemble_profile(bundle, edge, engine, hooked.device, {FLOAT32: costs})


def _costs(
    bundle: Bundle, nodes: Sequence[str], runs: Runs, totals: list[float], load_ms: Mapping[str, float]
) -> list[LayerCost]:
    """Returns each layer's mean time, scaled so that the layers add up to the whole's median.

    It takes the mean because a throttled device pauses rarely within any one short layer, and a median would miss it.
    """
    if not nodes:
        return []
    table = np.array([[run.get(node, 0.0) for node in nodes] for run in runs])
    typical = table[np.argsort(table.sum(axis=1))[: max(1, len(table) * 3 // 4)]].mean(axis=0)
    scale = np.median(totals) / max(typical.sum(), 1e-9)
    low, median, high = np.percentile(table * scale, [25, 50, 75], axis=0)
    return [
        LayerCost(
            name=node,
            time_ms=round(typical[index] * scale, 5),
            median_ms=round(median[index], 5),
            spread_ms=round(high[index] - low[index], 5),
            output_bytes=sum(info.size_bytes for info in bundle.manifest.nodes[node].outputs),
            weight_bytes=bundle.manifest.nodes[node].weight_bytes,
            load_ms=round(load_ms.get(node, 0), 5),
        )
        for index, node in enumerate(nodes)
    ]


def assemble_profile(
    bundle: Bundle,
    edge: str,
    engine: str,
    device: Any,
    costs: Mapping[str, list[LayerCost]],
    own: str = FLOAT32,
) -> Profile:
    """Builds a profile from the `costs` at each precision. `own` is the one that the machine uses by default."""
    return Profile(
        edge=edge,
        fingerprint=bundle.fingerprint,
        engine=engine,
        device=device_kind(device),  # type: ignore[arg-type]
        threads=usable_threads(),
        layers=costs[own],
        codecs=codec_speeds(),
        call_ms=call_ms(),
        precision=own,
        precisions={
            precision: {layer.name: layer.time_ms for layer in layers}
            for precision, layers in costs.items()
            if precision != own
        },
    )
