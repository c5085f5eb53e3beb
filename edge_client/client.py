"""A connection to one served model, from first contact to close."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from dag.bundle.calls import Arguments
from dag.bundle.manifest import Outline
from dag.bundle.reader import Bundle
from edge_client.call import Result, run_call
from edge_client.monitor import THREAD_NAME
from edge_client.network.remote import Outdated
from edge_client.routing.plan import Use
from edge_client.session import Session
from edge_client.stream import Slot, Stream
from edge_client.versions import OneVersion
from shared.errors import BadOption

_ONE_CALLER = threading.RLock()

Frame = TypeVar("Frame")
Answer = TypeVar("Answer")


class Client:
    """Safe to use from several threads."""

    def __init__(self, versions: OneVersion) -> None:
        self._versions, self._pid = versions, os.getpid()
        self._streams: weakref.WeakSet[Stream[Any, Any]] = weakref.WeakSet()

    @property
    def _session(self) -> Session:
        return self._versions.session

    @property
    def bundle(self) -> Bundle | None:
        return self._session.bundle

    def bundle_for_photos(self) -> Bundle | None:
        """That of the next call. From now on, the client follows no version that lacks preprocessing."""
        self._versions.takes_photos = True
        with self._turn():
            return self._versions.for_call().bundle

    def _turn(self) -> AbstractContextManager[Any]:
        return _ONE_CALLER if self._session.runner.stays_on_caller else nullcontext()

    @property
    def outline(self) -> Outline:
        """From the user's own model, for as long as the bundle is unknown."""
        if self.bundle:
            return self.bundle.manifest.outline
        from dag.pytorch.outline import outline_of

        assert self._versions.model is not None
        return outline_of(self._versions.model)

    @property
    def cuts(self) -> list[str]:
        return self._session.runner.cuts

    def as_taken(self, arguments: Arguments) -> Arguments:
        """Arrays that were read from a file, as the model takes them."""
        return self._session.runner.as_taken(arguments)

    def run(self, arguments: Arguments, slot: Slot | None = None) -> Result:
        """`slot` is given for the frames of a stream."""
        if self._versions.remote.closed.is_set():
            raise BadOption("This split model is closed. Call cutline.connect again.")
        if os.getpid() != self._pid:  # two processes on one socket would read each other's answers
            raise BadOption(
                "This split model was connected before a fork. Call cutline.connect in each process."
            )
        versions, slot = self._versions, slot or Slot()
        with self._turn():
            session = versions.for_call()
            try:
                return run_call(session, arguments, slot, versions.reporter)
            except Outdated as error:
                slot.acquire()
                return run_call(versions.catch_up(session, error), arguments, slot, versions.reporter)

    def stream(
        self, frames: Iterable[Frame], run: Callable[[Frame, Slot], Answer], latest: bool = False
    ) -> Generator[Answer, None, None]:
        if self._session.runner.stays_on_caller:
            return (run(frame, Slot()) for frame in frames)
        use: Use = "latest" if latest else "stream"
        stream = Stream(frames, run, lambda: self._session.router.frames_in_flight(use), use)
        self._streams.add(stream)
        return stream.answers()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        # The collector runs here, maybe under one of our locks.
        if threading.current_thread().name == THREAD_NAME:
            threading.Thread(target=self.close, daemon=True).start()
            return
        for stream in list(self._streams):
            stream.close()
        self._versions.close()
