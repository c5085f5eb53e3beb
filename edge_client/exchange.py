"""Sends one pass's request to the server, within its deadline and with its retries."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from edge_client.adapt.health import Backoff
from edge_client.adapt.records import ABOUT_THE_INPUT, Attempt
from edge_client.adapt.route import Route
from edge_client.network.deadlines import NO_FALLBACK, PINNED, PLANNED, Allowance
from edge_client.network.remote import Outdated, Remote, Trip
from edge_client.network.transport import Deadline
from edge_client.stream import Slot
from shared import wire
from shared.codecs import encoded_bytes
from shared.errors import CutlineError, Overloaded, TooLarge, Unavailable

_RETRIES = 2  # only where the device cannot finish by itself


class Exchange(NamedTuple):
    """What all the requests of one call share."""

    route: Route
    slot: Slot
    ping: Callable[[], object]  # asks in the background whether the server can still be heard
    until: float = math.inf  # the caller's own deadline, by perf_counter
    has_spare: bool = False  # another server can take the call
    is_background: bool = False  # an audit, which may be slow, and whose failure means nothing

    def ask(self, attempt: Attempt, wait_s: float, **fields: Any) -> wire.Reply:
        """Sends one request, whose reply is expected after `wait_s`. The slot is given up while the server works."""
        route, slot, ping, until, has_spare, _ = self
        session, decision = route.session, attempt.decision
        bundle, traffic, allowance = session.bundle, session.traffic, self._allowance(decision.can_finish)
        assert bundle is not None
        crowd_s = wait_s + sum(one.wait_s for one in tuple(traffic.requests))
        timeout_s = until - time.perf_counter() if until < math.inf else allowance.seconds(crowd_s)
        fields |= {"timeout_ms": max(timeout_s, 0) * 1000, "aside": decision.is_aside or None}
        is_drafting = session.setup.goal.min_agreement is not None
        body = wire.pack(decision.plan.request(bundle, bundle.served, is_drafting, **fields))
        tensors = sorted(fields.get("tensors", ()), key=encoded_bytes, reverse=True)
        attempt.codecs = [one["codec"] for one in tensors if "codec" in one]
        attempt.sent_bytes, sent_at = attempt.sent_bytes + len(body), time.perf_counter()

        def left_s(allowance: Allowance = allowance, until: float = until) -> float:
            if slot.cancelled.is_set():
                return 0
            if until < math.inf:
                return until - time.perf_counter()
            return traffic.left_s(request, allowance, slot.use == "stream", time.perf_counter(), ping)

        def first_try_s() -> float:
            """Gives the first try only a part of the time, since a new connection or another server may work better."""
            share_s = left_s(until=sent_at + (until - sent_at) / (1 + _RETRIES)) if until < math.inf else 0
            return min(left_s(), max(left_s(PINNED, math.inf), share_s))

        with traffic.request(wait_s, sent_at, decision.measured.link.upload_ms(len(body)) / 1000) as request:
            slot.release()
            try:
                if decision.can_finish or has_spare:
                    reply, attempt.trip = _send(session.remote, body, first_try_s if has_spare else left_s)
                else:
                    reply, attempt.trip = self._send_with_retries(body, first_try_s, left_s)
                traffic.heard_at = traffic.answered_at = time.perf_counter()
                return reply
            except wire.OtherCalibration as error:
                session.refuse_fits(error)
                raise
            finally:
                attempt.waited_ms += (time.perf_counter() - sent_at) * 1000
                attempt.others, attempt.is_outrun = request.others, traffic.answered_at > sent_at

    def _allowance(self, can_finish: bool) -> Allowance:
        if self.is_background or not (can_finish or self.has_spare):
            return NO_FALLBACK
        is_patient = self.route.session.setup.cut or self.route.is_disturbed or self.slot.use == "stream"
        return PINNED if is_patient or not can_finish else PLANNED

    def _send_with_retries(
        self, body: bytes, first_try_s: Deadline, left_s: Deadline
    ) -> tuple[wire.Reply, Trip]:
        """Sends until the deadline, for a device that cannot finish alone. It first pauses as a Retry-After asked."""
        remote, outage, slot = self.route.session.remote, self.route.outage, self.slot
        pause_s = outage.not_before - time.perf_counter() if outage else 0
        failure: Unavailable = Overloaded(
            f"The server asked to be left alone for another {pause_s:.1f} s.", pause_s
        )
        deadline, retries, backoff = first_try_s, _RETRIES, Backoff(0.5)
        while pause_s <= 0 or not (
            pause_s >= left_s() or remote.closed.is_set() or slot.cancelled.wait(pause_s)
        ):
            try:
                return _send(remote, body, deadline)
            except Outdated:
                raise
            except Unavailable as error:
                failure, deadline = error, left_s
            if isinstance(failure, Overloaded) and slot.slow_down:
                slot.slow_down()  # the stream's own frames may be what fills the queue, so this uses up no try
            elif (retries := retries - 1) < 0:
                break
            pause_s = max(backoff.fail(), failure.retry_after_s or 0)
        raise failure


def _send(remote: Remote, body: bytes, deadline: Deadline) -> tuple[wire.Reply, Trip]:
    """Sends a request, and repeats it once if it is refused, since its method, address or token may have been damaged."""
    try:
        return remote.infer(body, deadline)
    except (Unavailable, TooLarge, *ABOUT_THE_INPUT):
        raise
    except CutlineError:
        return remote.infer(body, deadline)
