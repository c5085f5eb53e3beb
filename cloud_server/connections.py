"""Keeping silent connections from using up the server's file descriptors."""

from __future__ import annotations

import asyncio
import math
import sys
import time
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shared.logs import BoundedLog

_log = BoundedLog(1)

HEAD_TIMEOUT_S = 10
_OTHER_FILES = 64  # for bundles, profiles and downloads


def most_connections() -> float:
    """Raises the process's limit on open files as far as it may, and returns how many connections that allows."""
    if sys.platform == "win32":
        return math.inf
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else hard  # macOS refuses more
    if soft == resource.RLIM_INFINITY:
        return math.inf
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit := max(soft, wanted), hard))
    return limit - min(_OTHER_FILES, limit // 2)


class TimedProtocol(HttpToolsProtocol):
    """Closes connections that send no request. uvicorn only times one between requests, so those would stay for good."""

    most: ClassVar[float] = math.inf
    _timer: asyncio.TimerHandle | None = None
    _in_body = False
    heard_at = 0.0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_head()
        if len(self.connections) > self.most:
            idle = (one for one in self.connections if isinstance(one, TimedProtocol) and one.is_idle())
            # Devices keep their connections between calls, so those that never sent a request go first.
            oldest = min(
                idle, key=lambda one: (one is self, one.cycle is not None, one.heard_at), default=self
            )
            oldest.drop(f"the limit of {self.most:,} connections is reached (see ulimit -n)")

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def on_headers_complete(self) -> None:
        self._in_body = True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_body = False
        super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        was_in_body = self._in_body
        super().data_received(data)
        self.heard_at = time.monotonic()
        if was_in_body or not self.is_idle():
            self._stop_timer()
        if not self.is_idle() or self._timer:
            return
        if was_in_body and not self._in_body:
            # The body outlasted its refusal, and made uvicorn forget that the connection is being kept.
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        else:
            self._await_head()

    def is_idle(self) -> bool:
        return (self.cycle is None or self.cycle.response_complete) and not self.transport.is_closing()

    def _await_head(self) -> None:
        self.heard_at = time.monotonic()
        self._timer = self.loop.call_later(
            HEAD_TIMEOUT_S, self.drop, f"it sent no request for {HEAD_TIMEOUT_S} s"
        )

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def drop(self, why: str) -> None:
        _log.warning("Closing an idle connection, as %s.", why)
        self.transport.abort()
