"""What the planner knows: the cost of every layer on each side, and of sending every value."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dag.bundle.manifest import ValueInfo
from dag.bundle.reader import Bundle
from dag.graph.nodes import INPUT, Graph, Value
from dag.profiling.codecs import measure
from shared.calibration import Calibration, Precisions
from shared.codecs import PIXELS
from shared.errors import BadInput, BadOption, WeightsMismatch, suggest
from shared.messages import CodecSpeed, Engine, Profile

UNKNOWN_LEAKS = (
    "What each cut hides was not measured, so keep_input chooses no inner cut. Serve the bundle with this version "
    "of Cutline, and make any tables again with cutline profile --server."
)


@dataclass(frozen=True)
class Payload:
    size_bytes: float
    packed_bytes: Mapping[str, float] = field(default_factory=dict)  # by lossless codec
    exposes_input: bool = False

    @property
    def is_image(self) -> bool:
        return PIXELS.name in self.packed_bytes


@dataclass(frozen=True)
class Machine:
    """The times of the device or of the server, for each layer, codec and request."""

    # Each layer's milliseconds, by engine. A layer that is missing cannot run here.
    times: Mapping[Engine, Mapping[str, float]]
    codecs: Mapping[str, CodecSpeed] = field(default_factory=dict)
    call_ms: float = 0  # for each request

    @cached_property
    def engine(self) -> Engine:
        """The engine that this machine uses unless a plan names another."""
        return next(iter(self.times))

    @cached_property
    def layer_ms(self) -> Mapping[str, float]:
        return self.times[self.engine]

    def decode_ms(self, pixels: float) -> float:
        """Estimates the time to decode and resize a picture, from the JPEG codec's speed at 12 bytes a pixel."""
        return self.codecs.get("jpeg98", CodecSpeed()).decode_ms_per_mb * pixels * 12e-6

    def at(self, precision: str) -> Machine | None:
        engine = next((engine for engine in self.times if engine.precision == precision), None)
        return engine and replace(self, times={engine: self.times[engine], **self.times})


@dataclass(frozen=True)
class Costs:
    graph: Graph
    device: Machine
    server: Machine
    payloads: Mapping[Value, Payload]
    weight_bytes: Mapping[str, float] = field(default_factory=dict)
    calibration: Calibration | None = None
    offered: Collection[str] | None = None  # the only cuts that the client can run; None for any
    model: str = ""
    edge: str = ""
    by_row: bool = False  # whether some rows of a batch can be run without the others
    warnings: Sequence[str] = ()
    input_names: Sequence[str] = ()
    takes_photos: bool = False  # whether a call may have a source to send
    # For each value, the inputs that can be rebuilt from it. None if that was not measured.
    leaks: Mapping[Value, Collection[str]] | None = field(default_factory=dict)
    private: Collection[Value] = ()  # the values that count as the input because they leak it

    def exposes(self, value: Value) -> bool:
        """Returns whether `keep_input` forbids sending this value."""
        return self.payloads[value].exposes_input or value in self.private

    def hiding(self, may_send: Collection[str]) -> Costs:
        """Lets `may_send` go, and marks as private each value from which any other input can be rebuilt."""
        costs = self.letting_go(may_send)
        if self.leaks is not None:
            leaking = {value for value, names in self.leaks.items() if set(names) - set(may_send)}
            return replace(costs, private=leaking)
        is_all_free = may_send and set(may_send) >= set(self.input_names)
        return costs if is_all_free else replace(costs, private=set(self.payloads))

    def at(self, precisions: Precisions) -> Costs | None:
        """Returns these costs at other precisions, or None if a machine cannot run them."""
        device, server = self.device.at(precisions.device), self.server.at(precisions.server)
        return replace(self, device=device, server=server) if device and server else None

    def letting_go(self, names: Collection[str]) -> Costs:
        """Allows the named inputs to be sent, and every value that exposes only them."""
        if not names:
            return self
        for name in (name for name in names if name not in self.input_names):
            raise BadOption(
                f"may_send names {name[:80]!r}, which is not an input. {suggest(name, self.input_names)}"
            )
        private = {(INPUT, index) for index, name in enumerate(self.input_names) if name not in names}
        freed = {}
        for value in self.graph.values:
            if self.payloads[value].exposes_input:
                if value in private or not private.isdisjoint(self.graph.args[value[0]]):
                    private.add(value)
                else:
                    freed[value] = replace(self.payloads[value], exposes_input=False)
        return self.with_payloads(freed)

    def with_payloads(self, payloads: Mapping[Value, Payload]) -> Costs:
        return replace(self, payloads={**self.payloads, **payloads})


