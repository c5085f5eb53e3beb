"""A TCP proxy that makes loopback behave like a slower link. It delays and paces, and drops nothing.

It runs as a process of its own, so that it shares no interpreter lock with the client that it delays. Its arguments
are the target's host and port. Each line of its input is a link as JSON, or null for no change, and is answered with
its status. It ends when its input closes.
"""

from __future__ import annotations

import bisect
import json
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

PACKET_BYTES = 1500
_TICK_S = 0.002  # data is handed on in slices of about this much link time
_BUFFERED_SLICES = 2048


class _Wire:
    """One direction of the link, which all connections share. A trace says when each packet may pass, and repeats."""

    def __init__(self, mbps: float, trace_ms: Sequence[int] = ()) -> None:
        self._bytes_per_s, self._trace_ms = mbps * 1e6 / 8, trace_ms
        self.slice_bytes = (
            PACKET_BYTES if trace_ms else int(min(max(self._bytes_per_s * _TICK_S, 512), 2**20))
        )
        self._started = self._free_at = time.perf_counter()
        self._used_bytes = 0  # of the trace's capacity, counted from its start
        self._lock = threading.Lock()

    def send(self, size_bytes: int, now: float) -> float:
        """Queues this many bytes, and returns the time at which the last of them will have left."""
        with self._lock:
            if not self._trace_ms:
                self._free_at = max(self._free_at, now) + size_bytes / self._bytes_per_s
                return self._free_at
            trace, period_ms = self._trace_ms, self._trace_ms[-1]
            laps, into_ms = divmod((now - self._started) * 1000, period_ms)
            missed = int(laps) * len(trace) + bisect.bisect_left(trace, into_ms)
            self._used_bytes = max(self._used_bytes, missed * PACKET_BYTES) + size_bytes
            laps, packet = divmod((self._used_bytes - 1) // PACKET_BYTES, len(trace))
            return self._started + (laps * period_ms + trace[packet]) / 1000


class _Proxy:
    """Relays each connection to the target, with a thread that reads and one that writes in each direction."""

    def __init__(self, target: tuple[str, int]) -> None:
        self._target, self.up_bytes = target, 0
        self.listener = socket.create_server(("127.0.0.1", 0))

    def reshape(
        self, bandwidth_mbps: float, downlink_mbps: float | None, rtt_ms: float, trace_ms: Sequence[int]
    ) -> None:
        self._wires = _Wire(bandwidth_mbps, trace_ms), _Wire(downlink_mbps or bandwidth_mbps)
        self._delay_s = rtt_ms / 2000

    def accept(self) -> None:
        while True:
            threading.Thread(target=self._relay, args=(self.listener.accept()[0],), daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            threads = []
            for direction, (source, sink) in enumerate(((client, server), (server, client))):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                slices: queue.Queue[tuple[float, bytes]] = queue.Queue(_BUFFERED_SLICES)
                threads.append(
                    threading.Thread(target=self._read, args=(source, direction, slices), daemon=True)
                )
                threads.append(threading.Thread(target=self._write, args=(sink, slices), daemon=True))
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def _read(self, source: socket.socket, direction: int, slices: queue.Queue[tuple[float, bytes]]) -> None:
        """Queues slices with their due times. It reads at the link's pace, so the sender's own buffer holds the rest."""
        with suppress(OSError):
            while data := source.recv(self._wires[direction].slice_bytes):
                # The link may have been reshaped during the read.
                now, wire = time.perf_counter(), self._wires[direction]
                self.up_bytes += 0 if direction else len(data)
                for start in range(0, len(data), wire.slice_bytes):
                    part = data[start : start + wire.slice_bytes]
                    left_at = wire.send(len(part), now)
                    slices.put((left_at + self._delay_s, part))
                time.sleep(max(left_at - time.perf_counter() - 10 * _TICK_S, 0))
        slices.put((time.perf_counter() + self._delay_s, b""))

    def _write(self, sink: socket.socket, slices: queue.Queue[tuple[float, bytes]]) -> None:
        while True:
            due, data = slices.get()
            if (wait_s := due - time.perf_counter()) > 0:
                time.sleep(wait_s)
            with suppress(OSError):
                sink.sendall(data) if data else sink.shutdown(socket.SHUT_WR)
            if not data:
                return


def _main(host: str, port: str) -> None:
    proxy = _Proxy((host, int(port)))
    threading.Thread(target=proxy.accept, daemon=True).start()
    for link in map(json.loads, sys.stdin):
        if link:
            proxy.reshape(**link)
        status = {"port": proxy.listener.getsockname()[1], "up_bytes": proxy.up_bytes}
        os.write(sys.stdout.fileno(), f"{json.dumps(status)}\n".encode())


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # its owner has gone
        _main(*sys.argv[1:])
