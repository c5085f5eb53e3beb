"""Sends a replayed model's call to the server. This module needs neither the model nor torch."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dag.bundle.reader import Bundle
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT
from dag.graph.structure import flatten, unflatten
from dag.planning.plan import Plan
from dag.profiling.layers import assemble_profile
from dag.values import like, to_array
from edge_client.runners.base import BundleRunner, Call, Head, Reply
from shared.calibration import FLOAT32
from shared.errors import UnknownCut
from shared.messages import Profile


def traced(engine: str, call: Call, trace: list[Any], tensors: list[Any], finish: Callable[[], Any]) -> Head:
    """Returns the head of a replayed model's call, which sends this trace and its tensors."""

    def assemble(reply: Reply) -> Any:
        return unflatten(reply.structure, like(reply.values, call.leaves))

    return Head(engine, finish, list(map(to_array, tensors)), assemble, trace)


class InputOnlyRunner(BundleRunner):
    """Sends the input of a replayed model, which is all that a device can do without the model's code."""

    engine = "walker"
    can_finish = False

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle, "cpu")

    def check(self, cut: Cut) -> None:
        if cut.key != INPUT:
            raise UnknownCut(
                f"{self.bundle.name} is split by replay, so the cut {cut.name!r} needs the model on the device. "
                "Pass model= (or --source), or use the cut 'input'."
            )

    def run(self, plan: Plan, call: Call, with_tail: bool) -> AbstractContextManager[Head]:
        def finish() -> None:
            raise AssertionError("a device without the model is never told to finish")

        leaves, structure = flatten(call.arguments, arrays=True)
        return nullcontext(traced(self.engine, call, [["", structure, len(leaves)]], leaves, finish))

    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        return assemble_profile(self.bundle, edge, self.engine, self.device, {FLOAT32: []})
