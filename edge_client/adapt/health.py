"""Tracks whether a server is up, and when to look again for one that is down."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from dag.planning.plan import Pass
from edge_client.adapt.records import REFUSALS
from edge_client.network.transport import Deadline, within
from shared.codecs import Fitted
from shared.errors import CutlineError, DeadlineExceeded

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 30.0


class Backoff:
    """A pause before the next try, which doubles with each failure in a row."""

    def __init__(self, longest_s: float = _LONGEST_PAUSE_S) -> None:
        self._longest_s = longest_s
        self.reset()

    def reset(self) -> None:
        self.pause_s, self.until = 0.0, -math.inf

    def fail(self) -> float:
        """Starts the next pause, and returns its seconds."""
        self.pause_s = min(2 * self.pause_s or _FIRST_PAUSE_S, self._longest_s)
        self.until = time.perf_counter() + self.pause_s
        return self.pause_s


class Outage(NamedTuple):
    """Why a server is not used. It holds no exception, since a traceback would hold its call's tensors."""

    kind: type[CutlineError]
    why: str
    is_refusal: bool  # calls then raise it, since a local answer would hide it
    not_before: float  # from the server's Retry-After


class Health:
    """Tracks one server. It is lost when a request fails, and back when it answers a call or has its engines ready again."""

    def __init__(self) -> None:
        self.outage: Outage | None = None
        # The cut and precision of each engine that it has made, and whether the device has that cut's encoders too.
        self.engines = frozenset[tuple[str, str, bool]]()
        # A server may pass every look and still fail calls. Each of those costs a deadline, so its pause grows longer.
        self._looks, self._calls, self._look_at = Backoff(1), Backoff(4), -math.inf

    def unless_silent(self, seconds: float = math.inf) -> Deadline:
        """The deadline of a background request. It ends early once the link has gone silent."""
        left_s = within(seconds)
        return lambda: 0 if (outage := self.outage) and outage.kind is DeadlineExceeded else left_s()

    @property
    def look_at(self) -> float:
        """The time at which to look for a lost server again. It is infinite while the server is up."""
        return max(self._look_at, outage.not_before) if (outage := self.outage) else math.inf

    def has_engine(self, one: Pass) -> bool:
        return (
            one.server is None
            or (one.cut, one.server.precision, isinstance(one.codec, Fitted)) in self.engines
        )

    def made_engine(self, one: Pass) -> None:
        self.engines |= {
            (one.cut, one.precisions.server, has) for has in (False, isinstance(one.codec, Fitted))
        }

    def found(self) -> None:
        self.outage = None
        self._looks.reset()

    def answered(self, one: Pass) -> None:
        self.found()
        self.made_engine(one)
        self._calls.reset()

    def call_failed(self, error: CutlineError) -> None:
        if not self.outage:
            self._look_at = time.perf_counter() + self._calls.pause_s
            self._calls.fail()
        self._record(error, is_refusal=False)

    def lose(self, error: CutlineError, is_refusal: bool = False) -> None:
        """Takes the server out of use, after a background request has failed."""
        self._look_at = time.perf_counter() + self._looks.fail()
        self._record(error, is_refusal or isinstance(error, REFUSALS))

    def _record(self, error: CutlineError, is_refusal: bool) -> None:
        not_before = time.perf_counter() + (getattr(error, "retry_after_s", None) or 0)
        not_before = max(not_before, self.outage.not_before if self.outage else -math.inf)
        self.outage, self.engines = Outage(type(error), str(error), is_refusal, not_before), frozenset()
