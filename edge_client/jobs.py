"""Running background jobs, each on a thread of its own, and waking the controller when one ends."""

from __future__ import annotations

import logging
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from dag.devices import usable_threads

THREAD_NAME = "cutline-background"
_AFTER_FAULT_S = 5.0
_NICENESS = 10  # a tenth of a core that calls want too. With much less, back-to-back calls would never get their new engine.


def give_way() -> None:
    """Lets calls go before the rest of this job, where the two must share one core.

    On several cores the priority stays, since an engine's own threads would inherit it. Outside Linux it is the process's.
    """
    if sys.platform == "linux" and threading.current_thread().name == THREAD_NAME and usable_threads() == 1:
        os.nice(_NICENESS)


class Jobs:
    """Runs at most one job of each name at a time, so a silent server delays only its own jobs."""

    def __init__(self) -> None:
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._running: dict[str, threading.Thread] = {}
        self._ended_at: dict[str, float] = {}
        self.stopped = threading.Event()

    def wake(self) -> None:
        self._bell.put(None)

    def sleep(self, seconds: float) -> None:
        """Waits for so long, or until a job ends or something calls `wake`."""
        with suppress(queue.Empty):
            self._bell.get(timeout=None if seconds == math.inf else max(seconds, 0))
            while True:
                self._bell.get_nowait()

    def start(self, name: str, work: Callable[[], object]) -> bool:
        """Starts `work` on a thread, unless a job of that name is under way. Returns whether it started."""
        if name in self._running or self.stopped.is_set():
            return False
        thread = threading.Thread(target=self._run, args=(name, work), name=THREAD_NAME, daemon=True)
        if is_ours := self._running.setdefault(name, thread) is thread:
            thread.start()
        return is_ours

    def _run(self, name: str, work: Callable[[], object]) -> None:
        with self.surviving_faults():
            work()
        self._ended_at[name] = time.perf_counter()
        del self._running[name]
        self.wake()

    @contextmanager
    def surviving_faults(self) -> Iterator[None]:
        """Logs an unexpected error and pauses, since without background work a lost server would never be found again."""
        try:
            yield
        except Exception:
            logging.getLogger("cutline").exception(
                "Cutline's background work failed, and will be tried again."
            )
            self.stopped.wait(_AFTER_FAULT_S)

    def last_busy_at(self, *names: str) -> float:
        """When a job of one of these names last ran. It is infinite while one runs."""
        return max(
            math.inf if name in self._running else self._ended_at.get(name, -math.inf) for name in names
        )

    def stop(self) -> None:
        """Takes no more jobs, and waits for those under way. Close their connections first."""
        self.stopped.set()
        self.wake()
        for thread in list(self._running.values()):
            with suppress(RuntimeError):  # it has not quite started
                thread.join()
