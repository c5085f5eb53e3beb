"""HTTP/1.1 on pooled connections, with one deadline over all of a request, from the name lookup on.

Libraries time each socket operation, which a trickling link never trips, and httpx alone took a slow device
as long as encoding its photo. The standard library parses the replies.
"""

from __future__ import annotations

import io
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager, suppress
from http.client import HTTPResponse, IncompleteRead
from typing import Any

_POLL_S = 0.1  # how soon a waiting request notices that its deadline has changed
_CONNECT_S = 10.0
_KEEP_ALIVE_S, _MAX_IDLE = 300, 32
_CHUNK_BYTES = 2**18

# The seconds that are left. It is asked often, so it may move or be cancelled.
Deadline = Callable[[], float]


def within(seconds: float) -> Deadline:
    until = time.perf_counter() + seconds
    return lambda: until - time.perf_counter()


def next_wait_s(deadline: Deadline) -> float:
    if (left_s := deadline()) <= 0:
        raise TimeoutError
    return min(left_s, _POLL_S)


class _Connection(io.RawIOBase):
    """A socket as one request sees it. `silence_s` bounds each wait for the other end."""

    def __init__(self, link: socket.socket, deadline: Deadline, silence_s: float) -> None:
        self._link, self._deadline, self._silence_s = link, deadline, silence_s

    def _wait_for(self, operation: Callable[[Any], int], buffer: Any) -> int:
        silence = within(self._silence_s)
        while True:
            self._link.settimeout(min(next_wait_s(self._deadline), next_wait_s(silence)))
            try:
                return operation(buffer)
            except TimeoutError as error:
                if error.errno:  # the kernel has given the connection up
                    raise

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._wait_for(self._link.send, rest) :]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._wait_for(self._link.recv_into, buffer)

    def makefile(self, _: str) -> io.BufferedReader[_Connection]:
        return io.BufferedReader(self)


def body_of(response: HTTPResponse) -> Iterator[bytes]:
    while chunk := response.read1(_CHUNK_BYTES):
        yield chunk
    if response.length:
        raise IncompleteRead(b"", response.length)
    response.read()  # marks an empty body as read


class Transport:
    """Raises OSError, of which TimeoutError is one, and http.client's HTTPException."""

    def __init__(self, host: str, port: int, context: ssl.SSLContext | None, certified_as: str) -> None:
        self._host, self._port, self._context, self._certified_as = host, port, context, certified_as
        self._address: str | None = None
        self._lock = threading.RLock()  # a collection may close the client on any thread, at any moment
        self._idle: list[tuple[socket.socket, float]] = []
        self._closed = False

    @contextmanager
    def request(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes,
        deadline: Deadline,
        silence_s: float,
    ) -> Iterator[HTTPResponse]:
        """The response, whose body is still to be read."""
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"{method} {target} HTTP/1.1\r\n{lines}content-length: {len(body)}\r\n\r\n"
        link, reusable = self._take() or self._connect(deadline), False
        try:
            connection = _Connection(link, deadline, silence_s)
            with suppress(ConnectionError, ssl.SSLError):  # a refusal may have come before the body was sent
                connection.send(head.encode() + body)
            with HTTPResponse(connection) as response:  # type: ignore[arg-type]
                response.begin()
                yield response
                reusable = response.isclosed() and not response.will_close
        except OSError:
            self._drop_idle()  # after a change of network they are all dead, and each would cost a deadline
            raise
        finally:
            with self._lock:
                if reusable and not self._closed and len(self._idle) < _MAX_IDLE:
                    self._idle.append((link, time.monotonic()))
                else:
                    link.close()

    def _take(self) -> socket.socket | None:
        with self._lock:
            while self._idle:
                link, since = self._idle.pop()
                if time.monotonic() - since < _KEEP_ALIVE_S and _is_open(link):
                    return link
                link.close()
        return None

    def _connect(self, deadline: Deadline) -> socket.socket:
        """On a thread of its own, since a name lookup takes no timeout."""
        opening: futures.Future[socket.socket] = futures.Future()

        def work() -> None:
            try:
                opening.set_result(self._open())
            except (OSError, UnicodeError) as error:
                opening.set_exception(error if isinstance(error, OSError) else OSError(error))

        next_wait_s(deadline)
        threading.Thread(target=work, name="cutline-connect", daemon=True).start()
        try:
            while not futures.wait([opening], next_wait_s(deadline)).done:
                pass
        except BaseException:
            opening.add_done_callback(lambda late: None if late.exception() else late.result().close())
            raise
        return opening.result()

    def _open(self) -> socket.socket:
        """The last address that worked is used for as long as it does, so a dead name server costs nothing."""
        address, self._address = self._address or self._host, None
        link = socket.create_connection((address, self._port), _CONNECT_S)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._context:
            link = self._context.wrap_socket(link, server_hostname=self._certified_as)
        self._address = link.getpeername()[0]
        return link

    def _drop_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop()[0].close()
        self._address = None

    def close(self) -> None:
        self._closed = True
        self._drop_idle()


def _is_open(link: socket.socket) -> bool:
    """An idle connection has nothing to read, unless the other end has closed it."""
    link.setblocking(False)
    try:
        link.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    return False
