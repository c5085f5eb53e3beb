"""A plan: one pass through the model and, if that is a draft, a check and a surer pass for the rows that fail it.

The planner returns it, a route holds it and `bench` runs it. Its forms on the wire and in JSON are made here.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from dag.bundle.reader import Bundle
from dag.graph.nodes import OUTPUT
from shared import wire
from shared.calibration import FLOAT32, Precisions, Trial
from shared.codecs import Codec
from shared.messages import Engine, ModelInfo, PassSummary


class Transfer(NamedTuple):
    """Moving some values one way: their bytes on the link, and the coding time at each end."""

    size_bytes: float = 0
    device_ms: float = 0
    server_ms: float = 0
    raw_bytes: float = 0


class Pass(NamedTuple):
    """One run through the model: its cut, codec and engines, and its costs that do not depend on the link."""

    cut: str  # the cut's key
    codec: Codec
    device: Engine | None  # None for an end that computes nothing
    server: Engine | None
    device_ms: float = 0  # infinite if the device has no cost for one of its layers
    server_ms: float = 0
    memory_bytes: float = 0
    exposes_input: bool = False
    reaches_earliest: bool = True
    up: Transfer = Transfer()
    down: Transfer = Transfer()
    device_call_ms: float = 0  # each end's fixed cost of a request
    server_call_ms: float = 0
    trial: Trial | None = None  # what calibration measured of it

    @property
    def local(self) -> bool:
        return self.cut == OUTPUT

    @property
    def precisions(self) -> Precisions:
        return Precisions(*(engine.precision if engine else FLOAT32 for engine in (self.device, self.server)))

    def summary(self) -> PassSummary:
        device, server = self.precisions
        return PassSummary(
            cut=self.cut, codec=self.codec.name, device_precision=device, server_precision=server
        )


class Check(NamedTuple):
    """The rule that redoes a draft's row when its best two scores are closer than `margin`."""

    scores: int  # which of the model's outputs holds them
    margin: float
    redo_share: float  # of rows, as calibration found it
    miss_rate: float
    sure_agreement: float  # of both passes together
    by_row: bool  # whether those rows can be run without the others


class Plan(NamedTuple):
    first: Pass
    redo: Pass | None = None
    check: Check | None = None  # there is one exactly when there is a redo

    @property
    def passes(self) -> tuple[Pass, ...]:
        return (self.first, self.redo) if self.redo else (self.first,)

    @property
    def redoes_on_server(self) -> bool:
        """Whether the redo needs only the exact tensors that the draft has sent, and so no second request."""
        first, redo = self.first, self.redo
        if redo is None or first.local or not first.codec.exact or first.precisions.device != FLOAT32:
            return False
        return redo.cut == first.cut and redo.codec.exact and redo.precisions.device == FLOAT32

    @property
    def memory_bytes(self) -> float:
        """The device's memory for this plan. Engines share no weights, so each head counts by itself."""
        if self.redo is None or (self.first.cut, self.first.device) == (self.redo.cut, self.redo.device):
            return self.first.memory_bytes
        return self.first.memory_bytes + self.redo.memory_bytes

    @property
    def agreement(self) -> float | None:
        """The agreement to expect on new inputs, or None for a lossy pass that was not calibrated."""
        last = self.passes[-1]
        if last.trial is None and not last.codec.exact:
            return None
        return (last.trial.agreement if last.trial else 1.0) - (self.check.miss_rate if self.check else 0)

    @property
    def sure_agreement(self) -> float:
        """The lower bound of the agreement, which is compared with `min_agreement`."""
        if self.check:
            return self.check.sure_agreement
        return self.first.trial.low if self.first.trial else float(self.first.codec.exact)

    def request(
        self, bundle: Bundle, served: ModelInfo, is_drafting: bool = True, **fields: Any
    ) -> wire.Request:
        """Builds the first pass's request. The server lowers its precision only if that names its calibration."""
        first = self.first
        is_drafting = is_drafting or first.trial is not None
        if self.check and self.redoes_on_server:
            scores = bundle.graph.outputs[self.check.scores]
            fields["check"] = bundle.cut(first.cut).returned.index(scores), self.check.margin
            fields["redo_precision"] = self.passes[-1].precisions.server
        return wire.Request(
            fingerprint=served.fingerprint,
            cut=first.cut,
            codec=first.codec.name,
            precision=first.precisions.server,
            ranges=served.calibration.digest if served.calibration and is_drafting else None,
            **fields,
        )
