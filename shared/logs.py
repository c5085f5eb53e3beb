"""Sets up Cutline's log, and bounds the warnings that the other end of a connection could cause without end."""

from __future__ import annotations

import logging
import math
import time

_PERIOD_S = 60


class BoundedLog:
    """A log that writes at most `most` lines in a minute, and then says how many it left out."""

    def __init__(self, most: int = 10) -> None:
        self._most, self._count, self._since = most, 0, -math.inf

    def warning(self, message: str, *args: object) -> None:
        if (now := time.monotonic()) > self._since + _PERIOD_S:
            if self._count > self._most:
                message += f" ({self._count - self._most:,} lines like this were left out.)"
            self._count, self._since = 0, now
        self._count += 1
        if self._count <= self._most:
            ending = " More may follow unlogged." if self._count == self._most else ""
            logging.getLogger("cutline").warning(message + ending, *args)


def log_to_stderr() -> None:
    """Sends Cutline's log to standard error. It is for Cutline's own processes, and not for a user's program."""
    log = logging.getLogger("cutline")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
