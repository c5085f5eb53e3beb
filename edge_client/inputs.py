"""Defines a call's input, which can be run up to a cut and then sent to the server."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import repeat

from dag.engines.rows import Rows
from dag.tasks.agreement import input_traits
from dag.values import copied, to_array
from edge_client.adapt.records import Decision, Record
from edge_client.runners.base import BundleRunner, Call, Head, Runner
from shared import codecs, wire
from shared.errors import NoStorage, TooLarge

# Sends a request with these fields, whose reply is expected after so many seconds.
Ask = Callable[..., wire.Reply]


class Input:
    """The model's own arguments. `PictureInput` is the subclass for a picture."""

    def __init__(self, runner: Runner, call: Call) -> None:
        self.runner, self.call = runner, call

    def head(self, decision: Decision) -> AbstractContextManager[Head]:
        """Runs the device's part of the decision's first pass."""
        return self.runner.run(decision.plan, self.call, decision.can_finish)

    def send(self, head: Head, decision: Decision, ask: Ask) -> wire.Reply:
        """Sends what crosses the cut."""
        assert head.crossing is not None
        first = decision.plan.first
        if len(head.crossing) > wire.MAX_TENSORS:
            raise TooLarge(
                f"The cut {first.cut!r} sends {len(head.crossing):,} tensors; the limit is {wire.MAX_TENSORS:,}. "
                "Choose another cut."
            )

        def send_as(each: Iterable[codecs.Codec]) -> wire.Reply:
            tensors = list(map(codecs.encode, head.crossing or (), each))
            wait_s = decision.wait_s(sum(map(codecs.encoded_bytes, tensors)))
            return ask(wait_s, shapes=decision.size.shapes, tensors=tensors, trace=head.trace)

        if not isinstance(first.codec, codecs.Fitted):
            return send_as(repeat(first.codec))
        assert isinstance(self.runner, BundleRunner)
        try:
            return send_as(map(first.codec.using, self.runner.bundle.encoders(first.cut)))
        except (wire.OtherCalibration, NoStorage):
            return send_as(repeat(first.codec.fallback))

    def redo(self, rows: Rows) -> Input:
        """Returns the input that holds only these rows, for a redo."""
        return Input(self.runner, self.runner.rows_of(self.call, rows))

    def again(self) -> Input:
        """Returns a copy for a further pass, which may run after the caller has reused its arrays."""
        return Input(
            self.runner, self.call._replace(leaves=list(map(copied, self.call.leaves)), is_redo=True)
        )

    def traits(self, reply: wire.Reply | None) -> list[float]:
        """Returns a few statistics of the input, such as its contrast, which show when the kind of input changes."""
        return input_traits(self.call.leaves)

    def describe(self, record: Record, takes_sample: Callable[[], bool]) -> None:
        """Adds to the record what the controller can learn from the input itself."""
        if self.call.leaves and takes_sample():
            record.sample = [copied(to_array(leaf)) for leaf in self.call.leaves]
