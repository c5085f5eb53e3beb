"""Overlapping the calls of many frames, with results in order and a bounded number in flight."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from edge_client.network.transport import Patience

MAX_IN_FLIGHT = 8
_READER_GRACE_S = 2.0  # a reader blocked inside the caller's iterator cannot be interrupted

Frame = TypeVar("Frame")
Answer = TypeVar("Answer")


class Turn:
    """One frame's hold on the device, which computes for one frame at a time."""

    def __init__(self, device: threading.Lock, latest: bool) -> None:
        self._device, self._held = device, False
        self.latest = latest  # whether the stream wants its answers fresh, more than many

    def hold(self, wanted: bool) -> None:
        if wanted != self._held:
            self._device.acquire() if wanted else self._device.release()
            self._held = wanted


class Stream(Generic[Frame, Answer]):
    """A reader thread pulls frames, so a camera that blocks never delays an answer that is ready.

    A frame is in flight from when it is pulled until its answer is handed over. With `latest`, the reader
    never waits: it keeps only the newest frame that has no place yet.
    """

    def __init__(
        self,
        frames: Iterable[Frame],
        run: Callable[[Frame, Patience, Turn], Answer],
        window: Callable[[], int],
        latest: bool,
    ) -> None:
        self._frames, self._run, self._window, self._latest = iter(frames), run, window, latest
        self._changed = threading.Condition()
        self._device = threading.Lock()
        self._flying: deque[tuple[Future[Answer], Patience]] = deque()
        self._newest: list[Frame] = []
        self._error: BaseException | None = None
        self._exhausted = self._closed = False
        self._pool = ThreadPoolExecutor(MAX_IN_FLIGHT, "cutline-frame")
        self._reader = threading.Thread(target=self._read, name="cutline-frames", daemon=True)

    def _has_room(self) -> bool:
        # A frame that only waits for its turn grows stale, so `latest` goes without the spare one.
        return len(self._flying) < min(max(self._window() - self._latest, 1), MAX_IN_FLIGHT)

    def _launch(self) -> None:
        if self._newest and not self._closed and self._has_room():
            patience = Patience()
            self._flying.append((self._pool.submit(self._answer, self._newest.pop(), patience), patience))
            self._changed.notify_all()

    def _answer(self, frame: Frame, patience: Patience) -> Answer:
        turn = Turn(self._device, self._latest)
        try:
            return self._run(frame, patience, turn)
        finally:
            turn.hold(False)

    def _read(self) -> None:
        try:
            for frame in self._frames:
                with self._changed:
                    self._newest = [frame]
                    self._launch()
                    self._changed.wait_for(
                        lambda: self._closed or self._latest or (not self._newest and self._has_room())
                    )
                    if self._closed:
                        return
        except BaseException as error:  # raised to the caller, after the frames before it
            self._error = error
        finally:
            with self._changed:
                self._exhausted = True
                self._changed.notify_all()

    def answers(self) -> Generator[Answer, None, None]:
        self._reader.start()
        try:
            while True:
                with self._changed:
                    self._launch()
                    self._changed.wait_for(lambda: self._flying or self._exhausted or self._closed)
                    if self._closed or not self._flying:
                        break
                    future = self._flying[0][0]
                answer = future.result()
                with self._changed:
                    self._flying.popleft()
                    self._launch()
                    self._changed.notify_all()
                yield answer
            if self._error:
                raise self._error
        finally:
            self.close()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for _, patience in self._flying:
                patience.cancel()
            self._changed.notify_all()
        self._pool.shutdown(cancel_futures=True)
        if self._reader.is_alive() and self._reader is not threading.current_thread():
            self._reader.join(_READER_GRACE_S)


def as_arguments(frame: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple is positional arguments and a mapping is keywords; anything else is the one argument."""
    if isinstance(frame, Mapping):
        return (), dict(frame)
    return (frame if type(frame) is tuple else (frame,)), {}
