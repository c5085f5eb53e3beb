"""A connection to one served model, from first contact to close."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from dag.bundle.calls import Arguments
from dag.bundle.reader import Bundle
from dag.planning.candidates import Candidate
from edge_client.call import Result, run_call
from edge_client.device import Device
from edge_client.monitor import PING_S, Background
from edge_client.network.cache import CachedBundle, recall, remember
from edge_client.network.remote import NO_DEADLINE, Remote
from edge_client.network.transport import Deadline, within
from edge_client.routing.plan import Use
from edge_client.routing.probes import PING
from edge_client.session import Session, open_session, session_without_bundle
from edge_client.stream import Slot, Stream
from shared.errors import BadOption, CutlineError, NoStorage, Unavailable
from shared.options import ClientOptions

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger("cutline")

# For a device that can start alone; any other waits as long as the server keeps talking.
_FIRST_CONTACT_S, _FIRST_FILES_S = 3.0, 10.0
_REPEATS_IN_A_CALL = 3
_ONE_CALLER = threading.RLock()

Frame = TypeVar("Frame")
Answer = TypeVar("Answer")


def find_bundle(
    remote: Remote, contact: Deadline = NO_DEADLINE, files: Deadline = NO_DEADLINE
) -> CachedBundle:
    info = remote.info(contact)
    if info.precision != "float32":
        log.warning(
            "The server computes in %s, which agrees with float32 to %.5f.",
            info.precision,
            info.precision_agreement,
        )
    cache = CachedBundle(remote, info, files)
    remember(remote, info)
    return cache


class Client:
    """Safe to use from several threads. It takes `remote` over."""

    def __init__(
        self,
        remote: Remote,
        model: nn.Module | None,
        options: ClientOptions,
        device: Device | None = None,
        fixed: Candidate | None = None,
    ) -> None:
        """Without a `device`, it finds the bundle on the server or in the cache, or else starts with `model` alone."""
        self._remote, self._model, self._options = remote, model, options
        self._pid, self._owns_bundle = os.getpid(), device is None
        self._lock = threading.Lock()  # held to replace the session
        self._streams: weakref.WeakSet[Stream[Any, Any]] = weakref.WeakSet()
        self._found: CachedBundle | None = None
        self._finder: Background | None = None
        try:
            self._session = open_session(device, remote, options, fixed=fixed) if device else self._start()
        except BaseException:
            remote.close()
            raise
        if self._session.bundle is None:
            self._finder = Background(self._find)

    def _start(self) -> Session:
        remote, model, options = self._remote, self._model, self._options
        remembered = recall(remote) if options.connection.fallback else None
        # Without a bundle, the whole model's need for memory is unknown, so a limit rules that out.
        alone = model if options.connection.fallback and options.goal.max_memory_mb is None else None
        contact = within(_FIRST_CONTACT_S) if remembered or alone is not None else NO_DEADLINE
        try:
            cache = find_bundle(remote, contact, NO_DEADLINE if alone is None else within(_FIRST_FILES_S))
            return open_session(Device(cache, model, options), remote, options)
        except (Unavailable, NoStorage) as outage:
            if alone is not None:
                session = session_without_bundle(alone, remote, outage)
            elif remembered:
                session = open_session(
                    Device(CachedBundle(remote, remembered), model, options), remote, options, outage
                )
            else:
                raise
            log.warning("%s Running on this device meanwhile.", outage)
            return session

    def _find(self) -> None:
        """In the background, which may download the bundle but must not touch the user's model."""
        session = self._session
        if session.bundle or self._found or self._lock.locked() or not session.router.look_is_due():
            return
        try:
            self._remote.probe(PING, within(PING_S))
            cache = find_bundle(self._remote)
            if not self._options.placement.runs_own_model:
                cache.fetch(cache.layer_files(cache.graph.args))
            self._found = cache
        except CutlineError as error:
            session.router.server_failed(error)

    def _adopt_bundle(self) -> None:
        """In one of the user's calls, since it checks and times the model. Other calls carry on without it."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            cache, self._found = self._found, None
            if cache and not self._remote.closed.is_set():
                device, outage = (
                    Device(cache, self._model, self._options),
                    Unavailable("The server is not ready yet."),
                )
                self._session = open_session(device, self._remote, self._options, outage, _REPEATS_IN_A_CALL)
        except CutlineError as error:
            self._session.router.server_failed(error, refused=not isinstance(error, Unavailable | NoStorage))
        finally:
            self._lock.release()

    @property
    def bundle(self) -> Bundle | None:
        return self._session.bundle

    @property
    def cuts(self) -> list[str]:
        return self._session.runner.cuts

    def as_taken(self, arguments: Arguments) -> Arguments:
        """Arrays that were read from a file, as the model takes them."""
        return self._session.runner.as_taken(arguments)

    def run(self, arguments: Arguments, slot: Slot | None = None) -> Result:
        """`slot` is given for the frames of a stream."""
        if self._remote.closed.is_set():
            raise BadOption("This split model is closed. Call cutline.connect again.")
        if os.getpid() != self._pid:  # two processes on one socket would read each other's answers
            raise BadOption(
                "This split model was connected before a fork. Call cutline.connect in each process."
            )
        with _ONE_CALLER if self._session.runner.stays_on_caller else nullcontext():
            if self._found:
                self._adopt_bundle()
            return run_call(self._session, arguments, slot or Slot())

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
        for stream in list(self._streams):
            stream.close()
        self._remote.close()
        with self._lock:
            threads = self._finder, self._session.background
        for thread in filter(None, threads):
            thread.stop()
        if self._owns_bundle and isinstance(self.bundle, CachedBundle):
            self.bundle.close()
