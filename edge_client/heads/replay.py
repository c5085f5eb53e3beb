"""The device's side of a model that is split by replay."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from dag.bundle.manifest import Replay
from dag.bundle.reader import Bundle
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT
from dag.graph.structure import flatten
from dag.profiling.layers import assemble_profile
from dag.pytorch.modules import settings_of
from dag.pytorch.paused import Pause
from dag.pytorch.tensors import CPU, to_array, to_tensors
from dag.replay.trace import Recorder, Trace
from edge_client.heads.base import BundleRunner, Call, Head, rebuilt
from edge_client.heads.hooks import HookRunner
from edge_client.routing.plan import Plan
from edge_client.server import Reply
from shared.errors import UnknownCut, WeightsMismatch
from shared.messages import Profile


def _traced(engine: str, call: Call, trace: Trace, tensors: list[Any], finish: Callable[[], Any]) -> Head:
    def assemble(reply: Reply) -> Any:
        return rebuilt(reply.structure, to_tensors(reply.values), call)

    return Head(engine, finish, list(map(to_array, tensors)), assemble, trace)


class ReplayRunner(HookRunner):
    def __init__(self, bundle: Bundle, replay: Replay, model: nn.Module) -> None:
        self._replay = replay
        super().__init__(bundle, model)

    def _check_answer(self, answer: Any) -> None:
        """A detector's boxes come and go with the last bit, so its settings are compared and not its answer."""
        own = settings_of(self._model)
        for name, theirs in self._replay.settings.items():
            if own.get(name, theirs) != theirs:
                raise WeightsMismatch(
                    f"This model's {name} is {own[name]}, and the server's {theirs}. Prepare this model and serve that."
                )

    def check(self, cut: Cut) -> None:
        """Every cut of a replay bundle was verified."""

    def _forward(self, cut: Cut, call: Call, pause: Pause) -> Any:
        replay, autocast = self._replay, self.bundle.manifest.signature.autocast
        return Recorder(self._model, replay.units, autocast, replay.cuts[cut.key]).run(call.arguments, pause)

    def _paused_at(self, cut: Cut, call: Call, seen: Any, finish: Callable[[], Any]) -> Head:
        trace, tensors = seen
        return _traced(self.engine, call, trace, tensors, lambda: self.settled(finish()))


class InputOnlyRunner(BundleRunner):
    """Without the model's code, a device can only send the input."""

    engine = "walker"
    can_finish = False

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle, CPU)

    def check(self, cut: Cut) -> None:
        if cut.key != INPUT:
            raise UnknownCut(
                f"{self.bundle.name} is split by replay, so the cut {cut.name!r} needs the model on the device. "
                "Pass model= (or --source), or use the cut 'input'."
            )

    def run(self, plan: Plan, call: Call, with_tail: bool) -> AbstractContextManager[Head]:
        def finish() -> None:
            raise AssertionError("a device without the model is never told to finish")

        leaves, structure = flatten(call.arguments)
        return nullcontext(_traced(self.engine, call, [["", structure, len(leaves)]], leaves, finish))

    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        return assemble_profile(self.bundle, edge, self.engine, self.device, [])
