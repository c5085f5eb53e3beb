"""Running estimates of the link, and of how far each machine is from its profile."""

from __future__ import annotations

import statistics
from collections import deque

from dag.planning.planner import Conditions
from edge_client.network.remote import Trip
from shared.options import Link

_TIMED_BYTES = 4096  # a smaller body says nothing about bandwidth
_TIMED_REPLY_BYTES = 128 * 1024  # and a smaller reply arrives in a read or two
_NOISE_MS = 1.0
_PAUSE_MS = 15.0  # a busy core at either end can hold an upload up for this long
_SLOWEST_MBPS = 1e-3


class Tracker:
    """Smooths noise, but jumps to a sample that is over `jump` times off, since that is a change."""

    def __init__(self, value: float, jump: float) -> None:
        self.value, self._jump, self.measured = value, jump, False

    def add(self, sample: float, noise: float = 0) -> None:
        """A rise of less than `noise` is no jump, whatever its ratio."""
        if self.measured and sample < self.value + noise:
            sample = min(sample, 2 * self.value)
        changed = not self.measured or not self.value / self._jump < sample < self.value * self._jump
        self.value = sample if changed else self.value + 0.25 * (sample - self.value)
        self.measured = True


class Typical:
    """The median of the last few samples, so that one pause moves no plan."""

    def __init__(self, value: float) -> None:
        self._samples = deque([value] * 2, maxlen=5)
        self.value = value

    def add(self, sample: float) -> None:
        self._samples.append(sample)
        self.value = statistics.median(self._samples)


class Estimates:
    """Until it is measured, the link is taken to be slow, so that a first deadline is generous."""

    def __init__(self) -> None:
        self._up = Tracker(8e-3, jump=2.5)  # milliseconds per byte
        self._down_over_up: float | None = None
        self._rtt_ms = 300.0
        self._pings: deque[float] = deque(maxlen=3)
        self.queue = Typical(0)
        self.device = Typical(1)
        self.server = Typical(1)
        self.rtt_in_doubt = False

    @property
    def link(self) -> Link:
        rate = max(8e-3 / self._up.value, _SLOWEST_MBPS)
        down = max(rate / self._down_over_up, _SLOWEST_MBPS) if self._down_over_up else None
        return Link(bandwidth_mbps=rate, rtt_ms=self._rtt_ms, downlink_mbps=down)

    def conditions(self, size_factor: float) -> Conditions:
        return Conditions(self.link, self.queue.value, self.device.value, self.server.value, size_factor)

    def add_ping(self, trip: Trip) -> None:
        self._pings.append(trip.network_ms)
        self._rtt_ms = statistics.median_low(self._pings)
        self.rtt_in_doubt = False

    def add_trip(self, trip: Trip, overlapped: bool = False) -> bool:
        """The server's view of an upload misses any buffering before it, so what the RTT leaves counts too.

        Behind this device's other requests, only the server's view is the link's.
        Returns whether the trip was large enough to tell the bandwidth.
        """
        unexplained_ms = max(trip.network_ms - trip.receive_ms - trip.download_ms, 0)
        if not overlapped and (not self._pings or unexplained_ms < self._rtt_ms):
            self._rtt_ms = unexplained_ms if not self._pings else (self._rtt_ms + unexplained_ms) / 2
        extra_ms = 0 if overlapped else unexplained_ms - self._rtt_ms
        self.rtt_in_doubt |= extra_ms > 10 + 0.25 * (self._rtt_ms + trip.receive_ms)
        timed_reply = trip.received_bytes >= _TIMED_REPLY_BYTES
        if trip.sent_bytes >= _TIMED_BYTES:
            upload_ms = (
                trip.receive_ms + (0 if timed_reply or overlapped else trip.download_ms) + max(extra_ms, 0)
            )
            size_bytes = trip.sent_bytes + (0 if timed_reply or overlapped else trip.received_bytes)
            # Too quick to time is still proof that the link is at least this fast.
            if upload_ms > _NOISE_MS or _NOISE_MS / size_bytes < self._up.value:
                self._up.add(max(upload_ms, _NOISE_MS / 4) / size_bytes, _PAUSE_MS / size_bytes)
        if timed_reply:
            self._down_over_up = max(trip.download_ms, _NOISE_MS / 4) / trip.received_bytes / self._up.value
        return trip.sent_bytes >= _TIMED_BYTES

    def forget_bandwidth(self) -> None:
        self._up.measured = False

    def add_timeout(self, sent_bytes: int, waited_ms: float) -> None:
        """The link was at best this fast. If it was the server that stalled, the next probe corrects it."""
        if sent_bytes >= _TIMED_BYTES:
            self._up.value = max(self._up.value, (waited_ms - self._rtt_ms) / sent_bytes)
