"""Estimates of the link, and of how far each machine is from its profile. Each is a median of recent samples."""

from __future__ import annotations

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

from dag.planning.timing import Conditions
from edge_client.adapt.records import Attempt, Size
from edge_client.network.remote import Trip
from shared.errors import DeadlineExceeded
from shared.options import Link

TIMED_BYTES = 4500  # a smaller body says nothing about bandwidth
_JITTER_MS = 3.0  # any one timing may be this far off
_LIFE_S = 30.0  # after this a sample of a machine says nothing, and its profile holds again
FEW, MANY = 3, 32  # samples: the fewest whose median ignores a stray one, and enough for what comes in bursts
_FIRST_LINK = Link(bandwidth_mbps=1, rtt_ms=300)  # slow, so that a first deadline is generous
_SLOWEST_MBPS = 1e-3
ALIKE = 1.25  # figures that are within this factor of each other lead to the same choices
_SURPRISE = 2  # a sample that is this many times off may be a change, and is worth another at once


def is_like(old: Sequence[float], new: Sequence[float]) -> bool:
    """Whether two lists of figures are so near to each other that planning again would be waste."""
    return len(old) == len(new) and all(a / ALIKE <= b <= a * ALIKE for a, b in zip(old, new, strict=True))


class Recent:
    """The median of the last few samples. With a `life_s`, older ones expire, and `value` returns to where it began."""

    def __init__(
        self,
        value: float,
        count: int = 5,
        life_s: float = math.inf,
        average: Callable[[list[float]], float] = statistics.median_low,
    ) -> None:
        self.value = self._first = value
        self._life_s, self._average, self._samples = life_s, average, deque[tuple[float, float]](maxlen=count)

    def add(self, sample: float) -> None:
        self._samples.append((time.perf_counter(), sample))
        self.expire()

    def expire(self) -> None:
        now_s = time.perf_counter()
        samples = [sample for at_s, sample in self._samples if now_s - at_s < self._life_s]
        if self._life_s < math.inf and len(samples) < (self._samples.maxlen or 0):
            samples.append(self._first)  # or one pause alone would move a plan
        self.value = self._average(samples) if samples else self.value

    def clear(self) -> None:
        """Forgets the samples, so that the next one alone sets the value."""
        self._samples.clear()


