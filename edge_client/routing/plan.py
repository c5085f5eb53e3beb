"""The values that pass between a call and the router."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dag.graph.cuts import Cut
from dag.planning.candidates import Candidate
from dag.planning.timing import Conditions, pass_times
from edge_client.network.remote import Trip
from shared.calibration import Precisions
from shared.codecs import Codec
from shared.errors import BadInput, CutlineError, LayerFailed, Unauthorized, WeightsMismatch

Use = Literal["call", "stream", "latest"]  # the last is a stream that skips stale frames

REFUSALS = (Unauthorized, WeightsMismatch)  # a local answer would hide that this device is set up wrongly
OWN_FAULTS = (BadInput, LayerFailed)  # the device would fail on this input too


class Redo(NamedTuple):
    """For the rows whose best two scores are closer than `margin`."""

    plan: Plan
    margin: float
    scores: int  # which of the model's outputs holds them
    on_server: bool  # the server checks and redoes them, within the draft's request


@dataclass(frozen=True)
class Plan:
    cut: Cut
    codec: Codec
    device_engine: str | None  # None for an end that computes nothing
    server_engine: str | None
    precisions: Precisions = Precisions()  # noqa: RUF009 (immutable)
    redo: Redo | None = None
    is_redo: bool = False

    @property
    def passes(self) -> tuple[Plan, ...]:
        return (self, self.redo.plan) if self.redo else (self,)


class Size(NamedTuple):
    """How large a call's inputs are."""

    factor: float = 1  # their bytes over the example's. Costs are taken to grow in step.
    shapes: tuple[tuple[int, ...], ...] = ()

    @property
    def rows(self) -> int:
        return max(self.shapes[0][0], 1) if self.shapes and self.shapes[0] else 1


class Change(NamedTuple):
    """The user's model is no longer the served one."""

    reason: str
    is_before: Callable[[Cut], bool]  # whether the device runs all that has changed


@dataclass(frozen=True)
class Decision:
    """One pass's plan, and what the router knew when it chose."""

    plan: Plan
    size: Size
    can_finish: bool  # whether the device may finish this call if the server does not
    reason: str | None  # why a call that was meant for the server stays on the device
    costs: Candidate
    measured: Conditions
    at: float  # by the router's clock
    others: int  # this device's requests that were under way
    not_before: float  # the server asked to be left alone until then

    def wait_s(self, size_bytes: int) -> float:
        """From sending a request of this size to its reply, if it had the link and the server to itself."""
        costs, now = self.costs, self.measured
        redo_ms = pass_times(costs.passes[-1], now)[5] if costs.redoes_on_server else 0
        return (now.link.upload_ms(size_bytes) + sum(pass_times(costs, now)[3:]) + redo_ms) / 1000

    def survives(self, error: CutlineError) -> bool:
        return self.can_finish and not isinstance(error, REFUSALS + OWN_FAULTS)


@dataclass(frozen=True)
class Attempt:
    """What came of asking the server. It has a trip or an error, unless nothing was sent."""

    sent_bytes: int = 0
    coding_ms: float = 0
    waited_ms: float = 0
    trip: Trip | None = None
    engine: str | None = None
    compute_ms: float = 0
    server_ms: float = 0  # queueing and coding included
    error: CutlineError | None = None
    redone_rows: int = 0  # by the server


@dataclass(frozen=True)
class Record:
    """What happened to one pass of a call."""

    decision: Decision
    head_ms: float = 0  # 0 if the head failed
    attempt: Attempt = Attempt()
    close_rows: int = 0
