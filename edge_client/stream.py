"""Overlapping the calls for the frames of one or more feeds, with a bounded number in flight."""

from __future__ import annotations

import itertools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from edge_client.adapt.records import Use
from shared.errors import Unavailable

_READER_GRACE_S = 0.5  # a reader that is blocked inside its feed cannot be interrupted
_STALE_S = 0.5  # a live feed's answer that a slow caller leaves this long gives way to a newer one
_FIRST_WINDOW = 3  # so that devices which start together do not fill the server's queue
_SLOW_GROWTH = 0.01  # of the window with each answer, once the server has been overloaded
_NEVER = threading.Event()

Frame = TypeVar("Frame")
Answer = TypeVar("Answer")


class Superseded(Exception):
    """A live frame's request failed, and a newer frame of its feed is run in its place."""


class Slot:
    """One call's turn on the device, which computes one frame of a stream at a time. A lone call never waits for it."""

    def __init__(
        self,
        use: Use = "call",
        device: threading.Lock | None = None,
        cancelled: threading.Event = _NEVER,
        slow_down: Callable[[], None] | None = None,
        on_release: Callable[[], None] = lambda: None,
        is_superseded: Callable[[], bool] = lambda: False,
    ) -> None:
        """Takes the stream's lock and its events. `slow_down` tells the stream that the server had no room for a frame."""
        self.use, self.cancelled, self.slow_down = use, cancelled, slow_down
        self._device, self._held, self.on_release = device, False, on_release
        self.is_superseded = is_superseded

    def acquire(self) -> None:
        """Waits for the device, and raises if the stream has been closed meanwhile."""
        if self._device and not self._held:
            self._held = self._device.acquire()
        if self.cancelled.is_set():
            raise Unavailable("The call was cancelled.")

    def release(self) -> None:
        if self._device and self._held:
            self._held = False
            self._device.release()
            self.on_release()


class Feed(Generic[Frame]):
    """The frames of one source, and how far its stream has come with them.

    A live feed is read without pause, and only its newest frame waits for a place.
    """

    def __init__(self, frames: Iterable[Frame], is_live: bool = False) -> None:
        self._frames, self.is_live, self.has_ended = frames, is_live, False
        self.stopped = threading.Event()  # set when its stream closes
        self.waiting, self.flying = list[Frame](), deque[Future[Any]]()  # at most one frame waits
        self.error: BaseException | None = None
        self.skipped_at = math.inf  # when it first lost an answer as stale, since one was last handed over
        self.turn = self.answered_turn = -1  # the stream's count when it was last served, and last answered

    def may_skip(self, since: float) -> bool:
        """Whether a frame of this age may give way to a newer one. After a loss the next is kept, so no feed starves."""
        return self.is_live and since < self.skipped_at

    def supersedes(self, failed: Future[Any], started_at: float) -> bool:
        """Whether there is a newer frame, which may be answered in place of one whose request has failed."""
        return self.may_skip(started_at) and (bool(self.waiting) or self.flying[-1] is not failed)

    def __iter__(self) -> Iterator[Frame]:
        """Returns the frames' iterator and keeps no reference to it, so that a camera closes when its reader ends."""
        frames, self._frames = self._frames, ()
        return iter(frames)


