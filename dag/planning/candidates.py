"""A cut and a codec, with everything about them that does not depend on the link."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from dag.graph.cuts import Cut, cut_names
from dag.graph.nodes import INPUT, OUTPUT, Value
from dag.planning.costs import Costs
from shared.calibration import FLOAT32, Check, Precisions, Trial
from shared.codecs import PIXELS, RAW, ZSTD, Codec
from shared.messages import CodecSpeed

_FREE = CodecSpeed()


class Transfer(NamedTuple):
    """Moving some values one way: their bytes on the link, and the coding time at each end."""

    size_bytes: float = 0
    device_ms: float = 0
    server_ms: float = 0
    raw_bytes: float = 0


class Redo(NamedTuple):
    plan: Candidate
    check: Check
    sure_agreement: float  # of both passes together
    by_row: bool


class Candidate(NamedTuple):
    """One pass through the model, and for a draft the redo of its close calls."""

    cut: str
    codec: Codec
    device_ms: float  # infinite if the device has no cost for one of its layers
    server_ms: float
    up: Transfer
    down: Transfer
    memory_bytes: float
    exposes_input: bool
    reaches_earliest: bool
    precisions: Precisions
    call_ms: tuple[float, float]
    trial: Trial | None = None
    redo: Redo | None = None

    @property
    def local(self) -> bool:
        """Of the first pass."""
        return self.cut == OUTPUT

    @property
    def passes(self) -> tuple[Candidate, ...]:
        return (self, self.redo.plan) if self.redo else (self,)

    @property
    def redoes_on_server(self) -> bool:
        """Whether the redo needs only the exact tensors that the draft has sent."""
        if self.redo is None or self.local or not self.codec.exact or self.precisions.device != FLOAT32:
            return False
        return self.redo.plan.cut == self.cut and self.redo.plan.trial is None

    @property
    def agreement(self) -> float | None:
        if self.redo:
            return (self.redo.plan.agreement or 0) - self.redo.check.miss_rate
        return self.trial.agreement if self.trial else 1.0 if self.codec.exact else None

    @property
    def sure_agreement(self) -> float:
        if self.redo:
            return self.redo.sure_agreement
        return self.trial.low if self.trial else float(self.codec.exact)


def _speed(speeds: Mapping[str, CodecSpeed], codec: Codec) -> CodecSpeed:
    return speeds.get(codec.timed_as, _FREE)


def upload(costs: Costs, value: Value, codec: Codec) -> Transfer:
    payload = costs.payloads[value]
    used, megabytes = ZSTD if codec.for_images and not payload.is_image else codec, payload.size_bytes / 1e6
    return Transfer(
        used.expected_bytes(payload.size_bytes, payload.packed_bytes),
        _speed(costs.device_codecs, used).encode_ms_per_mb * megabytes,
        _speed(costs.server_codecs, used).decode_ms_per_mb * megabytes,
        payload.size_bytes,
    )


def download(costs: Costs, value: Value, codec: Codec) -> Transfer:
    payload = costs.payloads[value]
    used, megabytes = codec.for_reply(payload.size_bytes), payload.size_bytes / 1e6
    return Transfer(
        used.expected_bytes(payload.size_bytes, payload.packed_bytes),
        _speed(costs.device_codecs, used).decode_ms_per_mb * megabytes,
        _speed(costs.server_codecs, used).encode_ms_per_mb * megabytes,
        payload.size_bytes,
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
            # The caller holds the input.
            if not waiting[value] and value[0] != INPUT and value[0] not in graph.constant:
                live -= costs.payloads[value].size_bytes
        yield weights + peak


def candidate_for(costs: Costs, cut: Cut, codec: Codec, earliest: frozenset[str]) -> Candidate:
    head = [layer for layer in costs.graph.layers if layer in cut.device]
    *_, memory_bytes = head_memory(costs, head)
    unsent = Candidate(
        cut.key,
        RAW,
        sum(costs.device_ms.get(layer, math.inf) for layer in head),
        sum(costs.server_ms.get(layer, 0) for layer in costs.graph.layers if layer not in cut.device),
        Transfer(),
        Transfer(),
        memory_bytes,
        any(costs.payloads[value].exposes_input for value in cut.crossing),
        earliest <= cut.device,
        Precisions(server=FLOAT32 if cut.local else costs.server_precision),
        costs.call_ms,
    )
    return with_codec(costs, unsent, cut, codec)


def with_codec(costs: Costs, candidate: Candidate, cut: Cut, codec: Codec) -> Candidate:
    return candidate._replace(
        codec=RAW if cut.local else codec,
        up=_total(upload(costs, value, codec) for value in cut.crossing),
        down=_total(download(costs, value, codec) for value in cut.returned),
    )


def with_trial(candidate: Candidate, trial: Trial) -> Candidate:
    """The candidate with the agreement that calibration measured, and for a lossy codec the sizes."""
    if not candidate.codec.exact:
        up, down = (
            candidate.up._replace(size_bytes=trial.sent_bytes),
            candidate.down._replace(size_bytes=trial.reply_bytes),
        )
        candidate = candidate._replace(up=up, down=down)
    return candidate._replace(trial=trial, precisions=trial.precisions)


def prefix_candidates(costs: Costs, codecs: Sequence[Codec], earliest: frozenset[str]) -> Iterator[Candidate]:
    """For each codec, one candidate per prefix of the stored order that uses the server.

    `pixels` is left out where it would do just what `zstd` does.
    """
    graph = costs.graph
    if not graph.layers:
        return
    nodes = cut_names(graph)[:-1]
    order = {node: index for index, node in enumerate((INPUT, *graph.layers))}
    # Each value with the prefixes for which it moves: from the first, up to but without the second.
    sent = [
        (value, order[value[0]], order[users[-1]])
        for value in graph.values
        if (users := [user for user in graph.consumers[value] if user != OUTPUT])
    ]
    returned = [(value, 0, order.get(value[0], len(nodes))) for value in set(graph.outputs)]

    def totals(spans: Sequence[tuple[Value, int, int]], amounts: Sequence[Any], width: int) -> list[Any]:
        steps, rows = np.zeros((len(nodes) + 1, width)), np.reshape(amounts, (-1, width))
        np.add.at(steps, [span[1] for span in spans], rows)
        np.subtract.at(steps, [span[2] for span in spans], rows)
        return steps.cumsum(0)[:-1].tolist()

    payloads = [costs.payloads[span[0]] for span in sent]
    kinds = totals(sent, [(one.exposes_input, one.is_image) for one in payloads], 2)
    device_ms = accumulate((costs.device_ms.get(node, math.inf) for node in nodes[1:]), initial=0.0)
    server_ms = list(accumulate(costs.server_ms.get(layer, 0) for layer in reversed(graph.layers)))[::-1]
    memory_bytes = head_memory(costs, graph.layers)
    prefixes = list(zip(nodes, device_ms, server_ms, memory_bytes, kinds, strict=False))
    first_allowed = max((order[node] for node in earliest), default=0)
    precisions = Precisions(server=costs.server_precision)
    for codec in codecs:
        twin = codec is PIXELS and ZSTD in codecs
        wanted = [index for index, (_, images) in enumerate(kinds) if images or not twin]
        needed = [span for span in sent if wanted and span[1] <= wanted[-1]]
        up = totals(needed, [upload(costs, span[0], codec) for span in needed], len(Transfer()))
        down = totals(returned, [download(costs, span[0], codec) for span in returned], len(Transfer()))
        for index in wanted:
            node, device, server, memory, (exposed, _) = prefixes[index]
            figures = device, server, Transfer(*up[index]), Transfer(*down[index]), memory
            yield Candidate(
                node, codec, *figures, exposed > 0, index >= first_allowed, precisions, costs.call_ms
            )
