"""What a call decides, and what it tells the controller afterwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from dag.planning.plan import Plan
from dag.planning.timing import Conditions, SourceCost, pass_times
from edge_client.network.remote import Trip
from shared import wire
from shared.calibration import Trial
from shared.errors import BadInput, CutlineError, LayerFailed, ReplayDiverged, Unauthorized, WeightsMismatch

Use = Literal["call", "stream", "latest"]  # the last is a stream that skips stale frames

REFUSALS = (Unauthorized, WeightsMismatch)  # a local answer would hide that this device is set up wrongly
OWN_FAULTS = (BadInput, LayerFailed)  # the device would fail on this input too
ABOUT_THE_INPUT = (*OWN_FAULTS, ReplayDiverged)  # so another server would say the same


class Size(NamedTuple):
    """How large a call's inputs are."""

    factor: float = 1  # their bytes over the example's. Costs are taken to grow in step.
    shapes: tuple[tuple[int, ...], ...] = ()
    source: SourceCost | None = None

    @property
    def rows(self) -> int:
        return max(self.shapes[0][0], 1) if self.shapes and self.shapes[0] else 1


class Change(NamedTuple):
    """A way in which the user's model now differs from the served one."""

    reason: str
    is_before: Callable[[str], bool]  # whether, at this cut, the device runs all that has changed


class Decision(NamedTuple):
    """The plan whose first pass is to run, and the conditions that it is expected to meet."""

    plan: Plan
    size: Size
    can_finish: bool  # whether the device may finish this call if the server does not
    reason: str | None  # why a call that was meant for the server stays on the device
    measured: Conditions
    is_aside: bool = False  # no caller waits for it, and a busy server may decline it

    def wait_s(self, size_bytes: int) -> float:
        """Returns the time from sending a request of this size to its reply, if it had the link and the server to itself."""
        plan, now = self.plan, self.measured
        redo_ms = pass_times(plan.redo, now).server_ms if plan.redo and plan.redoes_on_server else 0
        return (now.link.upload_ms(size_bytes) + pass_times(plan.first, now).reply_ms + redo_ms) / 1000


@dataclass
class Attempt:
    """What happened to one pass. Once the server was asked, it has a reply and a trip, or else an error."""

    decision: Decision
    head_ms: float = 0  # 0 if the head failed
    engine: str | None = None  # the device's
    codecs: Sequence[str] = ()  # that its tensors were really sent in, with the largest first
    sent_bytes: int = 0
    coding_ms: float = 0
    waited_ms: float = 0
    others: int = 0  # the most of this device's other requests that were under way with it
    is_outrun: bool = False  # one of those was answered meanwhile
    reply: wire.Reply | None = None
    trip: Trip | None = None
    error: CutlineError | None = None


class Comparison(NamedTuple):
    """How a draft did beside a surer pass."""

    trial: Trial | None  # None for an earlier frame's answer, which is the draft of a still frame
    errors: Sequence[float]  # how far it moved each row's margin
    agreement: float | None = None
    was_accepted: bool = False  # whether a caller got it, or would have


@dataclass
class Record:
    """What happened in one call, or in one audit."""

    use: Use = "call"
    started: float = 0  # by perf_counter
    attempts: list[Attempt] = field(default_factory=list)
    is_answered: bool = False  # a caller got a result
    fallback: str | None = None
    redone: bool = False
    margins: Sequence[float] = ()  # of the answer's rows
    comparisons: list[Comparison] = field(default_factory=list)
    has_alarm: bool = False  # its input is of another kind than those before
    has_trial: bool = False  # a draft was started beside its exact pass, which a busy server may decline
    decoding: tuple[float, float] | None = None  # a picture's milliseconds and pixels
    sample: list[Any] | None = None  # its arrays, to measure how they compress
