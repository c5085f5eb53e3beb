"""Running the head on the user's own model object, with hooks."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dag.bundle.reader import Bundle
from dag.engines.hooks import Hooked, hidden_values, hookable_cuts
from dag.graph.cuts import Cut
from dag.graph.nodes import OUTPUT, Value
from dag.graph.structure import flatten
from dag.profiling.layers import profile_model
from dag.pytorch.compare import leaf_difference
from dag.pytorch.modules import device_of, weights_digest
from edge_client.runners.base import Ask, Call, Runner
from shared.errors import BadInput, CutlineError, UnknownCut, WeightsMismatch, one_line
from shared.messages import Profile

_OTHER_HARDWARE = 100  # the example's answer may come from another processor, or from TF32


class HookRunner(Runner):
    engine = "hooks"

    def __init__(self, bundle: Bundle, model: nn.Module) -> None:
        super().__init__(bundle, device_of(model))
        self._model = model
        self._checking = threading.Lock()
        self._check_model()

    def _versions(self) -> list[tuple[int, int]]:
        """Changes when a module or a weight is replaced, or a weight is written other than through `.data`."""
        found = (entry for table in self._tables for entry in table.values())
        return [
            (id(one), one._version if isinstance(one, torch.Tensor) and not one.is_inference() else 0)
            for one in found
        ]

    def _check_model(self) -> None:
        self._check_weights()
        self._hooked = Hooked(self.bundle, self._model)
        self._check_answer()
        tables = ((module._parameters, module._buffers, module._modules) for module in self._model.modules())
        self._tables: list[Mapping[str, Any]] = [table for trio in tables for table in trio if table]
        self._checked = self._versions()

    def _check_weights(self) -> None:
        if weights_digest(self._model) != self.bundle.manifest.weights_digest:
            raise WeightsMismatch(
                f"This model's weights differ from those of the server's {self.bundle.name}. Load the same "
                "checkpoint, or prepare this model and serve that."
            )

    def _check_answer(self) -> None:
        """Equal weights do not prove equal code."""
        leaves = flatten(self._forward(self.example()))[0]
        expected = self.bundle.example_result()
        if expected is not None:
            floats = [
                (a, b)
                for a, b in zip(expected, leaves, strict=False)
                if getattr(a, "is_floating_point", bool)()
            ]
            if problem := leaf_difference(
                [a for a, _ in floats], [b for _, b in floats], slack=_OTHER_HARDWARE
            ):
                raise WeightsMismatch(
                    f"This model has the weights of the server's {self.bundle.name} but answers its example "
                    f"differently ({problem}). Prepare this model and serve that."
                )

    @property
    def cuts(self) -> list[str]:
        return hookable_cuts(self.bundle)

    def check(self, cut: Cut) -> None:
        if hidden := hidden_values(self.bundle, cut):
            position = self.bundle.graph.position
            nearest = min(self.cuts, key=lambda name: abs(position[name] - position[hidden[0][0]]))
            raise UnknownCut(
                f"No hook can see the tensor from {hidden[0][0]!r}, which the cut {cut.name!r} sends. "
                f"Cut at {nearest!r}, or connect without model= to fetch the layers."
            )

    def _check_unchanged(self) -> None:
        with self._checking:
            if self._versions() != self._checked:
                self._check_model()

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        self._check_unchanged()
        return super().bind(args, kwargs)

    def _forward(self, call: Call) -> Any:
        return self.run(self.bundle.cut(OUTPUT), call, lambda *_: None)

    def run(self, cut: Cut, call: Call, ask: Ask) -> Any:
        try:
            return self._hooked.forward(call.arguments) if cut.local else self._run_head(cut, call, ask)
        except CutlineError:
            raise
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise BadInput(
                f"The model failed on the input of shapes {call.shapes}: {one_line(error)}"
            ) from error

    def _run_head(self, cut: Cut, call: Call, ask: Ask) -> Any:
        finished: dict[Value, Any] = {}

        def finish(values: dict[Value, Any]) -> bool:
            if answer := ask([values[value] for value in cut.crossing], None):
                finished.update(values)
                finished.update(zip(cut.returned, answer[0], strict=True))
            return answer is not None

        result = self._hooked.run(cut, call.arguments, call.leaves, finish)
        return self._assemble(finished, call) if finished else result

    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        return profile_model(self._hooked, edge, self.engine, repeats)
