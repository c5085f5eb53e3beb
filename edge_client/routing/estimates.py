"""Running estimates of the link, and of how far each machine is from its profile."""

from __future__ import annotations

import math
import statistics
from collections import deque

from dag.planning.timing import Conditions
from edge_client.network.remote import Trip
from edge_client.routing.records import Record, Size
from shared.errors import DeadlineExceeded
from shared.options import Link

_TIMED_BYTES = 4096  # a smaller body says nothing about bandwidth
_TIMED_REPLY_BYTES = 128 * 1024  # and a smaller reply arrives in a read or two
_NOISE_MS = 1.0
_PAUSE_MS = 15.0  # a busy core at either end can hold an upload up for this long
_SLOWEST_MBPS = 1e-3
_TIMED_MS = 2.0  # a shorter run says nothing about a machine's speed
# A device that was this much slower than its profile, this long ago, may have cooled.
_SLOWED, _STALE_S = (1.3, 30.0)
_UPLOADS, _FADE = 12, 0.97  # how many show the lateness, and how much of it each probe leaves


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


class Lateness:
    """How much longer than their estimates the last uploads took, in milliseconds per byte.

    A mobile link comes in bursts, and calls are sent just when it has looked good. Without this they would meet every lull.
    """

    def __init__(self) -> None:
        self._uploads: deque[float] = deque(maxlen=_UPLOADS)

    @property
    def value(self) -> float:
        """The worst is left out, since one pause, or one step down, says nothing about the next upload."""
        return max(sum(self._uploads) - max(self._uploads), 0) / len(self._uploads) if self._uploads else 0

    def add(self, sample: float) -> None:
        self._uploads.append(sample)

    def fade(self) -> None:
        """Only a call can show that the link has steadied, so in time one is risked."""
        self._uploads = deque((one * _FADE for one in self._uploads), _UPLOADS)


