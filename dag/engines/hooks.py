"""Running the head on the user's own model, with forward hooks that take the crossing tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from dag.bundle.calls import Arguments
from dag.bundle.manifest import Call
from dag.bundle.reader import Bundle
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, OUTPUT, Value
from dag.graph.structure import tensors_in
from dag.pytorch.modules import Stop, When, device_of, evaluating, submodules, watching


def hookable_cuts(bundle: Bundle) -> list[str]:
    """The prefix cuts at which a hook sees every tensor that the head must hand over."""
    graph = bundle.graph
    names, hidden_until = [INPUT], 0
    for layer in graph.layers[:-1]:
        for index, info in enumerate(bundle.manifest.nodes[layer].outputs):
            if info.site is None and (layer, index) in graph.consumers:
                hidden_until = max(hidden_until, graph.position[graph.consumers[layer, index][-1]])
        if hidden_until <= graph.position[layer]:
            names.append(layer)
    return [*names, OUTPUT]


def hidden_values(bundle: Bundle, cut: Cut) -> list[Value]:
    return [] if cut.local else [v for v in cut.head_values if v[0] != INPUT and bundle.info(v).site is None]


class Hooked:
    """The user's model. Hooks exist only during a call, and answer only to the thread that made it."""

    def __init__(self, bundle: Bundle, model: nn.Module) -> None:
        self.bundle, self.model = bundle, model
        self.device = device_of(model)
        self._modules = submodules(model)

    def forward(self, arguments: Arguments, paths: Iterable[str] = (), watcher: Any = None) -> Any:
        """The model's own answer, unless `watcher` raises Stop."""
        watched = [(path, self._modules[path]) for path in paths]
        with (
            evaluating(self.model, self.bundle.manifest.signature.autocast, self.device.type),
            watching(watched, watcher),
        ):
            return self.model(*arguments[0], **arguments[1])

    def run(
        self,
        cut: Cut,
        arguments: Arguments,
        leaves: Sequence[Any],
        finish: Callable[[dict[Value, Any]], bool],
    ) -> Any:
        """Give the head's values to `finish`. If it declines, the pass runs on and its result is returned."""
        sites: dict[tuple[Call, When], list[tuple[int, Value]]] = {}
        for value in cut.head_values:
            if value[0] != INPUT and (site := self.bundle.info(value).site):
                sites.setdefault(((site[0], site[1]), site[2]), []).append((site[3], value))
        inputs = {value: leaves[value[1]] for value in cut.head_values if value[0] == INPUT}
        if not sites:
            return None if finish(inputs) else self.forward(arguments)
        # Copies, because a later in-place operation may overwrite what was seen.
        values = {value: leaf.clone() for value, leaf in inputs.items()}
        paths = {call[0] for call, _ in sites}

        def take(call: Call, when: When, seen: Any) -> None:
            if picks := sites.pop((call, when), None):
                tensors: list[torch.Tensor] = list(tensors_in(seen))
                values.update(
                    (value, tensors[index].clone() if sites else tensors[index]) for index, value in picks
                )
                if not sites and finish(values):
                    raise Stop

        try:
            return self.forward(arguments, paths, take)
        except Stop:
            return None
