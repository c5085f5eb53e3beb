"""An httpx transport with one deadline over all of a request, from the name lookup to the reply's last byte.

httpx's own timeouts start again with every byte, so a link that trickles never trips them.
"""

from __future__ import annotations

import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import httpcore
import httpx

from edge_client.network.address import proxy_for, tls_context

_POLL_S = 0.1  # how soon a waiting request notices that its deadline has changed
_CONNECT_S = 10.0
_MAX_AGE_S = 300  # even a busy connection is replaced, so that it follows a name to its new address
_MAX_IDLE = 32

Value = TypeVar("Value")
# A deadline gives the seconds that are left. It is asked often, so it may move or be cancelled.
Deadline = Callable[[], float]
FAILURES = (OSError, httpcore.ProtocolError, httpcore.ProxyError, httpx.RequestError, httpx.InvalidURL)


def within(seconds: float) -> Deadline:
    until = time.perf_counter() + seconds
    return lambda: until - time.perf_counter()


def _next_wait_s(deadline: Deadline) -> float:
    if (left_s := deadline()) <= 0:
        raise TimeoutError
    return min(left_s, _POLL_S)


class Transport(httpx.BaseTransport):
    """The connections to one origin. A request's extensions hold its `deadline`, and the `silence_s` that bounds each wait.

    httpcore's pool is not used: it closes connections under the threads that read them, and it takes a lock,
    whereas a collection may close the client on any thread, at any moment.
    """

    def __init__(self, url: httpx.URL, ca_file: Path | None, tunnel: tuple[str, int] | None = None) -> None:
        self._context = tls_context(ca_file) if url.scheme == "https" else None
        self.proxy, self._tunnel = None if tunnel else proxy_for(url), tunnel
        self._origin = {"scheme": url.raw_scheme, "host": url.raw_host, "port": url.port}
        self._idle: list[_Connection] = []
        self._closed = False

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        """Sends a request, and returns before the body is read. This and the reading both raise `FAILURES`."""
        url = httpcore.URL(**self._origin, target=request.url.raw_path)  # type: ignore[arg-type]
        if kept := self._take():
            try:
                return self._exchange(kept, url, request)
            except (ConnectionError, ssl.SSLError, httpcore.RemoteProtocolError):
                self.drop_idle()  # it had gone stale, and each of Cutline's requests is safe to repeat
        link = _Socket(self._tunnel)
        maker = httpcore.ConnectionPool(self._context, self.proxy, network_backend=link)
        return self._exchange((maker.create_connection(url.origin), link), url, request)

    def _exchange(self, connection: _Connection, url: httpcore.URL, request: httpx.Request) -> httpx.Response:
        http, link = connection
        link.limits = request.extensions
        try:
            reply = http.handle_request(
                httpcore.Request(request.method, url, headers=request.headers.raw, content=request.stream)
            )
        except BaseException:
            link.close()
            raise
        body = _Body(reply, lambda: self._keep(connection))
        return httpx.Response(reply.status, headers=reply.headers, stream=body, extensions=reply.extensions)

    def _take(self) -> _Connection | None:
        with suppress(IndexError):
            while True:
                _, link = connection = self._idle.pop()
                if link.is_fresh():
                    return connection
                link.close()
        return None

    def _keep(self, connection: _Connection) -> None:
        http, link = connection
        link.limits = {}  # a deadline may refer to its whole call
        if http.is_idle() and len(self._idle) < _MAX_IDLE:
            self._idle.append(connection)
        else:
            link.close()
        if self._closed:
            self.drop_idle()

    def drop_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[1].close()

    def close(self) -> None:
        """Closes the idle connections. Requests that are under way close their own as they end."""
        self._closed = True
        self.drop_idle()


class _Body(httpx.SyncByteStream):
    def __init__(self, reply: httpcore.Response, done: Callable[[], None]) -> None:
        self._reply, self._done = reply, done

    def __iter__(self) -> Iterator[bytes]:
        return self._reply.iter_stream()

    def close(self) -> None:
        self._reply.close()
        self._done()


class _Socket(httpcore.NetworkBackend, httpcore.NetworkStream):
    """One connection's socket, which waits within the `limits` of the request that has it."""

    def __init__(self, tunnel: tuple[str, int] | None) -> None:
        self.limits: dict[str, Any] = {}
        self._tunnel, self._opened = tunnel, time.monotonic()
        self._socket: Any = None
        self._unsent: list[bytes] = []

    def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> _Socket:
        """Connects within the deadline. That takes a thread of its own, since a name lookup has no timeout."""
        opening: futures.Future[socket.socket] = futures.Future()
        address, deadline = self._tunnel or (host, port), self.limits["deadline"]

        def work() -> None:
            try:
                opening.set_result(socket.create_connection(address, _CONNECT_S))
            except Exception as error:  # a name may also fail to encode
                opening.set_exception(error if isinstance(error, OSError) else OSError(error))

        _next_wait_s(deadline)
        threading.Thread(target=work, name="cutline-connect", daemon=True).start()
        try:
            while not futures.wait([opening], _next_wait_s(deadline)).done:
                pass
        except BaseException:
            opening.add_done_callback(lambda late: None if late.exception() else late.result().close())
            raise
        self._socket = opening.result()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self

    def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> _Socket:
        self._socket = ssl_context.wrap_socket(
            self._socket, server_hostname=server_hostname, do_handshake_on_connect=False
        )
        self._wait_for(self._socket.do_handshake)
        return self

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        """Holds the bytes back until the reply is asked for. A head that left on its own would wake the server twice."""
        self._unsent.append(buffer)

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._unsent:
            rest, self._unsent = memoryview(b"".join(self._unsent)), []
            with suppress(ConnectionError, ssl.SSLError):  # a refusal may have come before the body was sent
                while rest:
                    rest = rest[self._wait_for(self._socket.send, rest) :]
        return self._wait_for(self._socket.recv, max_bytes)

    def _wait_for(self, operation: Callable[..., Value], *arguments: Any) -> Value:
        silence = within(self.limits["silence_s"])
        while True:
            self._socket.settimeout(min(_next_wait_s(self.limits["deadline"]), _next_wait_s(silence)))
            try:
                return operation(*arguments)
            except TimeoutError as error:
                if error.errno:  # the kernel has given the connection up
                    raise

    def is_fresh(self) -> bool:
        """Returns whether an idle connection is young and still open. A closed one has its end to read."""
        self._socket.setblocking(False)
        try:
            self._socket.recv(1)
        except (BlockingIOError, ssl.SSLWantReadError):
            return time.monotonic() - self._opened < _MAX_AGE_S
        except OSError:
            pass
        return False

    def close(self) -> None:
        if self._socket:
            self._socket.close()


_Connection = tuple[httpcore.ConnectionInterface, _Socket]