class Estimates:
    """Until it is measured, the link is taken to be slow, so that a first deadline is generous. Its owner guards it."""

    def __init__(self) -> None:
        self._up = Tracker(8e-3, jump=2.5)  # milliseconds per byte
        self._timed_out = 0.0  # the same, at best, for a request that has had no answer since
        self._lateness = Lateness()
        self._down_over_up: float | None = None
        self.rtt_ms = 300.0
        self._pings: deque[float] = deque(maxlen=3)
        self._queue, self.device, self.server = Typical(0), Typical(1), Typical(1)
        self.link_timed_at = self.device_timed_at = self._doubted_at = -math.inf
        self.rtt_in_doubt = False
        self.rate_in_doubt = False  # one slow upload may be a pause, and not a slower link
        self.decoding = Typical(1)  # the time that pictures take to decode, over the first guess

    def conditions(self, size: Size) -> Conditions:
        """What to plan for."""
        return self._conditions(max(self._up.value + self._lateness.value, self._timed_out), size)

    def measured(self, size: Size) -> Conditions:
        """What to set a deadline by. Timeouts are left out, or each would lengthen the next."""
        return self._conditions(self._up.value, size)

    def _conditions(self, ms_per_byte: float, size: Size) -> Conditions:
        rate = max(8e-3 / ms_per_byte, _SLOWEST_MBPS)
        down = max(rate / self._down_over_up, _SLOWEST_MBPS) if self._down_over_up else None
        link = Link(bandwidth_mbps=rate, rtt_ms=self.rtt_ms, downlink_mbps=down)
        machines = self.device.value, self.server.value
        return Conditions(link, self._queue.value, *machines, size.factor, size.rows, size.source)

    def add_pass(self, record: Record, others: int, quiet: bool, now: float) -> None:
        """`others` of this device's requests overlapped it. Unless it was `quiet`, engines were being made."""
        one, factor = record.decision.plan.first, record.decision.size.factor
        if quiet and record.head_ms:
            self.add_device(record.head_ms, one.device_ms * factor, now)
        if record.trip and record.reply:
            trip, compute_ms = record.trip, record.reply.compute_ms
            if not others:
                self._add_upload(trip.sent_bytes, trip.network_ms - trip.download_ms)
            self.add_trip(trip, now, overlapped=others > 0)
            if quiet:  # waiting behind this device's own requests is not a busy server
                self._queue.add(max(trip.queue_ms - others * compute_ms, 0) / (1 + others))
            if quiet and one.server_ms * factor > _TIMED_MS:
                self.server.add(compute_ms / (one.server_ms * factor))
        elif isinstance(record.error, DeadlineExceeded):
            if not others:
                self._add_upload(record.sent_bytes, record.waited_ms)
            self._add_timeout(record.sent_bytes, record.waited_ms)

    def _add_upload(self, size_bytes: int, network_ms: float) -> None:
        if size_bytes >= _TIMED_BYTES and self._up.measured:
            self._lateness.add((network_ms - self.rtt_ms - _PAUSE_MS) / size_bytes - self._up.value)

    def add_device(self, taken_ms: float, profiled_ms: float, now: float) -> bool:
        """Returns whether the estimate already agreed with it."""
        if not _TIMED_MS < profiled_ms < math.inf:
            return True
        factor = taken_ms / profiled_ms
        if self._is_stale(now) and factor < self.device.value:
            self.device = Typical(factor)
        self.device.add(factor)
        self.device_timed_at = now
        return 0.8 < factor / self.device.value < 1.25

    def share_device(self, other: Estimates) -> None:
        self.device, self.device_timed_at, self.decoding = other.device, other.device_timed_at, other.decoding

    def add_decoding(self, taken_ms: float, guessed_ms: float) -> None:
        self.decoding.add(taken_ms / max(guessed_ms * self.device.value, 1e-3))

    def _is_stale(self, now: float) -> bool:
        return self.device.value > _SLOWED and now - self.device_timed_at > _STALE_S

    def doubts_device(self, now: float) -> bool:
        """True once in a while, for as long as a slowed device goes untimed."""
        if doubts := self._is_stale(now) and now - self._doubted_at > _STALE_S:
            self._doubted_at = now
        return doubts

    def add_probe(self, size_bytes: int, trip: Trip | None, waited_ms: float, afresh: bool) -> None:
        self.rate_in_doubt = False
        if trip is None:
            return self._add_timeout(size_bytes, waited_ms)
        if size_bytes:
            self._up.measured &= not afresh
            self._lateness.fade()
            self.add_trip(trip, self.link_timed_at)
        else:
            self._pings.append(trip.network_ms)
            self.rtt_ms, self.rtt_in_doubt = statistics.median_low(self._pings), False
        return self._queue.add(trip.queue_ms)

    def add_trip(self, trip: Trip, now: float, overlapped: bool = False) -> None:
        """The server's view of an upload misses any buffering before it, so what the RTT leaves counts too.

        Behind this device's other requests, only the server's view is the link's.
        """
        unexplained_ms = max(trip.network_ms - trip.receive_ms - trip.download_ms, 0)
        if not overlapped and (not self._pings or unexplained_ms < self.rtt_ms):
            self.rtt_ms = unexplained_ms if not self._pings else (self.rtt_ms + unexplained_ms) / 2
        extra_ms = 0 if overlapped else unexplained_ms - self.rtt_ms
        self.rtt_in_doubt |= extra_ms > 10 + 0.25 * (self.rtt_ms + trip.receive_ms)
        timed_reply = trip.received_bytes >= _TIMED_REPLY_BYTES
        if trip.sent_bytes >= _TIMED_BYTES:
            self.link_timed_at, self._timed_out = now, 0
            upload_ms = (
                trip.receive_ms + (0 if timed_reply or overlapped else trip.download_ms) + max(extra_ms, 0)
            )
            size_bytes = trip.sent_bytes + (0 if timed_reply or overlapped else trip.received_bytes)
            # Too quick to time is still proof that the link is at least this fast.
            if upload_ms > _NOISE_MS or _NOISE_MS / size_bytes < self._up.value:
                before = self._up.value
                self._up.add(max(upload_ms, _NOISE_MS / 4) / size_bytes, _PAUSE_MS / size_bytes)
                self.rate_in_doubt = self._up.value > 2 * before
        if timed_reply:
            self._down_over_up = max(trip.download_ms, _NOISE_MS / 4) / trip.received_bytes / self._up.value

    def _add_timeout(self, sent_bytes: int, waited_ms: float) -> None:
        """The link was at best this fast. If it was the server that stalled, the next probe corrects it."""
        if sent_bytes >= _TIMED_BYTES:
            self._timed_out = max(self._timed_out, (waited_ms - self.rtt_ms) / sent_bytes)