def bundle_costs(
    bundle: Bundle,
    device: Profile | None = None,
    server: Profile | None = None,
    calibration: Calibration | None = None,
) -> Costs:
    """Builds a bundle's costs. Without profiles every layer takes no time, which is enough to apply the limits."""
    # A server's own precision counts as calibrated only if it has given the calibration's answer in it.
    if calibration and server and server.precision in calibration.answers.keys() - server.backends.keys():
        trials = [trial for trial in calibration.trials if trial.precisions.server != server.precision]
        calibration = calibration.model_copy(update={"trials": trials})
    graph = bundle.graph
    infos = {value: bundle.info(value) for value in (*bundle.inputs, *graph.consumers)}
    return Costs(
        graph,
        _machine(bundle, device),
        _machine(bundle, server),
        {
            value: Payload(info.size_bytes, info.packed_bytes, info.exposes_input)
            for value, info in infos.items()
        },
        weight_bytes=graph.charged_to(
            {name: node.weight_bytes for name, node in bundle.manifest.nodes.items()}
        ),
        calibration=calibration,
        offered=bundle.kind.cuts_for(device.engine if device else None),
        model=bundle.name,
        edge=device.edge if device else "",
        by_row=bundle.by_row(graph.outputs),
        warnings=[profile.warning for profile in (device, server) if profile and profile.warning],
        input_names=bundle.manifest.signature.names,
        leaks={value: info.leaked for value, info in infos.items()} if bundle.manifest.is_measured else None,
    )


def input_payloads(costs: Costs, bundle: Bundle, calls: Sequence[Sequence[Any]]) -> dict[Value, Payload]:
    """Measures how these calls' inputs compress, on average and scaled to the example's size."""
    payloads = {}
    for value, leaves in zip(bundle.inputs, zip(*calls, strict=False), strict=False):
        infos = [ValueInfo(exposes_input=True) for _ in leaves]
        for info, leaf in zip(infos, leaves, strict=True):
            measure(info, leaf)
        size_bytes = costs.payloads[value].size_bytes
        scale = size_bytes / max(sum(info.size_bytes for info in infos), 1)
        packed = {
            codec: scale * sum(info.packed_bytes.get(codec, info.packed_bytes["zstd"]) for info in infos)
            for codec in {codec for info in infos for codec in info.packed_bytes}
        }
        payloads[value] = Payload(size_bytes, packed, exposes_input=True)
    return payloads


def check_profile(bundle: Bundle, profile: Profile) -> None:
    if profile.fingerprint != bundle.fingerprint:
        raise WeightsMismatch(
            f"The profile of {profile.edge!r} was made for other weights than those of {bundle.name}. "
            "Run cutline profile on that device again."
        )
    for layer in profile.layers:
        if layer.name not in bundle.graph.args:
            raise BadInput(
                f"The profile names the layer {layer.name[:80]!r}, which {bundle.name} does not have."
            )


def _machine(bundle: Bundle, profile: Profile | None) -> Machine:
    if profile is None:
        return Machine({Engine(): dict.fromkeys(bundle.graph.layers, 0.0)})
    check_profile(bundle, profile)
    times = {engine: bundle.graph.charged_to(layer_ms) for engine, layer_ms in profile.times.items()}
    return Machine(times, profile.codecs, profile.call_ms)
