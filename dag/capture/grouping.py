"""Groups a traced graph's operators into named layers."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from dag.bundle.manifest import ModuleCall, Site
from dag.capture.export import ROOT, Traced
from dag.capture.symbols import SYMBOLIC
from dag.graph.nodes import INPUT, OUTPUT
from dag.pytorch import private
from shared.errors import CaptureError

# In a functional graph a copy is the same value. Strides are never relied on, so they may differ.
_COPIES = ("clone", "alias", "detach", "lift_fresh_copy", "contiguous", "detach_copy", "alias_copy")


@dataclass(eq=False)
class Group:
    """The operators that make up one layer."""

    name: str
    call: ModuleCall  # of the module that its operators belong to
    closed: bool  # that module is not opened, so this is all of the call
    varying: bool = False  # depends on the input's values
    nodes: list[fx.Node] = field(default_factory=list)


def op_name(node: fx.Node) -> str:
    packet = getattr(node.target, "overloadpacket", node.target)
    return getattr(packet, "__name__", str(packet))


class Grouping:
    """The layers of a traced graph, in order, and the names by which blocks and vanished layers are known."""

    def __init__(self, traced: Traced, model: nn.Module, depth: int, closed: Collection[str]) -> None:
        self.traced = traced
        self.groups: list[Group] = []
        self.group_of: dict[fx.Node, Group] = {}
        self.varying = set(traced.inputs)
        self.sites: dict[fx.Node, Site] = {}
        self.aliases: dict[str, str] = {}
        self._model, self._depth, self._closed = model, depth, closed
        self._repeats = Counter[str]()
        self._module_paths = {call[0] for call, _ in traced.marks.values()}
        self._calls: list[ModuleCall] = [("", 0)]
        self._taken = {INPUT, OUTPUT}
        self._source: dict[fx.Node, fx.Node] = {}
        for node in traced.program.graph.nodes:
            if _is_copy(node):
                self._source[node] = self.source(node.args[0])
        self._group(self._live_nodes())

    def source(self, node: Any) -> Any:
        """Returns the node that `node` is a copy of, or else `node` itself."""
        return self._source.get(node, node)

    def is_size(self, node: fx.Node) -> bool:
        """Whether a node follows from the inputs' shapes alone."""
        value = node.meta.get("val")
        return isinstance(value, (*SYMBOLIC, int, float)) and self.traced.symbols.of(value) is not None

    def operands(self, node: fx.Node) -> Iterator[fx.Node]:
        """Yields the nodes whose values `node` reads. Sizes are left out, and copies are replaced by their sources."""
        if not self.is_size(node):
            yield from (self.source(operand) for operand in node.all_input_nodes if not self.is_size(operand))

    def _live_nodes(self) -> set[fx.Node]:
        live: set[fx.Node] = set()
        pending = [self.source(node) for node in self.traced.outputs]
        while pending:
            node = pending.pop()
            if not isinstance(node, fx.Node):
                raise CaptureError("an output became a constant while tracing")
            if node not in live:
                live.add(node)
                pending += self.operands(node)
        return live

    def _group(self, live: set[fx.Node]) -> None:
        returned = {self.source(node) for node in self.traced.outputs}
        last_varying = INPUT
        ends: dict[str, str] = {}
        for node in self.traced.program.graph.nodes:
            if node in self.traced.marks:
                (path, count), when = self.traced.marks[node]
                for index, seen in enumerate(node.args[0][:-1]):
                    self.sites.setdefault(self.source(seen), (path, count, when, index))
                if when == "in":
                    self._calls.append((path, count))
                else:
                    del self._calls[self._calls.index((path, count)) :]
                    ends[f"{path}@{count}" if count else path] = last_varying
            is_weight = node.op == "placeholder" and node not in returned
            if node not in live or node in self.varying or is_weight:
                continue
            if node.op == "get_attr":
                raise CaptureError("it uses torch.cond, a loop or another operator that holds a sub-graph")
            if any(operand in self.varying for operand in self.operands(node)):
                self.varying.add(node)
            group = self._group_for(node)
            group.nodes.append(node)
            group.varying |= any(
                o in self.traced.inputs or (o in self.group_of and self.group_of[o].varying)
                for o in self.operands(node)
            )
            self.group_of[node] = group
            if group.varying and group is self.groups[-1]:
                last_varying = group.name
        # A container that is never called, such as a ModuleList, ends with its last child.
        blocks = {name.rsplit(".", up + 1)[0]: ends[name] for name in ends for up in range(name.count("."))}
        self.aliases = {name: end for name, end in (blocks | ends).items() if name not in self._taken}

    def _group_for(self, node: fx.Node) -> Group:
        operands = list(self.operands(node))
        if node.target is operator.getitem and operands:
            return self.group_of[operands[0]]
        call, closed = self._owner()
        owner = call[0]
        last = self.groups[-1] if self.groups else None
        if last and last.call == call:
            varying = node in self.varying
            reshapes_last = getattr(node.target, "is_view", False) and self.group_of.get(operands[0]) is last
            if closed or (not varying and not last.varying) or (reshapes_last and varying):
                return last
        operation = "constant" if node.op == "placeholder" else _as_written(node)
        base = (owner or ROOT) if closed else f"{owner}.{operation}".lstrip(".")
        if not closed and base in self._module_paths:
            base += "_op"
        self.groups.append(Group(self._unique(base), call, closed))
        return self.groups[-1]

    def _owner(self) -> tuple[ModuleCall, bool]:
        """Returns the outermost closed call under way, or else the innermost call, and whether that is closed."""
        for call in self._calls:
            if self._is_closed(call[0]):
                return call, True
        return self._calls[-1], False

    def _is_closed(self, path: str) -> bool:
        """Whether a module stays one layer: it is listed as closed, lies at the full depth, or has no children."""
        levels = path.count(".") + 1 if path else 0
        if path in self._closed or 0 <= self._depth <= levels:
            return True
        children = private.own_modules(self._model.get_submodule(path))
        return bool(path) and children.keys() <= {"parametrizations"}

    def _unique(self, base: str) -> str:
        """Returns the first free name among `base`, `base@1` and so on, and takes it."""
        name = base
        while name in self._taken:
            self._repeats[base] += 1
            name = f"{base}@{self._repeats[base]}"
        self._taken.add(name)
        return name


def _as_written(node: fx.Node) -> str:
    """Returns the operator's name in the model's code. Functionalisation turns `flatten` into `view`, for one."""
    origins = [origin.target.split(".") for origin in node.meta.get("from_node", ())]
    return next((parts[1] for parts in origins if parts[0] == "aten"), op_name(node)).strip("_")


def _is_copy(node: fx.Node) -> bool:
    if not private.is_operator(node.target):
        return False
    name = op_name(node)
    if name in ("_to_copy", "to"):
        return node.meta["val"].dtype == node.args[0].meta["val"].dtype  # type: ignore[union-attr]
    return name in _COPIES or (name.endswith("dropout") and node.args[2:3] == (False,))
