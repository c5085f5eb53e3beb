"""Keeps the differences between captured and replayed models in one place."""

from __future__ import annotations

from typing import Any

from dag.bundle.calls import Arguments, bind, by_parameter, unbind
from dag.bundle.manifest import Manifest, ModuleCall, When
from dag.graph.cuts import cut_names
from dag.graph.nodes import INPUT, OUTPUT, Graph
from dag.graph.structure import flatten
from shared.errors import BadInput


class Kind:
    """Does whatever differs between a captured and a replayed bundle, so that callers need not ask which it is.

    A captured model is a graph of layers, which any engine can run. A replayed one is the model's own code.
    """

    def __init__(self, manifest: Manifest, graph: Graph) -> None:
        self._manifest, self._graph, self._replay = manifest, graph, manifest.replay
        self.has_layers = manifest.replay is None
        self.serve_flags = "" if self.has_layers else " --trust-code"

    def leaves_of(self, arguments: Arguments) -> list[Any]:
        """Returns a call's tensors, or raises BadInput. A replayed model's own code decides what it accepts."""
        if self.has_layers:
            return bind(self._manifest, *arguments)
        if leaves := flatten(arguments, arrays=True)[0]:
            return leaves
        raise BadInput("The call holds no tensor. Pass the model's inputs as tensors or arrays.")

    def arguments_of(self, given: Arguments, leaves: list[Any]) -> Arguments:
        """Returns the call to make of the user's own model. A captured one gets the example's keywords."""
        if self._replay:
            return given
        signature = self._manifest.signature
        named = by_parameter(signature, *given)
        is_same = named.keys() == set(signature.arguments["keys"]) and all(
            named.get(name, 0) is not None for name in signature.neutrals
        )
        return given if is_same else unbind(signature, leaves)

    def notice(self, name: str) -> str | None:
        """Returns the warning that `prepare` gives for a replayed model."""
        if not self._replay:
            return None
        return (
            f"{name} cannot be captured: {self._replay.reason.rstrip('.')}. It is split by replay, at "
            f"{len(cut_names(self._graph))} verified cuts: serve it with --trust-code, and give the device the model."
        )

    def cuts_for(self, engine: str | None) -> list[str] | None:
        """Returns the only cuts at which a device's engine can stop, or None if it can stop at any."""
        if self._replay:
            return cut_names(self._graph) if engine in (None, "hooks") else [INPUT]
        if engine != "hooks":
            return None
        # Hooks can stop wherever they see every tensor that the head must hand over.
        graph, names, hidden_until = self._graph, [INPUT], 0
        for layer in graph.layers[:-1]:
            for index, info in enumerate(self._manifest.nodes[layer].outputs):
                if info.site is None and (layer, index) in graph.consumers:
                    hidden_until = max(hidden_until, graph.position[graph.consumers[layer, index][-1]])
            if hidden_until <= graph.position[layer]:
                names.append(layer)
        return [*names, OUTPUT]

    def layer_ends(self) -> dict[tuple[ModuleCall, When], str]:
        """Maps moments of the model's own forward pass to the layers that end there."""
        if self._replay:
            return {(cut.call, "out"): name for name, cut in self._replay.cuts.items() if name != INPUT}
        nodes = self._manifest.nodes
        sites = ((layer, info.site) for layer in self._graph.layers for info in nodes[layer].outputs)
        return {((site[0], site[1]), site[2]): layer for layer, site in sites if site}
