"""What every way of running a head provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dag.bundle.calls import Arguments, as_example_takes, bind, current_autocast, unbind
from dag.bundle.reader import Bundle
from dag.graph.cuts import Cut
from dag.graph.nodes import Value
from dag.graph.structure import Structure, unflatten
from shared.errors import BadInput
from shared.messages import Profile

# Sends the crossing values, and for replay a trace. Returns the server's values and their structure,
# or None if the device must finish by itself.
Ask = Callable[[Sequence[Any], list[Any] | None], tuple[list[Any], Structure] | None]


@dataclass(frozen=True)
class Call:
    arguments: Arguments
    leaves: list[torch.Tensor]

    @property
    def shapes(self) -> list[list[int]]:
        return [list(leaf.shape) for leaf in self.leaves]


class Runner(ABC):
    engine: str
    frugal = False  # whether loading one cut drops the others
    can_finish = True  # whether it can run a whole model, given the memory

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        self.bundle, self.device = bundle, device
        self._example_bytes = max(sum(bundle.info(value).size_bytes for value in bundle.inputs), 1)

    @property
    def cuts(self) -> list[str]:
        return self.bundle.cuts

    def check(self, cut: Cut) -> None:  # noqa: B027
        """Raise if this runner cannot stop at `cut`."""

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        leaves = bind(self.bundle.manifest, args, kwargs)
        self._check_autocast(leaves)
        return Call((tuple(args), dict(kwargs)), leaves)

    def as_taken(self, args: Sequence[torch.Tensor], kwargs: Mapping[str, torch.Tensor]) -> Arguments:
        """Tensors that were read from a file, as the model takes them."""
        placed = (
            [leaf.to(self.device) for leaf in args],
            {name: leaf.to(self.device) for name, leaf in kwargs.items()},
        )
        return as_example_takes(self.bundle.manifest, *placed)

    def _check_autocast(self, leaves: Sequence[torch.Tensor]) -> None:
        """On this runner's device, and on that of the inputs, where the model itself would have run."""
        kinds = {self.device.type, "cpu"} if leaves[0].is_cpu else {self.device.type}
        for wanted in set(map(current_autocast, kinds)) - {None, self.bundle.manifest.signature.autocast}:
            raise BadInput(
                f"The call is under {wanted} autocast, but every layer from 'input' on was captured without it. "
                "Call it outside autocast, or run prepare under the same autocast."
            )

    def example(self) -> Call:
        leaves = [leaf.to(self.device) for leaf in self.bundle.example()]
        return Call(unbind(self.bundle.manifest.signature, leaves), leaves)

    def size_factor(self, call: Call) -> float:
        """Costs are measured on the example, and taken to grow in step with the input."""
        return max(sum(leaf.numel() * leaf.element_size() for leaf in call.leaves), 1) / self._example_bytes

    def is_loaded(self, cut: Cut) -> bool:
        return True

    def load(self, cut: Cut, with_tail: bool) -> None:  # noqa: B027
        """Do whatever is slow about a first run at `cut`. Calls at other cuts may go on meanwhile."""

    @abstractmethod
    def run(self, cut: Cut, call: Call, ask: Ask) -> Any:
        """The model's answer."""

    @abstractmethod
    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        """Measure at least the layers of `head`."""

    def _assemble(self, values: Mapping[Value, Any], call: Call) -> Any:
        """The result, on the device that the inputs came from."""
        home = call.leaves[0].device
        leaves = (values[value] for value in self.bundle.graph.outputs)
        placed = [leaf.to(home) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return unflatten(self.bundle.manifest.signature.result, placed)