class Stream(Generic[Frame, Answer]):
    """Gives each feed's answers in order. A free place goes to the feed that has waited longest.

    Each feed has a thread that reads it, so one that blocks delays no other. A frame is in flight until its answer is
    handed over. The threads are daemons, since Python would wait for others at exit before it cancelled them.
    """

    def __init__(
        self,
        feeds: Sequence[Feed[Frame]],
        run: Callable[[Frame, Slot], Answer],
        window: Callable[[Use], int],
    ) -> None:
        """Sets up the feeds' readers. `window` gives the most frames that all the feeds together may have in flight."""
        self._run, self._window = run, window
        self._feeds, self._turns = feeds, itertools.count()
        self._changed = threading.Condition()
        self._device, self._in_order, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._jobs: queue.SimpleQueue[tuple[Frame, Slot, Future[Answer]] | None] = queue.SimpleQueue()
        self._done: dict[Future[Answer], float] = {}  # when each answer that is still in flight was ready
        self._workers: list[threading.Thread] = []
        self._allowed, self._growth = float(_FIRST_WINDOW), 1.0
        self._readers = [
            threading.Thread(target=self._read, args=(one,), name="cutline-frames", daemon=True)
            for one in feeds
        ]

    @property
    def _use(self) -> Use:
        return "latest" if any(feed.is_live for feed in self._feeds) else "stream"

    @property
    def _in_flight(self) -> int:
        return sum(len(feed.flying) for feed in self._feeds)

    def _slow_down(self) -> None:
        with self._changed:
            self._allowed, self._growth = max(min(self._allowed, self._in_flight / 2), 1), _SLOW_GROWTH

    def _has_room(self) -> bool:
        """Whether another frame may start. A live one is picked only once the device is free, so that it is the newest."""
        use, count = self._use, self._in_flight
        is_held_up = use == "latest" and count and (self._device.locked() or not self._jobs.empty())
        if is_held_up or self._closed.is_set():
            return False
        return count < min(self._window(use), int(self._allowed))

    def _launch(self) -> None:
        """Gives the free places to waiting frames, and wakes every thread that waits for a change."""
        with self._changed:
            while (waiting := [one for one in self._feeds if one.waiting]) and self._has_room():
                feed = min(waiting, key=lambda one: one.turn)
                feed.flying.append(future := Future[Answer]())
                is_superseded = partial(feed.supersedes, future, time.monotonic())
                slot = Slot(
                    self._use, self._device, self._closed, self._slow_down, self._launch, is_superseded
                )
                feed.turn = next(self._turns)
                self._jobs.put((feed.waiting.pop(), slot, future))
                if len(self._workers) < self._in_flight:
                    worker = threading.Thread(target=self._work, name="cutline-frame", daemon=True)
                    self._workers.append(worker)
                    worker.start()
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._in_order:  # a video's packets are sent once only if its frames start in order
                if (job := self._jobs.get()) is None:
                    return
                frame, slot, future = job
                with suppress(Unavailable):
                    slot.acquire()  # first, since a frame's plan depends on what the server has in hand by then
            try:
                slot.acquire()
                future.set_result(self._run(frame, slot))
            except BaseException as error:
                future.set_exception(error)
            # The caller takes this answer before the next frame takes the processor.
            slot.on_release = lambda: None
            slot.release()
            with self._changed:
                self._done[future] = time.monotonic()
                self._changed.notify_all()
            del job, frame, future

    def _read(self, feed: Feed[Frame]) -> None:
        try:
            for frame in feed:
                with self._changed:
                    feed.waiting = [frame]
                    self._launch()
                    self._changed.wait_for(lambda: self._closed.is_set() or feed.is_live or not feed.waiting)
                    if self._closed.is_set():
                        return
        except BaseException as error:  # raised to the caller, after the feed's frames before it
            feed.error = error
        finally:
            with self._changed:
                feed.has_ended = True
                self._changed.notify_all()

    def _next_feed(self) -> Feed[Frame] | None:
        """Waits for the feed whose answer has been ready longest. Returns None at the end, or raises a feed's error."""
        while not (self._closed.is_set() and not self._in_flight):
            drained = [one for one in self._feeds if one.has_ended and not (one.flying or one.waiting)]
            for error in filter(None, (one.error for one in drained)):
                raise error
            if ready := [one for one in self._feeds if one.flying and one.flying[0] in self._done]:
                return min(ready, key=lambda one: self._done[one.flying[0]])
            if len(drained) == len(self._feeds):
                break
            self._changed.wait()
        return None

    def answers(self) -> Generator[Answer, None, None]:
        """Starts the feeds, yields their answers as they come, and closes the stream at the end."""
        try:
            for reader in self._readers:
                reader.start()
            while not self._closed.is_set():
                asked_at = time.monotonic()
                with self._changed:
                    if not (feed := self._next_feed()):
                        break
                    future = feed.flying.popleft()
                    done_at, has_newer = self._done.pop(future), feed.flying or feed.waiting
                    is_stale = isinstance(future.exception(), Superseded)
                    if not is_stale:
                        answer = future.result()
                        is_stale = (
                            bool(has_newer) and done_at < asked_at - _STALE_S and feed.may_skip(done_at)
                        )
                    # A feed that loses an answer gets its turn back.
                    feed.turn = feed.answered_turn = feed.answered_turn if is_stale else next(self._turns)
                    feed.skipped_at = min(feed.skipped_at, time.monotonic()) if is_stale else math.inf
                    self._allowed += self._growth
                    self._launch()
                if not is_stale:
                    yield answer
        finally:
            self.close()

    def close(self) -> None:
        """Cancels the frames in flight, stops the feeds, and waits for the threads."""
        with self._changed:
            self._closed.set()
            for feed in self._feeds:
                feed.stopped.set()
            self._changed.notify_all()
        for _ in self._workers:
            self._jobs.put(None)
        until = time.monotonic() + _READER_GRACE_S
        for thread in (*self._workers, *self._readers):
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(until - time.monotonic(), 0) if thread in self._readers else None)


def as_arguments(frame: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Takes a tuple for positional arguments, a mapping for keywords, and anything else for the one argument."""
    if isinstance(frame, Mapping):
        return (), dict(frame)
    return (frame if type(frame) is tuple else (frame,)), {}
