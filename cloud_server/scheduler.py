"""The bounded queue, and the one thread that runs models, away from the event loop."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections.abc import Callable

import torch

from cloud_server.jobs import DeviceBroken, Job, run_batch
from cloud_server.shares import FairQueue, Room
from dag.pytorch.devices import use_device
from shared.codecs.records import declared_bytes
from shared.errors import DeadlineExceeded, Overloaded
from shared.options import Serving
from shared.wire import Declined

_MAX_BATCH_BYTES = 64 * 2**20
_MAX_BATCH_MS = 250  # beyond this, a batch costs its first request more than it saves
_ASIDE_NICENESS = 10  # much lower, and it could be kept waiting while it holds the interpreter's lock
_QUEUE_HALF_LIFE_S = 1.0


class Scheduler:
    """Runs the queued jobs. A batch is whatever compatible requests are already waiting, so a lone request never waits."""

    def __init__(
        self, settings: Serving, device: torch.device, on_batch: Callable[[list[Job]], None]
    ) -> None:
        self._settings, self._on_batch = settings, on_batch
        self.broken: DeviceBroken | None = None
        self.running = threading.Lock()  # held while a model runs; a measurement takes it to be undisturbed
        # Requests between their body's last byte and their reply, and the bytes of those and of the ones that are arriving.
        self.places, self.bytes = Room(), Room()
        self._jobs = FairQueue()
        self._wake = threading.Condition()
        self._closed, self._aside = False, threading.Lock()
        self._job_ms = 0.0
        self._wait = (0.0, time.perf_counter())  # a recent wait in the queue, and when it was seen
        threading.Thread(target=self._work, args=(device,), name="cutline-scheduler", daemon=True).start()

    @property
    def waiting(self) -> int:
        return self._jobs.length

    @property
    def queue_ms(self) -> float:
        """The wait that a new sender should expect: a turn for each other sender, or the recent waits if longer."""
        wait_ms, seen = self._wait
        faded = wait_ms * 0.5 ** ((time.perf_counter() - seen) / _QUEUE_HALF_LIFE_S)
        return max(faded if faded >= 1 else 0, self._jobs.senders * self._job_ms)

    def check_room(self, sender: str, more_bytes: int = 0, places: int = 1) -> None:
        """Raises Overloaded if the sender may not hold so many more bytes and places."""
        if self.broken:
            raise DeviceBroken(str(self.broken), 5)
        settings = self._settings
        most_bytes = max(settings.max_queue_mb, settings.max_body_mb) * 1e6
        if not (
            self.bytes.fits(sender, more_bytes, most_bytes)
            and (not places or self.places.fits(sender, places, settings.max_queue + 1))
        ):
            with self._wake:
                self._jobs.overflowed(sender)
            raise Overloaded(
                "The server's queue is full. Try again shortly.",
                max(1, math.ceil(self.waiting * self._job_ms / 1000)),
            )

    def submit(self, job: Job) -> None:
        with self._wake:
            self._jobs.add(job)
            self._wake.notify()

    def submit_aside(self, job: Job) -> None:
        """Runs a job that no caller waits for, such as an audit, or raises Declined if the server is busy.

        On a CPU it runs beside the queue at a low priority. On a GPU, which only one thread may use, it is queued.
        """
        is_busy = self.waiting or self.queue_ms > self._job_ms / 2 or self._aside.locked()
        if is_busy or (self.running.locked() and job.served.place != "cpu"):
            raise Declined("The server is busy.")
        if job.served.place != "cpu" or not job.served.bundle.kind.has_layers:
            return self.submit(job)

        def work() -> None:
            try:
                if sys.platform == "linux":  # elsewhere a priority is the whole process's
                    os.nice(_ASIDE_NICENESS)
                if job.done.set_running_or_notify_cancel():
                    run_batch([job])
            finally:
                self._aside.release()

        self._aside.acquire()
        return threading.Thread(target=work, name="cutline-aside", daemon=True).start()

    def withdraw(self, job: Job) -> bool:
        """Drops a job that has not started, and returns whether it did."""
        with self._wake:
            return self._jobs.remove(job)

    def close(self) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify()

    def _work(self, device: torch.device) -> None:
        use_device(device)
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Waits for a batch and runs it. Returns False once the scheduler is closed and empty."""
        with self._wake:
            while (pause_s := self._jobs.ready_in_s()) != 0:
                if pause_s is None and self._closed:
                    return False
                self._wake.wait(pause_s)
            taken = self._take_batch()
        with self.running:
            started = time.perf_counter()
            batch = [job for job in taken if self._still_wanted(job)]
            if not batch:
                return True
            if batch[0].is_first:
                self._wait = (0.7 * self.queue_ms + 0.3 * (started - batch[0].arrived) * 1000, started)
            try:
                run_batch(batch)
            except Exception as error:  # this thread must outlive any fault, or later requests would hang
                for job in batch:
                    if not job.done.done():
                        job.done.set_exception(error)
        each_ms = (time.perf_counter() - started) * 1000 / len(batch)
        self._job_ms += 0.3 * (each_ms - self._job_ms)
        with self._wake:
            self._jobs.charge(batch, each_ms)
        self._on_batch(batch)
        for job in batch:
            if isinstance(failure := job.done.exception(), DeviceBroken):
                self.broken = failure
        return True

    def _take_batch(self) -> list[Job]:
        first = self._jobs.take()
        if not self.waiting or not first.served.batchable(first.cut):
            return [first]
        room = min(
            self._settings.max_batch,
            _MAX_BATCH_BYTES // max(sum(map(declared_bytes, first.request.tensors)), 1),
            int(_MAX_BATCH_MS / max(self._job_ms, 1e-3)),
        )
        others = self._jobs.companions(first, is_costly=first.served.place == "cpu")[: max(room - 1, 0)]
        for job in others:
            self._jobs.remove(job)
        return [first, *others]

    def _still_wanted(self, job: Job) -> bool:
        if not job.done.set_running_or_notify_cancel():
            return False
        if self.broken:
            job.done.set_exception(DeviceBroken(str(self.broken), 5))
            return False
        if job.expired:
            job.done.set_exception(
                DeadlineExceeded("The request's deadline passed while it waited in the queue. Try again.", 1)
            )
            return False
        return True
