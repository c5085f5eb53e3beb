"""Reads and writes the `dag` file, which has a line for each node: `name successor successor ...`."""

from __future__ import annotations

import heapq
import re
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote, unquote

from dag.graph.nodes import INPUT, OUTPUT, Graph
from shared.errors import BadInput, suggest
from shared.text import read_text


@dataclass
class DagFile:
    path: Path
    predecessors: dict[str, list[str]] = field(default_factory=dict)  # each in the order of their lines
    successors: dict[str, list[str]] = field(default_factory=dict)
    line_of: dict[str, int] = field(default_factory=dict)

    def graph(self) -> Graph:
        """Returns the graph in which each node has one output. A node with no successor is an output of the model."""
        ends = [node for node, after in self.successors.items() if not after and node != OUTPUT]
        feeds = {**self.predecessors, OUTPUT: self.predecessors.get(OUTPUT, []) + ends}
        order = [*(node for node in self.predecessors if node != OUTPUT), OUTPUT]
        return Graph({node: [(before, 0) for before in feeds[node]] for node in order})

    def check_connected(self) -> None:
        """Refuses a node that nothing feeds. That is a slip in a hand-written file, though a constant in a bundle's."""
        for node, before in self.predecessors.items():
            if not before and node != INPUT:
                raise BadInput(
                    f"{self.path}, line {self.line_of[node]}: nothing feeds {node[:80]!r}. "
                    "Add it to the line of the layer before it, or remove this line."
                )


def is_flatten(node: str) -> bool:
    """Whether a node is named like a flatten. pytorchtool saves only modules, so such a node has no file or costs."""
    return bool(re.fullmatch(r"(.*\.)?flatten_?\d*", node))


def escape(name: str) -> str:
    return re.sub(r"[^\w.@-]", lambda odd: quote(odd[0], safe=""), name)


def format_dag(graph: Graph) -> str:
    successors: dict[str, list[str]] = {node: [] for node in graph.args}
    for node in graph.args:
        for before in graph.predecessors(node):
            successors[before].append(node)
    return "".join(" ".join(map(escape, [node, *after])) + "\n" for node, after in successors.items())


def read_dag(path: Path) -> DagFile:
    return parse_dag(read_text(path, "DAG file"), path)


def parse_dag(text: str, path: Path) -> DagFile:
    """Parses a `dag` file. Nodes keep the order of their lines, as far as their edges allow."""
    dag = DagFile(path)
    edges: list[tuple[str, str, int]] = []
    for number, (node, *successors) in _node_lines(text, path):
        known = dag.successors.setdefault(node, [])
        new = [after for after in successors if after not in known]  # a repeated line adds no second edge
        known += new
        dag.line_of.setdefault(node, number)
        edges += [(node, after, number) for after in new]
    dag.predecessors = _ordered_predecessors(dag, edges)
    return dag


def _node_lines(text: str, path: Path) -> list[tuple[int, list[str]]]:
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        words = re.findall(r"[^\s,;\"]+", line.partition("#")[0])
        if names := [unquote(word) for word in words if word != "->"]:
            lines.append((number, names))
    starts = [(names[0] != INPUT, at) for at, (_, names) in enumerate(lines) if names[0].lower() == INPUT]
    if not starts:
        raise BadInput(f"{path} has no line that starts with '{INPUT}'. Add one: {INPUT} FIRST_LAYER.")
    start = min(starts)[1]
    lines[start][1][0] = INPUT
    # A line above `input` is a title, unless another line leads to it.
    fed = {after for _, names in lines for after in names[1:] if after != names[0]}
    return [line for at, line in enumerate(lines) if at >= start or line[1][0] in fed]


def _ordered_predecessors(dag: DagFile, edges: list[tuple[str, str, int]]) -> dict[str, list[str]]:
    predecessors: dict[str, list[str]] = {node: [] for node in dag.line_of}
    for before, after, number in edges:
        if after not in dag.line_of:
            raise BadInput(
                f"{dag.path}, line {number}: unknown node {after!r}. Every node needs a line of its own, "
                f"and the output stands alone on one. {suggest(after, dag.line_of)}"
            )
        predecessors[after].append(before)
    sorter = TopologicalSorter(predecessors)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = error.args[1]
        steps = set(pairwise(cycle))
        number = max(line for before, after, line in edges if (before, after) in steps)
        names = " -> ".join([*cycle[:-1][:12], cycle[0]])
        raise BadInput(
            f"{dag.path}, line {number}: this closes a cycle, {names}. Remove one of its edges."
        ) from None
    if predecessors[INPUT] or dag.successors.get(OUTPUT):
        raise BadInput(f"{dag.path}: nothing may feed '{INPUT}' or follow '{OUTPUT}'. Remove that edge.")
    ordered, ready = {}, list[tuple[bool, int, str]]()
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, (node != INPUT, dag.line_of[node], node))
        *_, node = heapq.heappop(ready)
        ordered[node] = predecessors[node]
        sorter.done(node)
    return ordered
