"""A client's background thread for one server, which runs whichever job is due."""

from __future__ import annotations

import inspect
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edge_client.session import Session

THREAD_NAME = "cutline-upkeep"
_AFTER_FAULT_S = 5.0


@dataclass
class Job:
    """It never runs the user's own model. A slow one is a generator, and the quick ones run between its steps."""

    run: Callable[[Session], Iterator[None] | None]
    every_s: float = 0.1
    due_at: float = 0


class Upkeep:
    def __init__(self, current: Callable[[], Session], jobs: Sequence[Job]) -> None:
        self._current, self._stopped = current, threading.Event()
        self._jobs, self._quick = jobs, [job for job in jobs if not inspect.isgeneratorfunction(job.run)]
        self._thread = threading.Thread(target=self._work, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def _work(self) -> None:
        while not self._stopped.wait(min(job.due_at for job in self._jobs) - time.monotonic()):
            self._run_due(self._jobs)

    def _run_due(self, jobs: Sequence[Job]) -> None:
        now = time.monotonic()
        for job in (job for job in jobs if job.due_at <= now and not self._stopped.is_set()):
            job.due_at = now + job.every_s
            try:
                for _ in job.run(self._current()) or ():
                    self._run_due(self._quick)
            except Exception:  # without this thread the server would never be found again
                logging.getLogger("cutline").exception(
                    "Cutline's background work failed, and will be tried again."
                )
                job.due_at = time.monotonic() + _AFTER_FAULT_S

    def stop(self) -> None:
        """Close the remote first, or this waits for whatever is under way."""
        self._stopped.set()
        self._thread.join()
        del (
            self._current,
            self._jobs,
            self._quick,
        )  # they lead back to the owner, which would then wait for a collection