class Estimates:
    """What has been measured of this device, of one server and of the link between them."""

    def __init__(self) -> None:
        self.rtt_ms = Recent(_FIRST_LINK.rtt_ms, FEW)
        self.byte_ms = Recent(_FIRST_LINK.upload_ms(1), FEW)  # to upload one
        self._down_over_up = Recent(1, FEW)
        # A mobile link comes in bursts, and calls are sent just when it has looked good. This is a byte's time in the
        # calls that came late for that, and 0 in the others.
        self._late_byte_ms = Recent(0, MANY, _LIFE_S)
        self.device, self.server = Recent(1, life_s=_LIFE_S), Recent(1, life_s=_LIFE_S)  # over the profile
        self._queue_ms = Recent(0, life_s=_LIFE_S)
        self.decoding = Recent(1, life_s=_LIFE_S)  # the time that pictures take, over the first guess
        self._overlapped: deque[Trip] = deque(maxlen=MANY)
        self._fresh = 0  # how many of those are new
        self.is_timed = False  # whether any upload has shown the bandwidth
        self.is_surprised = False  # by the last one

    def conditions(self, size: Size, is_wary: bool = True) -> Conditions:
        """Returns the estimates. Deadlines turn `is_wary` off, or each timeout would lengthen the next."""
        byte_ms = max(self.byte_ms.value, self._late_byte_ms.value * is_wary)
        up, down = (
            max(8e-3 / one, _SLOWEST_MBPS) for one in (byte_ms, self.byte_ms.value * self._down_over_up.value)
        )
        link = Link(bandwidth_mbps=up, rtt_ms=self.rtt_ms.value, downlink_mbps=down)
        machines = self.device.value, self.server.value
        return Conditions(
            link, self._queue_ms.value, *machines, size.factor, size.rows, size.source, is_measured=True
        )

    def update(self, probes: deque[Trip]) -> None:
        """Takes in the probes, and the requests that shared the link since the last time. Old samples expire."""
        while probes:
            self._add_trip(trip := probes.popleft())
            self._queue_ms.add(trip.queue_ms)
        if fresh := list(self._overlapped)[-self._fresh :] if self._fresh else []:
            if round_trips_ms := [_rest_ms(one) for one in fresh if self._shows_round_trip(one)]:
                self.rtt_ms.clear()  # the others waited behind each other
                self.rtt_ms.add(min(round_trips_ms))
            self._add_upload(*self._busy_time())
        self._fresh = 0
        for one in (self._late_byte_ms, self.device, self.server, self._queue_ms, self.decoding):
            one.expire()

    def add_attempt(self, attempt: Attempt, is_quiet: bool) -> None:
        """Learns from one pass. Unless it `is_quiet`, background work slowed the machines, and only the link is learnt."""
        decision, trip, reply = attempt.decision, attempt.trip, attempt.reply
        one, factor = decision.plan.first, decision.size.factor
        if is_quiet and attempt.head_ms:
            self.add_device(attempt.head_ms, one.device_ms * factor)
        if trip and reply and is_quiet:
            # Waiting behind this device's own requests is not a busy server.
            queue_ms = max(trip.queue_ms - attempt.others * reply.compute_ms, 0) / (1 + attempt.others)
            self._queue_ms.add(queue_ms)
            if one.server_ms * factor > _JITTER_MS:
                self.server.add(reply.compute_ms / (one.server_ms * factor))
        if trip and attempt.others:
            self._overlapped.append(trip)
            self._fresh += 1
        elif trip:
            self._add_trip(trip)
        is_timed = trip or isinstance(attempt.error, DeadlineExceeded)
        if is_timed and not attempt.others and attempt.sent_bytes >= TIMED_BYTES:
            taken_ms = self._upload_ms(trip) if trip else attempt.waited_ms
            is_late = taken_ms > _SURPRISE * (
                decision.measured.link.upload_ms(attempt.sent_bytes) + _JITTER_MS
            )
            self._late_byte_ms.add(is_late * taken_ms / attempt.sent_bytes)

    def add_device(self, taken_ms: float, profiled_ms: float) -> None:
        if _JITTER_MS < profiled_ms < math.inf:
            self.device.add(taken_ms / profiled_ms)

    def _add_trip(self, trip: Trip) -> None:
        """Learns from a request that had the link to itself."""
        if trip.sent_bytes >= TIMED_BYTES:
            self._overlapped.clear()
        if self._shows_round_trip(trip):
            self.rtt_ms.add(_rest_ms(trip))
        self._add_upload(trip.sent_bytes, self._upload_ms(trip))
        if trip.received_bytes >= TIMED_BYTES:
            usual_ms = trip.received_bytes * self.byte_ms.value
            expected_ms = self._down_over_up.value * usual_ms
            self._down_over_up.add(_nearest(expected_ms, trip.download_ms) / usual_ms)

    def _shows_round_trip(self, trip: Trip) -> bool:
        """Whether a request measures the round trip. A large one can only lower it, since a proxy may hide its upload."""
        return trip.sent_bytes < TIMED_BYTES or _rest_ms(trip) < self.rtt_ms.value

    def _upload_ms(self, trip: Trip) -> float:
        """Returns an upload's time. The server cannot see buffering, so any unexplained time on the network counts too."""
        return max(trip.receive_ms, trip.network_ms - trip.download_ms - self.rtt_ms.value)

    def _busy_time(self) -> tuple[int, float, int]:
        """Returns the overlapped requests' bytes, how long the link was carrying any of them, and in how many spells.

        That gives the bandwidth however the link shared itself out.
        """
        spans = sorted((1000 * one.sent_at, self._upload_ms(one), one.sent_bytes) for one in self._overlapped)
        size_bytes, busy_ms, until_ms = sum(span[2] for span in spans), 0.0, -math.inf
        # Until the first had arrived, they shared the link with some that are forgotten.
        if len(spans) == MANY:
            until_ms, first_bytes = min((start_ms + taken_ms, size) for start_ms, taken_ms, size in spans)
            size_bytes -= first_bytes
        spells = 0
        for start_ms, taken_ms, _ in spans:
            spells += start_ms > until_ms
            busy_ms += max(start_ms + taken_ms - max(start_ms, until_ms), 0)
            until_ms = max(until_ms, start_ms + taken_ms)
        return size_bytes, busy_ms, max(spells, 1)

    def _add_upload(self, size_bytes: int, taken_ms: float, timings: int = 1) -> None:
        if size_bytes >= TIMED_BYTES:
            before = self.byte_ms.value
            self.byte_ms.add(sample := _nearest(before * size_bytes, taken_ms, timings) / size_bytes)
            self.is_timed, self.is_surprised = True, not 1 / _SURPRISE < sample / before < _SURPRISE


def _rest_ms(trip: Trip) -> float:
    return max(trip.network_ms - trip.receive_ms - trip.download_ms, 0)


def _nearest(expected_ms: float, taken_ms: float, timings: int = 1) -> float:
    """Returns the time nearest to `expected_ms` that is within jitter of `taken_ms`, so that jitter moves no estimate."""
    return min(max(expected_ms, taken_ms - timings * _JITTER_MS), taken_ms + timings * _JITTER_MS)
