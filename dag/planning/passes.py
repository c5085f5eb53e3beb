"""Works out the costs of a pass that do not depend on the link, for each cut and codec."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from dag.graph.cuts import Cut, cut_names
from dag.graph.nodes import INPUT, OUTPUT, Value
from dag.planning.costs import Costs, Machine
from dag.planning.plan import Pass, Transfer
from shared.calibration import Trial
from shared.codecs import PIXELS, RAW, SOURCE, ZSTD, Codec, Fitted
from shared.messages import CodecSpeed

_FREE = CodecSpeed()


def _speed(machine: Machine, codec: Codec) -> CodecSpeed:
    """Returns a codec's speed. A stored profile may lack the fitted codec, and q6 takes about as long."""
    guess = machine.codecs.get("q6", _FREE) if isinstance(codec, Fitted) else _FREE
    return machine.codecs.get(codec.timed_as, guess)


def upload(costs: Costs, value: Value, codec: Codec) -> Transfer:
    payload = costs.payloads[value]
    used, megabytes = ZSTD if codec.for_images and not payload.is_image else codec, payload.size_bytes / 1e6
    return Transfer(
        used.expected_bytes(payload.size_bytes, payload.packed_bytes),
        _speed(costs.device, used).encode_ms_per_mb * megabytes,
        _speed(costs.server, used).decode_ms_per_mb * megabytes,
        payload.size_bytes,
    )


def download(costs: Costs, value: Value, codec: Codec) -> Transfer:
    payload = costs.payloads[value]
    used, megabytes = codec.for_reply(payload.size_bytes), payload.size_bytes / 1e6
    return Transfer(
        used.expected_bytes(payload.size_bytes, payload.packed_bytes),
        _speed(costs.device, used).decode_ms_per_mb * megabytes,
        _speed(costs.server, used).encode_ms_per_mb * megabytes,
        payload.size_bytes,
    )


def _total(transfers: Iterable[Transfer]) -> Transfer:
    return Transfer(*map(sum, zip(*transfers, strict=True)))


def head_memory(costs: Costs, layers: Iterable[str]) -> Iterator[float]:
    """Yields a head's bytes after the input and after each layer: its weights, plus the peak of live tensors."""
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


def _pass(costs: Costs, cut: str, codec: Codec, **figures: Any) -> Pass:
    device, server = costs.device, costs.server
    engines = None if cut == INPUT else device.engine, None if cut == OUTPUT else server.engine
    return Pass(cut, codec, *engines, device_call_ms=device.call_ms, server_call_ms=server.call_ms, **figures)


def pass_at(costs: Costs, cut: Cut, codec: Codec, earliest: frozenset[str]) -> Pass:
    head = [layer for layer in costs.graph.layers if layer in cut.device]
    tail = [layer for layer in costs.graph.layers if layer not in cut.device]
    *_, memory_bytes = head_memory(costs, head)
    unsent = _pass(
        costs,
        cut.key,
        RAW,
        device_ms=sum(costs.device.layer_ms.get(layer, math.inf) for layer in head),
        server_ms=sum(costs.server.layer_ms.get(layer, 0) for layer in tail),
        memory_bytes=memory_bytes,
        exposes_input=any(map(costs.exposes, cut.crossing)),
        reaches_earliest=earliest <= cut.device,
    )
    return with_codec(costs, unsent, cut, codec)


def with_codec(costs: Costs, one: Pass, cut: Cut, codec: Codec) -> Pass:
    return one._replace(
        codec=RAW if cut.local else codec,
        up=_total(upload(costs, value, codec) for value in cut.crossing),
        down=_total(download(costs, value, codec) for value in cut.returned),
    )


def with_trial(costs: Costs, one: Pass, trial: Trial | None) -> Pass:
    """Adds calibration's figures to a pass: its agreement, and for a lossy codec its bytes and coding time."""
    if trial and costs.calibration and not one.codec.exact:
        work = costs.calibration.work.get(one.cut, {}).get(one.codec.name, 1)
        up = Transfer(trial.sent_bytes, one.up.device_ms * work, one.up.server_ms * work, one.up.raw_bytes)
        one = one._replace(up=up, down=one.down._replace(size_bytes=trial.reply_bytes))
    return one._replace(trial=trial) if trial else one


def prefix_passes(costs: Costs, codecs: Sequence[Codec], earliest: frozenset[str]) -> Iterator[Pass]:
    """Yields, for each codec, one pass per prefix of the stored order that uses the server.

    `pixels` is left out where it would do just what `zstd` does, and `source` is for the input alone.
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

    kinds = totals(sent, [(costs.exposes(value), costs.payloads[value].is_image) for value, *_ in sent], 2)
    device_ms = accumulate((costs.device.layer_ms.get(node, math.inf) for node in nodes[1:]), initial=0.0)
    server_ms = list(accumulate(costs.server.layer_ms.get(layer, 0) for layer in reversed(graph.layers)))[
        ::-1
    ]
    memory_bytes = head_memory(costs, graph.layers)
    prefixes = list(zip(nodes, device_ms, server_ms, memory_bytes, kinds, strict=False))
    first_allowed = max((order[node] for node in earliest), default=0)
    for codec in codecs:
        twin = codec is PIXELS and ZSTD in codecs
        wanted = [index for index, (_, images) in enumerate(kinds) if images or not twin]
        wanted = wanted[:1] if codec is SOURCE else wanted
        needed = [span for span in sent if wanted and span[1] <= wanted[-1]]
        up = totals(needed, [upload(costs, span[0], codec) for span in needed], len(Transfer()))
        down = totals(returned, [download(costs, span[0], codec) for span in returned], len(Transfer()))
        for index in wanted:
            node, device, server, memory, (exposed, _) = prefixes[index]
            yield _pass(
                costs,
                node,
                codec,
                device_ms=device,
                server_ms=server,
                memory_bytes=memory,
                exposes_input=exposed > 0,
                reaches_earliest=index >= first_allowed,
                up=Transfer(*up[index]),
                down=Transfer(*down[index]),
            )
