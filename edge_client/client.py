"""A connection to one served model, from first contact to close."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from dag.bundle.calls import Arguments
from dag.graph.nodes import OUTPUT
from dag.pytorch.modules import evaluating
from edge_client.adapt.pilot import Use
from edge_client.device import Device
from edge_client.exchange import Result
from edge_client.network.cache import recall
from edge_client.network.remote import Remote
from edge_client.network.transport import Patience
from edge_client.session import Session
from edge_client.stream import Stream, Turn
from shared.errors import BadOption, CutlineError, Unavailable
from shared.messages import Stages
from shared.options import Connection, Goal, Run

log = logging.getLogger("cutline")

_FIRST_CONTACT_S = (
    3.0  # for a device that can start alone; any other waits as long as the server keeps talking
)
_RETRY_S = 1.0

Frame = TypeVar("Frame")
Answer = TypeVar("Answer")


class Client:
    """Finds the bundle, from the server or the cache. With its own model it answers even before that."""

    def __init__(
        self, remote: Remote, model: nn.Module | None, run: Run, goal: Goal, connection: Connection
    ) -> None:
        self.remote, self._model, self._options = remote, model, (run, goal, connection)
        self.session: Session | None = None
        self._trouble: CutlineError | None = None
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._seeker = threading.Thread(target=self._seek, name="cutline-seeker", daemon=True)
        self._streams: weakref.WeakSet[Stream[Any, Any]] = weakref.WeakSet()
        remembered = recall(remote) if connection.fallback else None
        # Without a bundle, the whole model's need for memory is unknown, so a limit rules that out.
        stands_alone = model is not None and connection.fallback and goal.max_memory_mb is None
        try:
            self._attach(Patience(_FIRST_CONTACT_S) if remembered or stands_alone else Patience())
            return
        except Unavailable as outage:
            if stands_alone:
                self._trouble = outage
                self._seeker.start()
            elif remembered:
                self.session = Session(
                    Device(remote, remembered, model, run, connection.edge, goal.max_memory_mb),
                    *self._options,
                    outage,
                )
            else:
                raise
            log.warning("%s Running on this device until it answers.", outage)

    def _attach(self, patience: Patience) -> None:
        run, goal, connection = self._options
        info = self.remote.info(patience)
        if info.precision != "float32":
            log.warning(
                "The server computes in %s, which agrees with float32 to %.5f.",
                info.precision,
                info.precision_agreement,
            )
        self.session = Session(
            Device(self.remote, info, self._model, run, connection.edge, goal.max_memory_mb),
            *self._options,
            None,
        )

    def _seek(self) -> None:
        while self.session is None and not self._closed.wait(_RETRY_S):
            try:
                self._attach(Patience())
            except CutlineError as error:
                self._trouble = error
                self._closed.wait(
                    error.retry_after_s or 0 if isinstance(error, Unavailable) else 5 * _RETRY_S
                )
            except Exception:  # such as a full disk; without this thread the server would never be found
                log.exception("Cutline could not set up for the server, and will try again.")
                self._closed.wait(5 * _RETRY_S)

    def as_taken(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Tensors that were read from a file, as the model takes them."""
        if self.session:
            return self.session.device.runner.as_taken(args, kwargs)
        return tuple(args), dict(kwargs)

    def run(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        patience: Patience | None = None,
        turn: Turn | None = None,
    ) -> Result:
        if self._closed.is_set():
            raise BadOption("This split model is closed. Call cutline.connect again.")
        if os.getpid() != self._pid:  # two processes on one socket would read each other's answers
            raise BadOption(
                "This split model was connected before a fork. Call cutline.connect in each process."
            )
        if self.session:
            return self.session.run(args, kwargs, patience, turn)
        assert self._model is not None and self._trouble is not None
        if not isinstance(self._trouble, Unavailable):
            raise type(self._trouble)(str(self._trouble))
        if turn:
            turn.hold(True)
        with evaluating(self._model):
            started = time.perf_counter()
            output = self._model(*args, **kwargs)
        total_ms = (time.perf_counter() - started) * 1000
        timings = dict(Stages(device=total_ms, total=total_ms))
        return Result(
            output, OUTPUT, "raw", {"device": "hooks", "server": None}, 0, True, timings, str(self._trouble)
        )

    def stream(
        self,
        frames: Iterable[Frame],
        run: Callable[[Frame, Patience, Turn], Answer],
        latest: bool = False,
    ) -> Generator[Answer, None, None]:
        use: Use = "latest" if latest else "stream"
        stream = Stream(
            frames, run, lambda: self.session.pilot.frames_in_flight(use) if self.session else 2, latest
        )
        self._streams.add(stream)
        return stream.answers()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._closed.set()
        for stream in list(self._streams):
            stream.close()
        self.remote.cancel()
        if self._seeker.is_alive() and self._seeker is not threading.current_thread():
            self._seeker.join()
        if self.session:
            self.session.scout.stop()
        self.remote.close()
