"""A cut and a codec, with everything about them that does not depend on the link."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from dag.cuts import Cut, cut_names
from dag.graph import INPUT, OUTPUT, Value
from dag.planning.costs import Costs, Payload
from shared.codecs import reply_codec, speed_family
from shared.messages import CodecSpeed, Trial
from shared.options import LOSSLESS_CODECS

_FREE = CodecSpeed()


class Transfer(NamedTuple):
    """Moving some values one way: their bytes on the link, and the coding time at each end."""

    size_bytes: float = 0
    device_ms: float = 0
    server_ms: float = 0

    def plus(self, other: Transfer, sign: int = 1) -> Transfer:
        return Transfer(self[0] + sign * other[0], self[1] + sign * other[1], self[2] + sign * other[2])


@dataclass(frozen=True, slots=True)
class Candidate:
    cut: str
    codec: str
    device_ms: float  # infinite if the device has no cost for one of its layers
    server_ms: float
    up: Transfer
    down: Transfer
    memory_bytes: float
    exposes_input: bool
    reaches_earliest: bool
    trial: Trial | None = None

    @property
    def local(self) -> bool:
        return self.cut == OUTPUT

    @property
    def agreement(self) -> float | None:
        return 1.0 if self.codec in LOSSLESS_CODECS else self.trial.agreement if self.trial else None

    @property
    def sure_agreement(self) -> float:
        return 1.0 if self.codec in LOSSLESS_CODECS else self.trial.low if self.trial else 0.0


def _used_codec(payload: Payload, codec: str) -> str:
    """The codec that a tensor really gets: one for images falls back on any other tensor."""
    is_image = "pixels" in payload.packed_bytes
    return "zstd" if not is_image and (codec == "pixels" or codec.startswith("jpeg")) else codec


def _size(payload: Payload, codec: str) -> float:
    if codec in LOSSLESS_CODECS:
        return payload.packed_bytes.get(codec, payload.size_bytes)
    # Only a guess, for a lossy codec that the caller chose without calibrating it.
    if codec.startswith("jpeg"):
        return payload.packed_bytes["pixels"] / 2
    bits = 16 if codec == "float16" else int(codec[1:])
    return payload.packed_bytes.get("zstd", payload.size_bytes) * bits / 32


def _speed(speeds: Mapping[str, CodecSpeed], codec: str) -> CodecSpeed:
    return speeds.get(speed_family(codec), _FREE)


def upload(costs: Costs, value: Value, codec: str) -> Transfer:
    payload = costs.payloads[value]
    used, megabytes = _used_codec(payload, codec), payload.size_bytes / 1e6
    return Transfer(
        _size(payload, used),
        _speed(costs.device_codecs, used).encode_ms_per_mb * megabytes,
        _speed(costs.server_codecs, used).decode_ms_per_mb * megabytes,
    )


def download(costs: Costs, value: Value, codec: str) -> Transfer:
    payload = costs.payloads[value]
    used, megabytes = reply_codec(codec, payload.size_bytes), payload.size_bytes / 1e6
    return Transfer(
        _size(payload, used),
        _speed(costs.device_codecs, used).decode_ms_per_mb * megabytes,
        _speed(costs.server_codecs, used).encode_ms_per_mb * megabytes,
    )


def _total(transfers: Iterable[Transfer]) -> Transfer:
    return Transfer(*map(sum, zip(*transfers, strict=True)))


def head_memory(costs: Costs, layers: Iterable[str]) -> Iterator[float]:
    """After the input and after each of `layers` in turn: the weights so far, plus the peak of live tensors."""
    graph = costs.graph
    made: dict[str, float] = {}
    for (node, _), payload in costs.payloads.items():
        made[node] = made.get(node, 0) + payload.size_bytes
    waiting = {value: len(users) for value, users in graph.consumers.items()}
    weights, live = 0.0, made.get(INPUT, 0)
    peak = live
    yield peak
    for layer in layers:
        weights += costs.weight_bytes.get(layer, 0)
        live += made.get(layer, 0)
        peak = max(peak, live)
        for value in set(graph.args[layer]):
            waiting[value] -= 1
            if (
                not waiting[value] and value[0] != INPUT and value[0] not in graph.constant
            ):  # the caller holds the input
                live -= costs.payloads[value].size_bytes
        yield weights + peak


def candidate_for(costs: Costs, cut: Cut, codec: str, earliest: frozenset[str]) -> Candidate:
    head = [layer for layer in costs.graph.layers if layer in cut.device]
    *_, memory_bytes = head_memory(costs, head)
    return Candidate(
        cut.key,
        "raw" if cut.local else codec,
        sum(costs.device_ms.get(layer, float("inf")) for layer in head),
        sum(costs.server_ms.get(layer, 0) for layer in costs.graph.layers if layer not in cut.device),
        _total(upload(costs, value, codec) for value in cut.crossing),
        _total(download(costs, value, codec) for value in cut.returned),
        memory_bytes,
        any(costs.payloads[value].exposes_input for value in cut.crossing),
        earliest <= cut.device,
    )


def with_trial(candidate: Candidate, trial: Trial) -> Candidate:
    """The candidate with the sizes and the agreement that calibration measured."""
    return replace(
        candidate,
        up=candidate.up._replace(size_bytes=trial.sent_bytes),
        down=candidate.down._replace(size_bytes=trial.reply_bytes),
        trial=trial,
    )


def prefix_candidates(costs: Costs, codec: str, earliest: frozenset[str]) -> list[Candidate]:
    """One candidate per prefix of the stored order that uses the server, in one sweep over the graph."""
    graph = costs.graph
    last_user: dict[str, list[Value]] = {}
    made: dict[str, list[Value]] = {}
    for value in graph.values:
        if users := [user for user in graph.consumers[value] if user != OUTPUT]:
            made.setdefault(value[0], []).append(value)
            last_user.setdefault(users[-1], []).append(value)
    replies: dict[str, Transfer] = {}
    for value in set(graph.outputs):
        replies[value[0]] = replies.get(value[0], Transfer()).plus(download(costs, value, codec))

    up, down = Transfer(), _total(replies.values())
    device_ms, server_ms = 0.0, sum(costs.server_ms.get(layer, 0) for layer in graph.layers)
    exposed, missing = 0, len(earliest)
    sending: dict[Value, Transfer] = {}
    candidates = []
    for node, memory_bytes in zip(
        cut_names(graph)[:-1] if graph.layers else (), head_memory(costs, graph.layers), strict=False
    ):
        if node != INPUT:
            device_ms += costs.device_ms.get(node, float("inf"))
            server_ms -= costs.server_ms.get(node, 0)
        missing -= node in earliest
        if node in replies:
            down = down.plus(replies[node], -1)
        for value in made.get(node, ()):
            sending[value] = upload(costs, value, codec)
            up = up.plus(sending[value])
            exposed += costs.payloads[value].exposes_input
        for value in last_user.get(node, ()):
            up = up.plus(sending.pop(value), -1)
            exposed -= costs.payloads[value].exposes_input
        candidates.append(
            Candidate(
                node, codec, device_ms, max(server_ms, 0), up, down, memory_bytes, exposed > 0, not missing
            )
        )
    return candidates
