"""What the planner knows: the cost of every layer on each side, and of sending every value."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dag.bundle.manifest import ValueInfo
from dag.bundle.reader import Bundle
from dag.graph.nodes import INPUT, Graph, Value
from dag.profiling.codecs import measure
from shared.calibration import FLOAT32, Calibration, Precisions
from shared.codecs import PIXELS
from shared.errors import BadInput, BadOption, WeightsMismatch, suggest
from shared.messages import CodecSpeed, Profile


@dataclass(frozen=True)
class Payload:
    size_bytes: float
    packed_bytes: Mapping[str, float] = field(default_factory=dict)  # by lossless codec
    exposes_input: bool = False

    @property
    def is_image(self) -> bool:
        return PIXELS.name in self.packed_bytes


@dataclass(frozen=True)
class Costs:
    graph: Graph
    device_ms: Mapping[str, float]  # a layer that is missing cannot run on the device
    server_ms: Mapping[str, float]
    payloads: Mapping[Value, Payload]
    weight_bytes: Mapping[str, float] = field(default_factory=dict)
    device_codecs: Mapping[str, CodecSpeed] = field(default_factory=dict)
    server_codecs: Mapping[str, CodecSpeed] = field(default_factory=dict)
    calibration: Calibration | None = None
    offered: Collection[str] | None = None  # the only cuts that the client can run; None for any
    model: str = ""
    edge: str = ""
    # The layers' times at each other precision that a machine can run.
    device_ms_at: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    server_ms_at: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    server_precision: str = FLOAT32  # that of `server_ms`
    by_row: bool = False  # whether some rows of a batch can be run without the others
    warnings: Sequence[str] = ()
    call_ms: tuple[float, float] = (0, 0)  # on the device and on the server, for each request
    input_names: Sequence[str] = ()

    def at(self, precisions: Precisions) -> Costs | None:
        """These costs at other precisions, if both machines can run them."""
        device = {**self.device_ms_at, FLOAT32: self.device_ms}
        server = {**self.server_ms_at, self.server_precision: self.server_ms}
        if precisions.device not in device or precisions.server not in server:
            return None
        return replace(
            self,
            device_ms=device[precisions.device],
            server_ms=server[precisions.server],
            server_ms_at=server,
            server_precision=precisions.server,
        )

    def letting_go(self, names: Collection[str]) -> Costs:
        """These inputs may be sent, and so may what exposes no other input than them."""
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
    """Without profiles every layer takes no time, which is enough to apply the limits."""
    graph = bundle.graph
    device_ms, server_ms = (_times(bundle, profile) for profile in (device, server))
    infos = {value: bundle.info(value) for value in (*bundle.inputs, *graph.consumers)}
    return Costs(
        graph,
        device_ms,
        server_ms,
        {
            value: Payload(info.size_bytes, info.packed_bytes, info.exposes_input)
            for value, info in infos.items()
        },
        graph.charged_to({name: node.weight_bytes for name, node in bundle.manifest.nodes.items()}),
        device.codecs if device else {},
        server.codecs if server else {},
        calibration,
        bundle.kind.cuts_for(device.engine if device else None),
        bundle.name,
        device.edge if device else "",
        _other_times(graph, device),
        _other_times(graph, server),
        server.precision if server else FLOAT32,
        bundle.by_row(graph.outputs),
        [profile.warning for profile in (device, server) if profile and profile.warning],
        (device.call_ms if device else 0, server.call_ms if server else 0),
        bundle.manifest.signature.names,
    )


def input_payloads(costs: Costs, bundle: Bundle, calls: Sequence[Sequence[Any]]) -> dict[Value, Payload]:
    """How these calls' arrays compress, on average and scaled to the example's size."""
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


def _other_times(graph: Graph, profile: Profile | None) -> dict[str, dict[str, float]]:
    return {name: graph.charged_to(times) for name, times in profile.precisions.items()} if profile else {}


def _times(bundle: Bundle, profile: Profile | None) -> dict[str, float]:
    if profile is None:
        return dict.fromkeys(bundle.graph.layers, 0.0)
    check_profile(bundle, profile)
    return bundle.graph.charged_to({layer.name: layer.time_ms for layer in profile.layers})
