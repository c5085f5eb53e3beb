"""Runs the head on the user's own model, with forward hooks that take the tensors which cross the cut."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from dag.bundle.calls import Arguments
from dag.bundle.manifest import ModuleCall, Signature, When
from dag.bundle.reader import Bundle
from dag.graph.cuts import Cut
from dag.graph.fields import only_fields
from dag.graph.nodes import INPUT, Value
from dag.graph.structure import tensors_in
from dag.pytorch.modules import device_of, evaluating, submodules, watching
from dag.pytorch.paused import Pause


def hidden_values(bundle: Bundle, cut: Cut) -> list[Value]:
    """Returns the values that a cut needs and no hook can see, because they stay inside a module's forward."""
    return [] if cut.local else [v for v in cut.head_values if v[0] != INPUT and bundle.info(v).site is None]


class Hooked:
    """The user's model. Hooks exist only during a call, and answer only to the thread that made it."""

    def __init__(self, model: nn.Module, signature: Signature) -> None:
        self.model, self._signature = model, signature
        self.device = device_of(model)
        self._by_path = submodules(model)

    def forward(self, arguments: Arguments, paths: Iterable[str] = (), watcher: Any = None) -> Any:
        """Runs the model, and calls `watcher` as each of the modules at `paths` begins and ends."""
        watched = [(path, self._by_path[path]) for path in paths]
        with evaluating(self.model, self._signature.autocast, self.device.type), watching(watched, watcher):
            return only_fields(self.model(*arguments[0], **arguments[1]), self._signature.outputs)

    def moments(self, arguments: Arguments) -> tuple[Any, dict[tuple[str, int, When], int]]:
        """Runs the model, and returns its answer and the order in which its modules began and ended, counted from 1."""
        order: dict[tuple[str, int, When], int] = {}

        def note(call: ModuleCall, when: When, _: Any) -> None:
            order[(*call, when)] = len(order) + 1

        try:
            return self.forward(arguments, self._by_path, note), order
        # The hooks may be the cause, since they turn some of torch's fused paths off.
        except (RuntimeError, AssertionError):
            return self.forward(arguments), {}

    def run(self, bundle: Bundle, cut: Cut, arguments: Arguments, leaves: Sequence[Any], pause: Pause) -> Any:
        """Runs the model and returns its answer. On the way it calls `pause`, as soon as it has all of the head's values."""
        sites: dict[tuple[ModuleCall, When], list[tuple[int, Value]]] = {}
        for value in cut.head_values:
            if value[0] != INPUT and (site := bundle.info(value).site):
                sites.setdefault(((site[0], site[1]), site[2]), []).append((site[3], value))
        # Copies, because a later in-place operation may overwrite what was seen.
        inputs = ((value, leaves[value[1]]) for value in cut.head_values if value[0] == INPUT)
        values = {value: leaf.clone() if sites else leaf for value, leaf in inputs}

        def take(call: ModuleCall, when: When, seen: Any) -> None:
            if picks := sites.pop((call, when), None):
                tensors: list[torch.Tensor] = list(tensors_in(seen))
                for index, value in picks:
                    values[value] = tensors[index].clone() if sites else tensors[index]
                if not sites:
                    pause(values)

        if not sites:
            pause(values)
        return self.forward(arguments, {call[0] for call, _ in sites}, take)
