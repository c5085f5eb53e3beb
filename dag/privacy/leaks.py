"""Measures how much of each input every value of a model gives away, and stores that in the manifest."""

from __future__ import annotations

from collections import defaultdict

import torch

from dag.bundle.manifest import Manifest
from dag.graph.nodes import INPUT, OUTPUT, Graph, Value
from dag.privacy.decoder import rebuilt_shares
from dag.privacy.layout import find_layouts
from dag.privacy.linear import Stages
from dag.privacy.pictures import made_up_picture, picture_size
from dag.privacy.runs import Leaves, Run, showing


def record_leaks(manifest: Manifest, graph: Graph, run: Run, example: Leaves) -> None:
    """Sets `leaks` for every value. One that cannot be measured counts as giving away as much as its operands."""
    leaves, activated = activated_inputs(run, example)
    leaks = defaultdict[Value, dict[str, float]](dict)
    for index, name in enumerate(manifest.signature.names):
        values = _made_from(graph, (INPUT, index))
        shares = dict.fromkeys(values, 0.0)
        if size := picture_size(leaves[index]):
            shares = _picture_shares(manifest, graph, run, leaves, size, values)
        for value, share in shares.items():
            if leak := round(share, 2) if index in activated.get(value, ()) else 1.0:
                leaks[value][name] = leak
    for node, described in manifest.nodes.items():
        for index, info in enumerate(described.outputs):
            info.leaks = leaks[node, index]


def activated_inputs(run: Run, example: Leaves) -> tuple[Leaves, dict[Value, set[int]]]:
    """Returns the example, as one row if the model takes that, and for each value the inputs that passed an activation."""

    def follow(leaves: Leaves) -> dict[Value, set[int]]:
        stages, found = Stages(), {}
        stages.follow(leaves)
        with stages:
            run(leaves, lambda value, tensors: found.update({value: stages.activated(tensors)}))
        return found

    rows, found = example[0].shape[:1], follow(example)
    single = [leaf[:1] if leaf.ndim > 1 and leaf.shape[:1] == rows else leaf for leaf in example]
    is_batch = example[0].ndim > 3 and rows != (1,)
    return single if is_batch and follow(single).keys() == found.keys() else example, found


def _made_from(graph: Graph, source: Value) -> list[Value]:
    """Returns the source and the values that descend from it, in the graph's order."""
    found = {source: None}
    for value in graph.values:
        if not found.keys().isdisjoint(graph.args[value[0]]):
            found[value] = None
    return list(found)


def _bottlenecks(graph: Graph, values: list[Value]) -> list[Value]:
    """Returns those of `values` that cross some cut alone."""
    last_use = {
        value: max((graph.position[user] for user in users if user != OUTPUT), default=0)
        for value, users in graph.consumers.items()
    }
    found, crossing = [], list[Value]()
    for value, after in zip(values, [*values[1:], (OUTPUT, 0)], strict=True):
        crossing = [one for one in (*crossing, value) if last_use.get(one, 0) > graph.position[value[0]]]
        if crossing == [value] and after[0] != value[0]:
            found.append(value)
    return found


def _picture_shares(
    manifest: Manifest, graph: Graph, run: Run, leaves: Leaves, size: tuple[int, int], values: list[Value]
) -> dict[Value, float]:
    """Returns the share of a picture that each of `values` gives away. They are that picture and all that is made from it.

    Only bottlenecks and outputs are measured. Tensors that cross together may show more than each does alone,
    so they get the share of the bottleneck that they are all made from.
    """
    show = showing(run, leaves, values[0][1], manifest.preprocess)
    numbers = show(made_up_picture(0, *size), dict.fromkeys(values, torch.numel))
    bottlenecks, outputs = set(_bottlenecks(graph, values)), set(graph.outputs).intersection(values)
    layouts = find_layouts(show, size, bottlenecks | outputs)
    measured = rebuilt_shares(show, size, layouts)
    # The server runs the tail, so it gets from a value whatever a later one shows.
    later = dict.fromkeys(values, 0.0) | measured
    for value in reversed(values):
        for operand in later.keys() & graph.args[value[0]]:
            later[operand] = max(later[operand], later[value])
    shares = {values[0]: 1.0}
    for value in values[1:]:
        operands = shares.keys() & graph.args[value[0]]
        is_pooled = not manifest.nodes[value[0]].weight_bytes and all(
            one in layouts and layouts[one].channels == numbers.get(value) for one in operands
        )
        is_known = value in bottlenecks and (value in measured or is_pooled)
        shares[value] = max([later[value], *(() if is_known else map(shares.__getitem__, operands))])
    return shares
