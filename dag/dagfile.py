"""The `dag` file: a line per node, `name successor successor ...`. A name alone is an output."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

import networkx as nx

from dag.graph import INPUT, OUTPUT, Graph
from shared.errors import BadInput, one_line, suggest

MAX_DAG_BYTES = 32 * 2**20


@dataclass
class DagFile:
    path: Path
    predecessors: dict[str, list[str]] = field(default_factory=dict)  # each in the order of their lines
    successors: dict[str, list[str]] = field(default_factory=dict)
    line_of: dict[str, int] = field(default_factory=dict)

    def graph(self) -> Graph:
        """The graph in which each node has one output, as in a hand-written file."""
        ends = [node for node, after in self.successors.items() if not after and node != OUTPUT]
        feeds = {**self.predecessors, OUTPUT: self.predecessors.get(OUTPUT, []) + ends}
        order = [*(node for node in self.predecessors if node != OUTPUT), OUTPUT]
        return Graph({node: [(before, 0) for before in feeds[node]] for node in order})


def _escape(name: str) -> str:
    return re.sub(r"[^\w.@-]", lambda odd: quote(odd[0], safe=""), name)


def format_dag(graph: Graph) -> str:
    successors: dict[str, list[str]] = {node: [] for node in graph.args}
    for node in graph.args:
        for before in graph.predecessors(node):
            successors[before].append(node)
    return "".join(" ".join(map(_escape, [node, *after])) + "\n" for node, after in successors.items())


def read_dag(path: Path) -> DagFile:
    """Nodes come back in the order of their lines, as far as their edges allow."""
    try:
        if path.stat().st_size > MAX_DAG_BYTES:
            raise BadInput(f"{path} is over {MAX_DAG_BYTES >> 20} MiB, which is too large for a DAG file.")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise BadInput(f"Cannot read {path} as UTF-8 text: {one_line(error)}.") from error
    dag = DagFile(path)
    edges: list[tuple[str, str, int]] = []
    for number, line in enumerate(text.splitlines(), 1):
        words = re.findall(r"[^\s,;\"]+", line.partition("#")[0])
        names = [unquote(word) for word in words if word != "->"]
        if not dag.line_of:  # a title may stand above the first node
            if not names or names[0].lower() != INPUT:
                continue
            names[0] = INPUT
        if names:
            dag.line_of.setdefault(names[0], number)
            dag.successors.setdefault(names[0], []).extend(names[1:])
            edges += [(names[0], after, number) for after in names[1:]]
    if not dag.line_of:
        raise BadInput(f"{path} has no line that starts with '{INPUT}', which must be its first node.")
    dag.predecessors = _ordered_predecessors(dag, edges)
    return dag


def _ordered_predecessors(dag: DagFile, edges: list[tuple[str, str, int]]) -> dict[str, list[str]]:
    network = nx.DiGraph()
    network.add_nodes_from(dag.line_of)
    predecessors: dict[str, list[str]] = {node: [] for node in dag.line_of}
    for before, after, number in edges:
        if after not in dag.line_of:
            raise BadInput(
                f"{dag.path}, line {number}: unknown node {after!r}. Every node needs a line of its own, "
                f"and the output stands alone on one. {suggest(after, dag.line_of)}"
            )
        network.add_edge(before, after, line=number)
        predecessors[after].append(before)
    if not nx.is_directed_acyclic_graph(network):
        cycle = nx.find_cycle(network)
        number = max(network.edges[edge]["line"] for edge in cycle)
        names = " -> ".join([*(edge[0] for edge in cycle[:12]), cycle[0][0]])
        raise BadInput(f"{dag.path}, line {number}: this closes a cycle, {names}.")
    if predecessors[INPUT] or dag.successors.get(OUTPUT):
        raise BadInput(f"{dag.path}: nothing may feed '{INPUT}' or follow '{OUTPUT}'.")
    order = nx.lexicographical_topological_sort(network, key=dag.line_of.__getitem__)
    return {node: predecessors[node] for node in order}
