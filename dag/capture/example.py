"""The example call of a model, which runs the model on other tensors so that a capture can be checked."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn

from dag.bundle.calls import Arguments, by_parameter, unbind
from dag.bundle.manifest import ModuleCall, Signature, When
from dag.devices import current_autocast
from dag.graph.fields import only_fields
from dag.graph.structure import flatten, unflatten
from dag.pytorch.modules import evaluating, submodules, watching
from dag.pytorch.state import preserved

Leaves = Sequence[torch.Tensor]


class Case(NamedTuple):
    """An input, and the original model's answer to it."""

    leaves: Leaves
    answer: Any


class Example:
    """One call of the user's model: its `signature`, and its tensors as `leaves`."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        signature = Signature(names=[], positional=positional, arguments=None, by_position=len(args))
        named = by_parameter(signature, args, kwargs)
        self.leaves, signature.arguments = flatten(named)
        for name, value in named.items():
            parts = [f"{name}[{index}]" for index in range(len(flatten(value)[0]))]
            signature.names += [name] if isinstance(value, torch.Tensor) else parts
        signature.autocast = current_autocast()
        self.model, self.signature = model, signature

    def arguments(self, leaves: Leaves) -> Arguments:
        """Returns the call with copies of these leaves, since a model may write to its inputs."""
        return unbind(self.signature, [leaf.clone() for leaf in leaves])

    def whole_result(self, leaves: Leaves) -> Any:
        """Runs the model in eval mode, and returns its result with every field."""
        args, kwargs = self.arguments(leaves)
        with evaluating(self.model, self.signature.autocast), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self.model(*args, **kwargs)

    def answer_in(self, whole: Any) -> Any:
        """Returns a copy of the wanted fields. The model's next call may overwrite the tensors that it returned."""
        leaves, structure = flatten(result := only_fields(whole, self.signature.outputs))
        return unflatten(structure, [leaf.clone() for leaf in leaves]) if leaves else result

    def run(self, leaves: Leaves) -> Case:
        return Case(leaves, self.answer_in(self.whole_result(leaves)))

    def try_run(self, leaves: Leaves) -> Case | None:
        """Runs the model, and returns None if it refuses this input."""
        try:
            return self.run(leaves)
        except Exception:
            return None

    def try_watched(
        self, leaves: Leaves, note: Callable[[Any], Any]
    ) -> tuple[Case | None, dict[tuple[ModuleCall, When], Any]]:
        """Runs the model as `try_run` does, and also returns the `note` of each module call's arguments and result."""
        notes, modules = {}, submodules(self.model).items()
        with watching(modules, lambda call, when, seen: notes.update({(call, when): note(seen)})):
            if case := self.try_run(leaves):
                return case, notes
        return self.try_run(leaves), {}  # it may have been the hooks that failed

    def undoing(self) -> AbstractContextManager[None]:
        """Returns a context at whose end the model forgets whatever its calls made it remember."""
        return preserved(self.model, parameters=False)
