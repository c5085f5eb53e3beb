"""Sharing the server among those who send to it, so that none can starve the others."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TypeVar
from weakref import WeakValueDictionary

from cloud_server.jobs import Job
from dag.devices import usable_threads

_COMPANY_S = 10  # for this long after another's request, a sender is taken not to be alone
# A sender that overflows the queue beside others then waits this many times its own time between jobs.
# Otherwise one of its jobs would be running whenever another's came.
_REST, _OVERFLOW_S = 3, 1.0
# Reading and refusing a request takes about this long, which counts as its sender's time too.
_REFUSAL_MS, _MOST_PENALTY_MS = 0.5, 1000

Value = TypeVar("Value")


class Room:
    """Counts the places or bytes that each sender's requests hold. Only the event loop uses it.

    Once it is full, a sender that holds less than an even share is still admitted, up to twice the limit in all.
    """

    def __init__(self) -> None:
        self.total = 0
        self._held: Counter[str] = Counter()

    def fits(self, sender: str, more: int, limit: float) -> bool:
        if self.total + more <= limit:
            return True
        own, others = self._held[sender], len(self._held) - (sender in self._held)
        return (
            self.total + more <= 2 * limit and others > 0 and (not own or own + more <= limit / (others + 1))
        )

    def add(self, sender: str, amount: int) -> None:
        self.total += amount
        self._held[sender] += amount
        if not self._held[sender]:
            del self._held[sender]


@dataclass
class _Backlog:
    """One sender's waiting jobs, and how it has overflowed the queue while they waited."""

    jobs: deque[Job] = field(default_factory=deque)
    overflowed_at: float = -math.inf
    refusals: int = 0  # since its last job
    rests_until: float = 0


class FairQueue:
    """A queue whose next job is from the sender that has lately had least time. The caller must hold a lock."""

    def __init__(self) -> None:
        self.length = 0
        self._waiting: dict[str, _Backlog] = {}
        self._used_ms: dict[str, float] = {}
        self._now_ms = 0.0  # what the sender that is being served had used; a newcomer starts there
        self._last_sender, self._changed_at = "", -math.inf

    @property
    def senders(self) -> int:
        return len(self._waiting)

    def add(self, job: Job) -> None:
        if job.sender != self._last_sender:
            self._changed_at = time.monotonic() if self._last_sender else self._changed_at
            self._last_sender = job.sender
        job.is_first = job.sender not in self._waiting
        self._used_ms.setdefault(job.sender, self._now_ms)
        self._waiting.setdefault(job.sender, _Backlog()).jobs.append(job)
        self.length += 1

    def remove(self, job: Job) -> bool:
        backlog = self._waiting.get(job.sender)
        if backlog is None or job not in backlog.jobs:
            return False
        backlog.jobs.remove(job)
        self.length -= 1
        if not backlog.jobs:
            del self._waiting[job.sender]
        return True

    @property
    def _has_company(self) -> bool:
        return time.monotonic() - self._changed_at < _COMPANY_S

    def overflowed(self, sender: str) -> None:
        """Notes that a request of this sender was refused because the queue was full."""
        if backlog := self._waiting.get(sender):
            backlog.overflowed_at = time.monotonic()
            backlog.refusals += 1

    def ready_in_s(self) -> float | None:
        """Returns the seconds until a job may be taken, or None if none is waiting."""
        now = time.monotonic()
        return min((max(one.rests_until - now, 0) for one in self._waiting.values()), default=None)

    def take(self) -> Job:
        now = time.monotonic()
        awake = [one.jobs[0] for one in self._waiting.values() if one.rests_until <= now]
        job = min(awake, key=lambda one: (self._used_ms[one.sender], one.arrived))
        self._now_ms = max(self._used_ms[job.sender], self._now_ms)
        self._used_ms = {
            one: ms for one, ms in self._used_ms.items() if ms >= self._now_ms or one in self._waiting
        }
        self._used_ms[job.sender] = self._now_ms
        self.remove(job)
        return job

    def companions(self, first: Job, is_costly: bool) -> list[Job]:
        """Returns the waiting jobs that could share a batch with `first`, one from each sender in turn.

        Where each row of a batch `is_costly`, nobody is made to wait for another's backlog.
        """
        queues = [one.jobs for one in self._waiting.values()]
        if is_costly and self._has_company:
            queues = [jobs for jobs in queues if len(jobs) == 1 and jobs[0].sender != first.sender]
        return [job for turn in zip_longest(*queues) for job in turn if job and first.batches_with(job)]

    def charge(self, jobs: list[Job], each_ms: float) -> None:
        """Adds each job's time to its sender's total, and pauses a sender that keeps overflowing the queue."""
        now = time.monotonic()
        for job in jobs:
            self._used_ms[job.sender] = self._used_ms.get(job.sender, self._now_ms) + each_ms
            if backlog := self._waiting.get(job.sender):
                penalty_ms = min((1 + _REST) * _REFUSAL_MS * backlog.refusals, _MOST_PENALTY_MS)
                backlog.refusals = 0
                if self._has_company and now - backlog.overflowed_at < _OVERFLOW_S:
                    backlog.rests_until = now + (_REST * each_ms + penalty_ms) / 1000
        if not self._waiting:
            self._used_ms.clear()


class Converters:
    """The threads that decode, one for each core. A sender's backlog waits outside them, so others get their turn."""

    def __init__(self) -> None:
        self._threads = max(usable_threads(), 2)  # or one large photo would hold up every other
        self._pool = ThreadPoolExecutor(self._threads, "cutline-converter")
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, sender: str, work: Callable[[], Value]) -> Value:
        async with self._turns.setdefault(sender, asyncio.Semaphore(self._threads)):
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)

    def close(self) -> None:
        self._pool.shutdown(wait=False)
