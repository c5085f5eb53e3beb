"""A loopback relay that fails on demand, for the resilience benchmark and the client's tests."""

from __future__ import annotations

import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_KEPT_BYTES = 1000


class FaultyLink:
    """Set `mode` at any time: pass, black_hole, trickle, cut_request, cut_reply, flip_request or flip_reply.

    `canned` answers instead. Both strike only the requests whose head passes `only`.
    """

    def __init__(self, port: int) -> None:
        self.target_port = port
        self.mode = "pass"
        self.canned: bytes | None = None
        self.only: Callable[[bytes], bool] = lambda head: True
        self.cut_after_bytes = 200
        # One bit, and then the mode ends.
        self.flip_at: Callable[[bytes], int] = lambda data: 8 * len(data) - 1
        self._dead_below = 0
        self.connections = self.down_bytes = 0
        self.requests: list[tuple[float, bytearray]] = []  # when each began, and its first and last bytes
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> FaultyLink:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def change_network(self) -> None:
        """The connections that are open go silent, and new ones work."""
        self._dead_below = self.connections

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        number, struck = self.connections, [True]
        self.connections += 1
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self.target_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # close resets
            down = threading.Thread(
                target=self._pump, args=(server, client, False, number, struck), daemon=True
            )
            down.start()
            self._pump(client, server, True, number, struck)
            down.join()

    def _pump(
        self, source: socket.socket, sink: socket.socket, upward: bool, number: int, struck: list[bool]
    ) -> None:
        allowance, swallowing, seen = None, False, bytearray()
        with suppress(OSError):
            while data := source.recv(65536):
                starts = upward and data.startswith((b"GET /", b"POST /", b"PUT /"))
                if starts:
                    self.requests.append((time.monotonic(), seen := bytearray()))
                    struck[0] = self.only(data.partition(b"\r\n\r\n")[0])
                if upward:
                    seen += data
                    del seen[_KEPT_BYTES:-_KEPT_BYTES]
                mode = self.mode if struck[0] else "pass"
                if upward and self.canned and struck[0]:
                    source.sendall(self.canned if starts else b"")
                    continue
                # For good, since what follows a gap would be a corrupt stream.
                swallowing |= mode == "black_hole" or number < self._dead_below
                if swallowing:
                    continue
                if mode == ("flip_request" if upward else "flip_reply") and (
                    bit := self.flip_at(data)
                ) < 8 * len(data):
                    self.mode, damaged = "pass", bytearray(data)
                    damaged[bit // 8] ^= 1 << bit % 8
                    data = bytes(damaged)
                if mode == ("cut_request" if upward else "cut_reply"):
                    allowance = self.cut_after_bytes if allowance is None else allowance
                    data, allowance = data[:allowance], max(allowance - len(data), 0)
                for piece in (
                    [data[i : i + 1] for i in range(len(data))]
                    if mode == "trickle" and not upward
                    else [data]
                ):
                    sink.sendall(piece)
                    time.sleep(0.05 if mode == "trickle" else 0)
                if not upward:
                    self.down_bytes += len(data)
                if allowance == 0:
                    time.sleep(0.02)  # lets what was sent arrive before the reset
                    break
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
