"""The values that pass between a call and the router."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dag.planning.plan import Plan
from dag.planning.timing import Conditions, SourceCost, pass_times
from edge_client.network.remote import Trip
from shared import wire
from shared.errors import BadInput, CutlineError, LayerFailed, Unauthorized, WeightsMismatch

Use = Literal["call", "stream", "latest"]  # the last is a stream that skips stale frames

REFUSALS = (Unauthorized, WeightsMismatch)  # a local answer would hide that this device is set up wrongly
OWN_FAULTS = (BadInput, LayerFailed)  # the device would fail on this input too


class Size(NamedTuple):
    """How large a call's inputs are."""

    factor: float = 1  # their bytes over the example's. Costs are taken to grow in step.
    shapes: tuple[tuple[int, ...], ...] = ()
    source: SourceCost | None = None

    @property
    def rows(self) -> int:
        return max(self.shapes[0][0], 1) if self.shapes and self.shapes[0] else 1


class Change(NamedTuple):
    """The user's model is no longer the served one."""

    reason: str
    is_before: Callable[[str], bool]  # whether, at this cut, the device runs all that has changed


class Decision(NamedTuple):
    """The plan whose first pass is to run, and what the router knew when it chose."""

    plan: Plan
    size: Size
    can_finish: bool  # whether the device may finish this call if the server does not
    reason: str | None  # why a call that was meant for the server stays on the device
    measured: Conditions
    at: float  # by the router's clock
    others: int  # this device's requests that were under way
    is_trial: bool = False  # its draft is not trusted, and runs only to be compared
    is_aside: bool = False  # no caller waits for it

    def wait_s(self, size_bytes: int) -> float:
        """From sending a request of this size to its reply, if it had the link and the server to itself."""
        plan, now = self.plan, self.measured
        redo_ms = pass_times(plan.redo, now).server_ms if plan.redo and plan.redoes_on_server else 0
        return (now.link.upload_ms(size_bytes) + pass_times(plan.first, now).reply_ms + redo_ms) / 1000


@dataclass
class Record:
    """What happened to one pass. Once the server was asked, it has a reply and a trip, or else an error."""

    decision: Decision
    head_ms: float = 0  # 0 if the head failed
    engine: str | None = None  # the device's
    sent_bytes: int = 0
    coding_ms: float = 0
    waited_ms: float = 0
    reply: wire.Reply | None = None
    trip: Trip | None = None
    error: CutlineError | None = None
