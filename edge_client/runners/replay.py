"""Runs the device's side of a model that is split by replay."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from dag.bundle.manifest import Replay
from dag.bundle.reader import Bundle
from dag.graph.cuts import Cut
from dag.pytorch.hooks import GLOBAL_HOOKS
from dag.pytorch.modules import settings_of
from dag.pytorch.paused import Pause
from dag.replay.trace import record_trace
from edge_client.runners.base import Call, Head
from edge_client.runners.hooks import HookRunner
from edge_client.runners.traces import traced
from shared.errors import WeightsMismatch


class ReplayRunner(HookRunner):
    def __init__(self, bundle: Bundle, replay: Replay, model: nn.Module) -> None:
        self._replay = replay
        super().__init__(bundle, model)

    def _prepared_hooks(self) -> dict[str, list[str]]:
        """Returns the digests of the server's hooks. The global ones are left out, as its copy of the model lacks them."""
        return {name: hooks for name, hooks in super()._prepared_hooks().items() if name != GLOBAL_HOOKS}

    def _check_answer(self, answer: Any) -> None:
        """Compares the model's settings in place of its answer, since a detector's boxes vary with the last bit."""
        own = settings_of(self._model)
        for name, theirs in self._replay.settings.items():
            if own.get(name, theirs) != theirs:
                raise WeightsMismatch(
                    f"This model's {name} is {own[name]}, and the server's {theirs}. Prepare this model and serve that."
                )

    def check(self, cut: Cut) -> None:
        """Accepts every cut, since `prepare` verified each one of a replay bundle."""

    def _forward(self, cut: Cut, call: Call, pause: Pause) -> Any:
        units, cuts, signature = self._replay.units, self._replay.cuts, self.bundle.manifest.signature
        return record_trace(self._model, units, signature, cuts[cut.key], call.arguments, pause)

    def _paused_at(self, cut: Cut, call: Call, seen: Any, finish: Callable[[], Any]) -> Head:
        trace, tensors = seen
        return traced(self.engine, call, trace, tensors, lambda: self.settled(finish()))
