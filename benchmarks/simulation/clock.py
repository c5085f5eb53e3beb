"""Simulated time, with greenlets in the place of threads."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any

from greenlet import getcurrent, greenlet


class Clock:
    """Runs greenlets in the order of simulated time. It is also the controller's `Jobs`."""

    def __init__(self) -> None:
        self.now_s, self._due, self._order = 0.0, list[Any](), itertools.count()
        self._loop = greenlet(self._run)
        self._running: set[str] = set()
        self._ended_at: dict[str, float] = {}
        self._sleeper: list[Any] = []
        self.started: list[tuple[float, str]] = []

    def _run(self) -> None:
        while True:
            self.now_s, _, waiter = heapq.heappop(self._due)
            if waiter:
                waiter.pop().switch()

    def spawn(self, work: Callable[[], object]) -> None:
        heapq.heappush(self._due, (self.now_s, next(self._order), [greenlet(work, self._loop)]))

    def wait(self, seconds: float, waiter: list[Any] | None = None) -> None:
        (waiter := [] if waiter is None else waiter).append(getcurrent())
        heapq.heappush(self._due, (self.now_s + max(seconds, 1e-9), next(self._order), waiter))
        self._loop.switch()

    def sleep(self, seconds: float) -> None:
        self._sleeper = []
        self.wait(seconds, self._sleeper)

    def wake(self) -> None:
        heapq.heappush(self._due, (self.now_s, next(self._order), self._sleeper))

    def start(self, name: str, work: Callable[[], object]) -> bool:
        def run() -> None:
            work()
            self._running.remove(name)
            self._ended_at[name] = self.now_s
            self.wake()

        if is_free := name not in self._running:
            self._running.add(name)
            self.started.append((self.now_s, name))
            self.spawn(run)
        return is_free

    def last_busy_at(self, *names: str) -> float:
        return max(
            math.inf if name in self._running else self._ended_at.get(name, -math.inf) for name in names
        )


class Turns:
    """A lock for greenlets, which they get in the order in which they asked."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._asked, self._served = clock, 0, 0

    def acquire(self) -> bool:
        ticket, self._asked = self._asked, self._asked + 1
        while self._served < ticket:
            self._clock.wait(0.005)
        return True

    def locked(self) -> bool:
        return self._served < self._asked

    def release(self) -> None:
        self._served += 1
