"""The device's side of a model that is split by replay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dag.bundle.reader import Bundle
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT
from dag.graph.structure import flatten, unflatten
from dag.profiling.layers import assemble_profile
from dag.pytorch.modules import settings_of
from dag.replay.trace import Recorder, Trace
from edge_client.runners.base import Ask, Call, Runner
from edge_client.runners.own_model import HookRunner
from shared.errors import BadInput, UnknownCut, WeightsMismatch
from shared.messages import Profile


def _any_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """The model's own code runs at both ends, so it decides what it accepts."""
    arguments = (tuple(args), dict(kwargs))
    leaves = flatten(arguments)[0]
    if not leaves:
        raise BadInput("The call holds no tensor.")
    return Call(arguments, leaves)


def _result(answer: tuple[list[Any], Any], call: Call) -> Any:
    return unflatten(answer[1], [leaf.to(call.leaves[0].device) for leaf in answer[0]])


class ReplayRunner(HookRunner):
    def _check_answer(self) -> None:
        """A detector's boxes come and go with the last bit, so its settings are compared and not its answer."""
        assert self.bundle.manifest.replay is not None
        self._forward(self.example())  # warms it up, and fills whatever it sets on a first call
        own = settings_of(self._model)
        for name, theirs in self.bundle.manifest.replay.settings.items():
            if own.get(name, theirs) != theirs:
                raise WeightsMismatch(
                    f"This model's {name} is {own[name]}, and the server's {theirs}. Prepare this model and serve that."
                )

    @property
    def cuts(self) -> list[str]:
        return self.bundle.cuts

    def check(self, cut: Cut) -> None:
        """Every cut of a replay bundle was verified."""

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        self._check_unchanged()
        call = _any_call(args, kwargs)
        self._check_autocast(call.leaves)
        return call

    def _run_head(self, cut: Cut, call: Call, ask: Ask) -> Any:
        manifest, answers = self.bundle.manifest, []
        assert manifest.replay is not None

        def finish(trace: Trace, tensors: list[Any]) -> bool:
            if answer := ask(tensors, trace):
                answers.append(answer)
            return answer is not None

        recorder = Recorder(manifest.replay.cuts[cut.key], call.arguments, finish)
        result = recorder.run(self._model, manifest.replay.units, manifest.signature.autocast)
        return _result(answers[0], call) if answers else result


class InputOnlyRunner(Runner):
    """Without the model's code, a device can only send the input."""

    engine = "walker"
    can_finish = False

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle, torch.device("cpu"))

    @property
    def cuts(self) -> list[str]:
        return [INPUT]

    def check(self, cut: Cut) -> None:
        if cut.key != INPUT:
            raise UnknownCut(
                f"{self.bundle.name} is split by replay, so the cut {cut.name!r} needs the model on the device. "
                "Pass model= (or --source), or use the cut 'input'."
            )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        call = _any_call(args, kwargs)
        self._check_autocast(call.leaves)
        return call

    def run(self, cut: Cut, call: Call, ask: Ask) -> Any:
        leaves, structure = flatten(call.arguments)
        answer = ask(leaves, [["", structure, len(leaves)]])
        assert answer is not None, "this runner is never told to finish"
        return _result(answer, call)

    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        return assemble_profile(self.bundle, edge, self.engine, self.device, [])
