"""The cheapest device set within the branching parts of a graph, as a minimum s-t cut."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx

from dag.graph import INPUT, OUTPUT, Graph, Value

_SOURCE, _SINK = -1, -2
_RESOLUTION = (
    1e12  # capacities are whole numbers, because rounding can keep a flow from ever saturating an edge
)


@dataclass(frozen=True)
class Region:
    """The layers between two *waists*: layers that every other layer comes before or after.

    A valid cut holds all that precedes a waist, or nothing that follows it. So a cut that is not a prefix
    of the stored order differs from one only inside a single region.
    """

    start: int  # how many layers come before it
    layers: list[str]
    values: list[Value]  # every value that a cut inside the region might send


def branching_regions(graph: Graph) -> list[Region]:
    nodes = [INPUT, *graph.layers, OUTPUT]
    index = {node: position for position, node in enumerate(nodes)}
    ancestors: list[int] = []  # bit sets, each holding the node itself
    for position, node in enumerate(nodes):
        bits = 1 << position | 1
        for producer, _ in graph.args[node]:
            if producer in index:
                bits |= ancestors[index[producer]]
        ancestors.append(bits)
    waists, common = [len(nodes) - 1], -1
    for position in reversed(range(len(nodes) - 1)):
        common &= ancestors[position]
        if ancestors[position] == (2 << position) - 1 and common >> position & 1:
            waists.append(position)

    regions = []
    spans = [
        (index[value[0]], max(index[user] for user in graph.consumers[value] if user != OUTPUT), value)
        for value in graph.values
        if graph.consumers[value] != [OUTPUT]
    ]
    live: list[tuple[int, int, Value]] = []
    taken = 0
    for left, right in pairwise(reversed(waists)):
        if right - left > 1:
            while taken < len(spans) and spans[taken][0] < right:
                live.append(spans[taken])
                taken += 1
            live = [span for span in live if span[1] > left]
            regions.append(Region(left, nodes[left + 1 : right], [span[2] for span in live]))
    return regions


def minimum_cut(
    graph: Graph,
    region: Region,
    on_device: Callable[[str], float],
    on_server: Callable[[str], float],
    sending: Callable[[Value], float],
) -> Collection[str] | None:
    """The region's layers to run on the device; None if every choice costs infinity.

    The source side is the device. A value with several consumers is paid for once, on the edge into a
    node of its own; infinite edges from each layer back to its producers forbid any flow from the server.
    """
    number = {layer: position for position, layer in enumerate(region.layers)}
    first = graph.position[region.layers[0]]

    def vertex(node: str) -> int:
        return number.get(node, _SOURCE if graph.position[node] < first else _SINK)

    edges: dict[tuple[int, int], float] = {}

    def add(tail: int, head: int, cost: float) -> None:
        if tail != head and cost > 0 and tail != _SINK and head != _SOURCE:
            edges[tail, head] = edges.get((tail, head), 0) + cost

    for layer, position in number.items():
        device, server = on_device(layer), on_server(layer)
        if device == server == math.inf:
            return None
        # Only the difference matters to the cut, and one edge fewer per layer halves the search.
        add(_SOURCE, position, server - device)
        add(position, _SINK, device - server)
    for extra, value in enumerate(region.values, len(number)):
        producer = vertex(value[0])
        users = {vertex(user) for user in graph.consumers[value] if user != OUTPUT} - {_SOURCE}
        for user in users:
            add(user, producer, math.inf)
        if len(users) == 1 or _SINK in users:
            add(producer, min(users), sending(value))
        else:
            add(producer, extra, sending(value))
            for user in users:
                add(extra, user, math.inf)

    scale = _RESOLUTION / (sum(cost for cost in edges.values() if cost < math.inf) or 1)
    forbidden = int(_RESOLUTION) * 4
    network = nx.DiGraph()
    network.add_nodes_from((_SOURCE, _SINK, *number.values()))
    network.add_weighted_edges_from(
        (
            (tail, head, round(cost * scale) if cost < math.inf else forbidden)
            for (tail, head), cost in edges.items()
        ),
        "capacity",
    )
    total, (device_side, _) = nx.minimum_cut(network, _SOURCE, _SINK, flow_func=nx.flow.boykov_kolmogorov)
    return (
        None
        if total >= forbidden
        else [layer for layer, position in number.items() if position in device_side]
    )
