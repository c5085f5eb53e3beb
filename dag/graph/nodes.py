"""The layers of a model and the values that flow between them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

INPUT = "input"
OUTPUT = "output"

Value = tuple[str, int]  # a node, and which of its outputs


class Graph:
    """Nodes in a stored order: `input` first, `output` last, and every producer before its consumers.

    A node that does not descend from `input` is *constant*: it depends on weights and sizes alone, so
    whichever side needs it computes it, and it never crosses a cut.
    """

    def __init__(self, args: Mapping[str, Sequence[Value]], aliases: Mapping[str, str] | None = None) -> None:
        self.args = {node: tuple(values) for node, values in args.items()}
        self.aliases = dict(aliases or {})  # a block or a vanished layer, and the layer that ends it
        self.position = {node: index for index, node in enumerate(self.args)}
        self.consumers: dict[Value, list[str]] = {}
        varying = {INPUT}
        for node, values in self.args.items():
            for value in dict.fromkeys(values):
                if self.position.get(value[0], len(self.args)) >= self.position[node]:
                    raise ValueError(f"{node!r} comes before {value[0]!r}, which feeds it")
                self.consumers.setdefault(value, []).append(node)
                if value[0] in varying:
                    varying.add(node)
        if self.position.get(INPUT) != 0 or self.position.get(OUTPUT) != len(self.args) - 1:
            raise ValueError(f"a graph runs from {INPUT!r} to {OUTPUT!r}")
        self.constant = frozenset(self.args.keys() - varying - {OUTPUT})
        self.layers = [node for node in self.args if node in varying and node not in (INPUT, OUTPUT)]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.args[OUTPUT]

    @cached_property
    def values(self) -> list[Value]:
        """The values that can cross a cut, in the order in which they are sent."""
        used = (value for value in self.consumers if value[0] not in self.constant)
        return sorted(used, key=lambda value: (self.position[value[0]], value[1]))

    def predecessors(self, node: str) -> list[str]:
        return sorted({value[0] for value in self.args[node]}, key=self.position.__getitem__)

    def between(self, given: Collection[Value], wanted: Iterable[Value]) -> list[str]:
        """Returns the nodes that must run to get `wanted` from `given`, in order."""
        have, needed = set(given), set()
        pending = list(wanted)
        while pending:
            value = pending.pop()
            if value not in have and value[0] not in needed:
                needed.add(value[0])
                pending += self.args[value[0]]
        return sorted(needed, key=self.position.__getitem__)

    def charged_to(self, amounts: Mapping[str, float]) -> dict[str, float]:
        """Returns the amount for each layer, with each constant node's added to the first layer that needs it."""
        totals = {layer: amounts[layer] for layer in self.layers if layer in amounts}
        counted: set[str] = set()
        for layer in totals:
            pending = [layer]
            while pending:
                for node, _ in self.args[pending.pop()]:
                    if node in self.constant and node not in counted:
                        counted.add(node)
                        totals[layer] += amounts.get(node, 0)
                        pending.append(node)
        return totals
