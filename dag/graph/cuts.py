"""Cuts of a graph: which layers run on the device, what each cut is called, and which values cross it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from dag.graph.nodes import INPUT, OUTPUT, Graph, Value
from shared.errors import UnknownCut, suggest

_WANTED_CUTS = 8


@dataclass(frozen=True)
class Cut:
    """One way to divide a model's layers between the device and the server."""

    name: str
    key: str  # the canonical name: equal cuts have equal keys
    device: frozenset[str]  # closed under predecessors; holds `input`, and no constant node
    crossing: tuple[Value, ...]  # made on the device, used on the server
    kept: tuple[Value, ...]  # the model's outputs that the device makes itself
    returned: tuple[Value, ...]  # the model's other outputs

    @property
    def local(self) -> bool:
        """Whether the device makes every output, so that the server is not asked."""
        return not self.returned

    @property
    def head_values(self) -> tuple[Value, ...]:
        """The values that the device must compute: those that cross, and then the outputs that it keeps."""
        return tuple(dict.fromkeys(self.crossing + self.kept))


def cut_names(graph: Graph) -> list[str]:
    """Returns the cut after each layer in the stored order, starting with `input`. The last is called `output`."""
    return [INPUT, *graph.layers[:-1], OUTPUT]


def block_cuts(graph: Graph) -> list[str]:
    """Returns both end cuts and the ends of the outermost blocks, which are opened until there are enough cuts."""
    inner = set(graph.layers[:-1])
    names = [*graph.aliases, *(layer for layer in graph.layers if "@" not in layer)]
    # A layer's own name is preferred to that of a Dropout or Identity behind it.
    names.sort(key=lambda name: name not in inner)
    chosen: dict[str, str] = {}
    for depth in sorted({name.count(".") for name in names}):
        if len(chosen) + 2 >= _WANTED_CUTS:
            break
        for name in names:
            if name.count(".") == depth and (layer := graph.aliases.get(name, name)) in inner:
                chosen.setdefault(layer, name)
    return [INPUT, *(chosen[layer] for layer in graph.layers if layer in chosen), OUTPUT]


def make_cut(graph: Graph, layers: Iterable[str]) -> Cut:
    """Returns the cut that runs `layers` on the device. They must include every layer that they need."""
    device = frozenset((INPUT, *layers))
    name = _canonical_name(graph, device)
    outputs = tuple(dict.fromkeys(graph.outputs))
    if name == OUTPUT:
        return Cut(name, name, device, (), outputs, ())
    served = set(graph.layers) - device
    made = (value for value in graph.values if value[0] in device)
    crossing = tuple(value for value in made if not served.isdisjoint(graph.consumers[value]))
    kept = tuple(value for value in outputs if value[0] in device)
    returned = tuple(value for value in outputs if value[0] not in device)
    return Cut(name, name, device, crossing, kept, returned)


def _canonical_name(graph: Graph, device: Collection[str]) -> str:
    count = len(device) - 1
    if count == len(graph.layers):
        return OUTPUT
    if all(layer in device for layer in graph.layers[:count]):
        return graph.layers[count - 1] if count else INPUT
    feeding = {value[0] for layer in device for value in graph.args[layer]}
    frontier = [layer for layer in graph.layers if layer in device and layer not in feeding]
    # One name alone would mean a prefix, so `input` joins it.
    parts = frontier if len(frontier) > 1 else [INPUT, *frontier]
    return "+".join(part.replace("%", "%25").replace("+", "%2B") for part in parts)


def resolve_cut(graph: Graph, spec: str | Mapping[str, int]) -> Cut:
    """Returns the cut for a layer's or block's name, for a frontier such as `a+b`, or for a map of `layer_states`."""
    if not isinstance(spec, str):
        return _from_states(graph, spec)
    if "+" not in spec or spec in graph.args or spec in graph.aliases:
        end = graph.position[_node(graph, spec)]
        cut = make_cut(graph, (layer for layer in graph.layers if graph.position[layer] <= end))
    else:
        parts = (part.replace("%2B", "+").replace("%25", "%") for part in spec.split("+"))
        ancestors = graph.between((), [(_node(graph, part), 0) for part in parts])
        cut = make_cut(graph, (node for node in ancestors if node not in graph.constant and node != OUTPUT))
    return replace(cut, name=spec)


def _node(graph: Graph, name: str) -> str:
    if name in graph.args:
        return name
    if name in graph.aliases:
        return graph.aliases[name]
    raise UnknownCut(f"Unknown cut {name[:200]!r}. {suggest(name, [*graph.aliases, *cut_names(graph)])}")


def _from_states(graph: Graph, states: Mapping[str, int]) -> Cut:
    for name, state in states.items():
        _node(graph, name)
        if state not in (0, 1, 2):
            raise UnknownCut(f"The layer map gives {name!r} the state {state!r}; states are 0, 1 and 2.")
    on_device = [(_node(graph, name), 0) for name, state in states.items() if state < 2 and name != OUTPUT]
    device = set(graph.between((), on_device)) - graph.constant
    for name, state in states.items():
        if state == 2 and name in device and name != INPUT:
            raise UnknownCut(
                f"The layer map puts {name!r} on the server, but a layer on the device needs it. Give it 0 or 1."
            )
    # Layers that the map leaves out go to the server, unless it ships nothing.
    if not any(states.values()):
        device = set(graph.layers)
    return make_cut(graph, device - {INPUT})


def layer_states(graph: Graph, cut: Cut) -> dict[str, int]:
    """Maps each layer to 0 if it runs on the device, 1 if its output is also sent, or 2 if the server runs it."""
    shipped = {value[0] for value in cut.crossing}
    return {node: 1 if node in shipped else 0 if node in cut.device else 2 for node in (INPUT, *graph.layers)}


def block_names(graph: Graph) -> dict[str, str]:
    """Maps each layer that ends a block to the outermost such block."""
    return {layer: name for name, layer in sorted(graph.aliases.items(), key=lambda pair: -len(pair[0]))} | {
        graph.aliases.get(name, name): name for name in block_cuts(graph)
    }
