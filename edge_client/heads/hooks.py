"""Running the head on the user's own model object, with hooks. The model runs only inside the user's calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from dag.bundle.calls import Arguments
from dag.bundle.reader import Bundle
from dag.engines.hooks import Hooked, hidden_values
from dag.graph.cuts import Cut
from dag.graph.structure import flatten, tensors_in
from dag.profiling.layers import profile_model
from dag.pytorch import private
from dag.pytorch.calls import current_autocast
from dag.pytorch.compare import leaf_difference
from dag.pytorch.modules import device_of, evaluating, weights_digest
from dag.pytorch.paused import ForwardPass, Pause
from dag.pytorch.tensors import to_tensors
from edge_client.heads.base import BundleRunner, Call, Head, Runner
from edge_client.routing.plan import Plan
from shared.errors import BadInput, UnknownCut, WeightsMismatch, one_line
from shared.messages import Profile

_OTHER_HARDWARE = 100  # the example's answer may come from another processor, or from TF32


@contextmanager
def _blaming_input(call: Call) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError, AssertionError, TypeError) as error:
        shapes = [list(tensor.shape) for tensor in tensors_in(call.arguments)]
        raise BadInput(f"The model failed on the input of shapes {shapes}: {one_line(error)}") from error


class WholeModelRunner(Runner):
    """For as long as the server has never been reached, so that nothing is known of the model's cuts."""

    engine = "hooks"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(device_of(model))
        self._model = model

    def run(self, plan: Plan, call: Call, with_tail: bool) -> AbstractContextManager[Head]:
        (args, kwargs), kind = call.arguments, self.device.type
        with _blaming_input(call), evaluating(self._model, current_autocast(kind), kind):
            return nullcontext(self.ended(self.engine, self._model(*args, **kwargs)))


class HookRunner(BundleRunner):
    engine = "hooks"

    def __init__(self, bundle: Bundle, model: nn.Module) -> None:
        super().__init__(bundle, device_of(model))
        self._model = model
        self._checking = threading.Lock()
        self._check_model()

    def _versions(self) -> list[tuple[int, int]]:
        """Changes when a module or a weight is replaced, or a weight is written other than through `.data`."""
        return [(id(one), private.write_count(one)) for table in self._tables for one in table.values()]

    def _check_model(self) -> None:
        if weights_digest(self._model) != self.bundle.manifest.weights_digest:
            raise WeightsMismatch(
                f"This model's weights differ from those of the server's {self.bundle.name}. Load the same "
                "checkpoint, or prepare this model and serve that."
            )
        self._hooked = Hooked(self._model, self.bundle.manifest.signature.autocast)
        example = self.example()
        with _blaming_input(example):
            self._check_answer(self._hooked.forward(example.arguments))
        kinds = private.own_parameters, private.own_buffers, private.own_modules
        self._tables = [table for module in self._model.modules() for own in kinds if (table := own(module))]
        self._checked = self._versions()

    def _check_answer(self, answer: Any) -> None:
        """Equal weights do not prove equal code."""
        pairs = zip(to_tensors(self.bundle.example_outputs() or ()), flatten(answer)[0], strict=False)
        floats = [(a, b) for a, b in pairs if getattr(a, "is_floating_point", bool)()]
        if problem := leaf_difference([a for a, _ in floats], [b for _, b in floats], slack=_OTHER_HARDWARE):
            raise WeightsMismatch(
                f"This model has the weights of the server's {self.bundle.name} but answers its example "
                f"differently ({problem}). Prepare this model and serve that."
            )

    def check(self, cut: Cut) -> None:
        if hidden := hidden_values(self.bundle, cut):
            position = self.bundle.graph.position
            nearest = min(self.cuts, key=lambda name: abs(position[name] - position[hidden[0][0]]))
            raise UnknownCut(
                f"No hook can see the tensor from {hidden[0][0]!r}, which the cut {cut.name!r} sends. "
                f"Cut at {nearest!r}, or connect without model= to fetch the layers."
            )

    def bind(self, arguments: Arguments) -> Call:
        with self._checking:
            if self._versions() != self._checked:
                self._check_model()
        return super().bind(arguments)

    @contextmanager
    def run(self, plan: Plan, call: Call, with_tail: bool) -> Iterator[Head]:
        if plan.redo and plan.device_engine:  # the model may write to its input, which a redo needs as it was
            call = self._call_of([leaf.clone() for leaf in call.leaves])

        def forward(pause: Pause) -> Any:
            with _blaming_input(call):
                return (
                    self._hooked.forward(call.arguments)
                    if plan.cut.local
                    else self._forward(plan.cut, call, pause)
                )

        with ForwardPass(forward) as running:
            if running.paused:
                yield self._paused_at(plan.cut, call, running.value, running.finish)
            else:
                yield self.ended(self.engine, running.value)

    def _forward(self, cut: Cut, call: Call, pause: Pause) -> Any:
        return self._hooked.run(self.bundle, cut, call.arguments, call.leaves, pause)

    def _paused_at(self, cut: Cut, call: Call, seen: Any, finish: Callable[[], Any]) -> Head:
        return self._head(self.engine, cut, call, seen, finish)

    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        return profile_model(self.bundle, self._hooked, edge, self.engine, repeats)
