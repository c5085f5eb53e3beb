"""What differs between a captured model and a replayed one, for code that should not ask which it has."""

from __future__ import annotations

from typing import Any

from dag.bundle.calls import Arguments, bind, by_parameter, unbind
from dag.bundle.manifest import Manifest, ModuleCall, Replay, When
from dag.graph.cuts import cut_names
from dag.graph.nodes import INPUT, OUTPUT, Graph
from dag.graph.structure import flatten
from shared.errors import BadInput


class Captured:
    """A graph of layers, which any engine can run."""

    has_layers = True
    serve_flags = ""

    def __init__(self, manifest: Manifest, graph: Graph) -> None:
        self._manifest, self._graph = manifest, graph

    def leaves_of(self, arguments: Arguments) -> list[Any]:
        """The tensors of a call, if the model can be split on it."""
        return bind(self._manifest, *arguments)

    def arguments_of(self, given: Arguments, leaves: list[Any]) -> Arguments:
        """The call that the user's own model gets."""
        signature = self._manifest.signature
        named = by_parameter(signature, *given)
        is_same = named.keys() == set(signature.arguments["keys"]) and all(
            named.get(name, 0) is not None for name in signature.neutrals
        )
        return given if is_same else unbind(signature, leaves)

    def notice(self, name: str) -> str | None:
        """What whoever prepared the model must know."""
        return None

    def cuts_for(self, engine: str | None) -> list[str] | None:
        """The only cuts at which a device's engine can stop, or None if it can stop at any.

        Hooks can stop wherever they see every tensor that the head must hand over.
        """
        if engine != "hooks":
            return None
        graph, names, hidden_until = self._graph, [INPUT], 0
        for layer in graph.layers[:-1]:
            for index, info in enumerate(self._manifest.nodes[layer].outputs):
                if info.site is None and (layer, index) in graph.consumers:
                    hidden_until = max(hidden_until, graph.position[graph.consumers[layer, index][-1]])
            if hidden_until <= graph.position[layer]:
                names.append(layer)
        return [*names, OUTPUT]

    def layer_ends(self) -> dict[tuple[ModuleCall, When], str]:
        """The moments in the model's own forward pass at which a layer has just ended."""
        sites = (
            (layer, info.site) for layer in self._graph.layers for info in self._manifest.nodes[layer].outputs
        )
        return {((site[0], site[1]), site[2]): layer for layer, site in sites if site}


class Replayed:
    """The model's own code, cut between its modules."""

    has_layers = False
    serve_flags = " --trust-code"

    def __init__(self, replay: Replay, graph: Graph) -> None:
        self._replay, self._cuts = replay, cut_names(graph)

    def leaves_of(self, arguments: Arguments) -> list[Any]:
        """The model's own code runs at both ends, so it decides what it accepts."""
        if leaves := flatten(arguments, arrays=True)[0]:
            return leaves
        raise BadInput("The call holds no tensor.")

    def arguments_of(self, given: Arguments, leaves: list[Any]) -> Arguments:
        return given

    def notice(self, name: str) -> str | None:
        return (
            f"{name} cannot be captured: {self._replay.reason.rstrip('.')}. It is split by replay, at "
            f"{len(self._cuts)} verified cuts: serve it with --trust-code, and give the device the model."
        )

    def cuts_for(self, engine: str | None) -> list[str] | None:
        return self._cuts if engine in (None, "hooks") else [INPUT]

    def layer_ends(self) -> dict[tuple[ModuleCall, When], str]:
        return {(cut.call, "out"): name for name, cut in self._replay.cuts.items() if name != INPUT}


def kind_of(manifest: Manifest, graph: Graph) -> Captured | Replayed:
    return Replayed(manifest.replay, graph) if manifest.replay else Captured(manifest, graph)
