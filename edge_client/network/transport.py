"""An httpx transport with an overall deadline. httpx's own timeouts restart with every byte that trickles in."""

from __future__ import annotations

import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpcore
import httpx

_KEEP_ALIVE_S = 300
_CONNECT_S = 5.0  # connecting cannot be cancelled, so it is always bounded
_current = threading.local()


class Patience:
    """When to give up on a request: at a time, or as soon as another thread says so."""

    def __init__(self, seconds: float = float("inf")) -> None:
        self.until = time.perf_counter() + seconds
        self.socket: socket.socket | None = None
        self.cancelled = threading.Event()

    @property
    def left_s(self) -> float:
        return 0 if self.cancelled.is_set() else self.until - time.perf_counter()

    def cancel(self) -> None:
        self.cancelled.set()
        if blocked := self.socket:
            with suppress(OSError):
                socket.socket.shutdown(
                    blocked, socket.SHUT_RDWR
                )  # below TLS, whose state is the other thread's


@contextmanager
def limited_by(patience: Patience) -> Iterator[None]:
    """Bound every socket operation that this thread makes."""
    _current.patience = patience
    try:
        yield
    finally:
        patience.socket = None


def _timeout(per_operation: float | None, on: socket.socket | None = None) -> float:
    patience: Patience = _current.patience
    patience.socket = on
    if patience.left_s <= 0:
        raise httpcore.TimeoutException
    return min(patience.left_s, per_operation or 1e6)


class _Stream(httpcore.NetworkStream):
    def __init__(self, inner: httpcore.NetworkStream) -> None:
        self._inner = inner
        self._socket = inner.get_extra_info("socket")

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return self._inner.read(max_bytes, _timeout(timeout, self._socket))

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        rest = memoryview(buffer)  # httpcore's own loop copies what is left after every partial send
        try:
            while rest:
                self._socket.settimeout(_timeout(timeout, self._socket))
                rest = rest[self._socket.send(rest) :]
        except TimeoutError as error:
            raise httpcore.WriteTimeout from error
        except OSError as error:
            raise httpcore.WriteError(error) from error

    def close(self) -> None:
        self._inner.close()

    def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> _Stream:
        return _Stream(self._inner.start_tls(ssl_context, server_hostname, _timeout(timeout)))

    def get_extra_info(self, info: str) -> Any:
        return self._inner.get_extra_info(info)


class _Backend(httpcore.SyncBackend):
    """A name lookup has no timeout, so the last address that worked is used for as long as it does."""

    _address: str | None = None

    def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *args: Any, **kwargs: Any
    ) -> _Stream:
        address, self._address = self._address or host, None
        stream = super().connect_tcp(address, port, _timeout(timeout or _CONNECT_S), *args, **kwargs)
        with suppress(OSError):
            self._address = stream.get_extra_info("server_addr")[0]
        return _Stream(stream)


class _Body(httpx.SyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        return self._response.iter_stream()

    def close(self) -> None:
        self._response.close()


class DeadlineTransport(httpx.BaseTransport):
    """Use it inside `limited_by`. It raises httpcore's errors."""

    def __init__(self, context: ssl.SSLContext | None) -> None:
        self._pool = httpcore.ConnectionPool(
            ssl_context=context,
            max_connections=None,
            max_keepalive_connections=32,
            keepalive_expiry=_KEEP_ALIVE_S,
            network_backend=_Backend(),
        )

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        target = httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)
        response = self._pool.handle_request(
            httpcore.Request(
                request.method,
                target,
                headers=request.headers.raw,
                content=request.content,
                extensions=request.extensions,
            )
        )
        return httpx.Response(response.status, headers=response.headers, stream=_Body(response))

    def close(self) -> None:
        self._pool.close()
