"""Whether the server is worth a call, as a state machine.

up ──a request fails──▶ down ──a look is refused───────▶ refused
 ▲                       │ ▲──────a look fails──────────────┘ │
 └──a call is answered, or a look has it ready again──────────┘
"""

from __future__ import annotations

import math
from typing import Literal

from dag.planning.plan import Pass
from shared.errors import CutlineError, DeadlineExceeded

_RESTS_S = (0, 0.5, 1, 2, 4)  # before the next look, by the number of calls in a row that failed
_PAUSES_S = (0.25, 0.5, 1)  # and by the number of looks in a row that failed


class Health:
    """Its owner guards it. Errors are kept as a kind and a message, since a traceback holds its call's tensors."""

    def __init__(self) -> None:
        self.state: Literal["up", "down", "refused"] = "up"
        self.why = ""
        self.not_before = -math.inf  # from the server's Retry-After
        self._kind = CutlineError
        self._look_at = -math.inf
        self._failed_calls = self._failed_looks = 0
        self._engines: set[tuple[str, str]] = set()  # the cut and precision of each that the server has made

    def check(self) -> None:
        if self.state == "refused":
            raise self._kind(self.why)

    @property
    def is_silent(self) -> bool:
        return self.state == "down" and self._kind is DeadlineExceeded

    def has_engine(self, one: Pass) -> bool:
        return one.server is None or (one.cut, one.server.precision) in self._engines

    def made_engine(self, one: Pass) -> None:
        self._engines.add((one.cut, one.precisions.server))

    def is_worth_a_look(self, now: float) -> bool:
        return self.state != "up" and now >= max(self._look_at, self.not_before)

    def found(self) -> None:
        self.state, self._failed_looks = "up", 0

    def answered(self, one: Pass) -> None:
        self.found()
        self.made_engine(one)
        self._failed_calls = 0

    def call_failed(self, error: CutlineError, now: float) -> None:
        """A server may pass every look and still fail calls, and each of those costs a deadline."""
        if self.state == "up":
            self._look_at = now + _RESTS_S[min(self._failed_calls, len(_RESTS_S) - 1)]
            self._failed_calls += 1
        self._leave(error, now, refused=False)

    def look_failed(self, error: CutlineError, now: float, refused: bool) -> None:
        self._look_at = now + _PAUSES_S[min(self._failed_looks, len(_PAUSES_S) - 1)]
        self._failed_looks += 1
        self._leave(error, now, refused)

    def _leave(self, error: CutlineError, now: float, refused: bool) -> None:
        self.state, self._kind, self.why = "refused" if refused else "down", type(error), str(error)
        self._engines = set()
        self.not_before = max(self.not_before, now + (getattr(error, "retry_after_s", None) or 0))
