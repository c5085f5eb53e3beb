"""The cheapest device set within the branching parts of a graph, as a minimum s-t cut."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from dag.graph.nodes import INPUT, OUTPUT, Graph, Value

_SOURCE, _SINK = -1, -2
# Capacities are whole numbers, because rounding can keep a flow from ever saturating an edge.
_RESOLUTION = 1e12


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


def _slack(
    graph: Graph, open_layers: Sequence[str], surcharge: Mapping[str, float], budget: float
) -> tuple[float, dict[str, float]]:
    """Returns the most of `budget` that can be left for sending: overall, and if a given layer runs on the device.

    A layer's saving on the device is credited to a producer, which must be there too. What remains are
    costs, and a layer on the device pays at least those of any one path that leads to it.
    """
    costs = dict(surcharge)
    producers = {layer: [node for node, _ in graph.args[layer] if node in costs] for layer in open_layers}
    for layer in reversed(open_layers):
        if costs[layer] < 0:
            if producers[layer]:
                costs[max(producers[layer], key=graph.position.__getitem__)] += costs[layer]
            else:
                budget -= costs[layer]
            costs[layer] = 0
    slack: dict[str, float] = {}
    for layer in open_layers:
        before = min(map(slack.__getitem__, producers[layer]), default=budget)
        slack[layer] = before - costs[layer] if costs[layer] < math.inf else -math.inf
    return budget, slack


def minimum_cut(
    graph: Graph,
    region: Region,
    on_device: Mapping[str, float],
    on_server: Mapping[str, float],
    sending: Callable[[Value], float],
    budget: float,
) -> Collection[str] | None:
    """Returns the region's layers to run on the device, or None if no choice costs less than `budget`.

    The source side is the device. A value with several consumers is paid for once, on the edge into a
    node of its own; infinite edges from each layer back to its producers forbid any flow from the server.
    The flow's time grows with the square of a graph's length, so layers that no choice within the budget
    can part become one vertex first.
    """
    open_layers = [layer for layer in region.layers if on_server[layer] < math.inf]
    surcharge = {layer: on_device[layer] - on_server[layer] for layer in open_layers}
    base = sum(on_server[layer] if layer in surcharge else on_device[layer] for layer in region.layers)
    if base == math.inf:
        return None
    spare, slack = _slack(graph, open_layers, surcharge, budget - base)
    end = graph.position[region.layers[-1]]

    def side(node: str) -> int:
        if node in slack:
            return graph.position[node] if slack[node] > 0 else _SINK
        return _SINK if graph.position[node] > end else _SOURCE

    import networkx as nx  # slow to import, and most plans never get here

    groups, crossings = nx.utils.UnionFind(), []
    for value in region.values:
        if (producer := side(value[0])) != _SINK:
            users = [side(user) for user in graph.consumers[value] if user != OUTPUT]
            if (cost := sending(value)) >= slack.get(value[0], spare):
                groups.union(producer, *users)
            else:
                crossings.append((producer, users, cost))
    if groups[_SOURCE] == groups[_SINK]:
        return None
    ends = {groups[_SOURCE]: _SOURCE, groups[_SINK]: _SINK}

    def vertex(member: int) -> int:
        root = groups[member]
        return ends.get(root, root)

    edges: dict[tuple[int, int], float] = {}

    def add(tail: int, head: int, cost: float) -> None:
        if tail != head and cost > 0 and tail != _SINK and head != _SOURCE:
            edges[tail, head] = edges.get((tail, head), 0) + cost

    vertices = {layer: vertex(side(layer)) for layer in region.layers}
    net: dict[int, float] = {}
    for layer in open_layers:
        net[vertices[layer]] = net.get(vertices[layer], 0) + surcharge[layer]
    for group, cost in net.items():
        if group not in (_SOURCE, _SINK):
            add(_SOURCE, group, -cost)
            add(group, _SINK, cost)
    for extra, (member, members, cost) in enumerate(crossings, len(graph.position)):
        producer, readers = vertex(member), set(map(vertex, members))
        consumers = readers - {_SOURCE, producer}
        for user in readers:  # also one that was merged into the source, which takes its producer along
            add(user, producer, math.inf)
        if len(consumers) == 1 or _SINK in consumers:
            add(producer, min(consumers), cost)
        elif consumers:
            add(producer, extra, cost)
            for user in consumers:
                add(extra, user, math.inf)
    device_side = _source_side(edges)
    return None if device_side is None else [layer for layer, at in vertices.items() if at in device_side]


def _source_side(edges: Mapping[tuple[int, int], float]) -> Collection[int] | None:
    """Returns the vertices on the source's side of a minimum cut, or None if every cut is infinite."""
    import networkx as nx

    scale = _RESOLUTION / (sum(cost for cost in edges.values() if cost < math.inf) or 1)
    forbidden = int(_RESOLUTION) * 4
    network = nx.DiGraph()
    network.add_nodes_from((_SOURCE, _SINK))
    network.add_weighted_edges_from(
        (
            (tail, head, round(cost * scale) if cost < math.inf else forbidden)
            for (tail, head), cost in edges.items()
        ),
        "capacity",
    )
    total, (device_side, _) = nx.minimum_cut(network, _SOURCE, _SINK, flow_func=nx.flow.boykov_kolmogorov)
    return None if total >= forbidden else device_side
