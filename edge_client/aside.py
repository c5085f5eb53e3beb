"""Work that no caller waits for, and that is dropped if it would have to wait itself."""

from __future__ import annotations

import threading
from collections.abc import Callable

from edge_client.upkeep import THREAD_NAME


class Aside:
    """One piece at a time, on a thread that lasts only as long. It may take seconds, which the upkeep cannot spare."""

    def __init__(self) -> None:
        self._busy = threading.Lock()

    def start(self, work: Callable[[], None]) -> bool:
        def run() -> None:
            try:
                work()
            finally:
                self._busy.release()

        if is_free := self._busy.acquire(blocking=False):
            threading.Thread(target=run, name=THREAD_NAME, daemon=True).start()
        return is_free

    def finish(self) -> None:
        """Waits for the piece that is under way, and takes no more."""
        self._busy.acquire()
