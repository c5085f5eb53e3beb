"""The background jobs that keep a session's plan good: watching the link and the server, and readying better plans."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import suppress

from dag.graph.nodes import INPUT
from dag.planning.plan import Pass, Plan
from edge_client.network.transport import within
from edge_client.routing.records import REFUSALS
from edge_client.routing.selection import MARGIN
from edge_client.session import PING, PING_S, Session
from shared.codecs import RAW, SOURCE
from shared.errors import CutlineError

_BUDGET_BYTES_PER_S = 8_000  # for watching a link that calls do not use
_PROBE = 4_500  # bytes. Small ones can come often, so a link that speeds up is soon noticed
_HEADER_BYTES = 500  # a generous figure for one request and its reply
_PROBE_EVERY_S = (_PROBE + 2 * _HEADER_BYTES) / _BUDGET_BYTES_PER_S
_SPARE_EVERY_S = 4  # for a server that calls do not go to
# Making engines takes time from the calls at both ends. For this many times as long as that took, only a
# plan that costs less than this share is worth more of them.
_PAYBACK, _EARLY_MARGIN = 20, 0.7
_POSTPONE_S = 30  # for a plan whose engines could not be made


def ping_crowded_link(session: Session) -> None:
    """Only a ping can tell a crowded link from a dead one."""
    if session.router.traffic.is_overdue(session.router.clock()):
        with suppress(CutlineError):
            session.remote.probe(PING, within(PING_S))
            session.router.traffic.heard(session.router.clock())


class Prober:
    """Spends a budget on probes. A ping comes first, since it tells a dead link from a slow one."""

    def __init__(self, now: float) -> None:
        self._spent_at = self._paid_at = now

    def _send(self, session: Session, with_body: bool) -> None:
        for size_bytes in (PING, _PROBE) if with_body else (PING,):
            try:
                session.probe(size_bytes)
            finally:
                self._spent_at = now = session.router.clock()
                self._paid_at = max(self._paid_at, now) + (size_bytes + _HEADER_BYTES) / _BUDGET_BYTES_PER_S

    def measure_link(self, session: Session) -> None:
        router, now = session.router, session.router.clock()
        is_stale = router.estimates.rate_in_doubt or now - router.estimates.link_timed_at > _PROBE_EVERY_S
        rested = now >= self._paid_at and (
            router.estimates.rate_in_doubt
            or now - self._spent_at > (_SPARE_EVERY_S if router.is_spare else _PROBE_EVERY_S)
        )
        is_used = router.called_at > self._spent_at and session.is_active
        if not (rested and is_used and router.setup.watches_link and router.health.state == "up"):
            return
        try:
            # A video's requests may be too small to time, and probes would then be much of what it sends.
            sends_source = router.size.source and router.plan and router.plan.first.codec is SOURCE
            if is_stale and not router.in_flight and not sends_source:
                if not router.is_spare:  # or one that was left for being slow would soon be tried again
                    router.learn_idle()
                self._send(session, with_body=router.could_use_server())
            elif router.estimates.rtt_in_doubt:
                self._send(session, with_body=False)
        except CutlineError as error:
            router.server_failed(error)

    def find_server(self, session: Session) -> None:
        """The server counts as back once it has this model's engine ready, not merely when it answers."""
        router = session.router
        if not (session.device and session.misses_server):
            return
        plans = [plan for plan in router.plans() if not all(one.local for one in plan.passes)]
        try:
            self._send(session, with_body=router.clock() >= self._paid_at)
            for plan in plans or [Plan(Pass(INPUT, RAW, None, router.costs.server.engine))]:
                session.warm(plan)
        except CutlineError as error:
            router.server_failed(error)
        else:
            router.server_found()
            session.device.share()


class Replanner:
    """Searches for a better plan, and has both ends make its engines before any call uses it."""

    def __init__(self) -> None:
        self._paid_back_at = -math.inf
        self._postponed: dict[str, float] = {}  # by cut

    def improve(self, session: Session) -> Iterator[None]:
        router, now = session.router, session.router.clock()
        if not router.setup.adaptive or router.health.state != "up":
            return
        margin = MARGIN if now > self._paid_back_at else _EARLY_MARGIN
        for plan in router.search(margin, lambda one: self._postponed.get(one.first.cut, -math.inf) < now):
            started = router.clock()
            try:
                with router.disturbed():
                    yield from session.make_ready(plan)
            except CutlineError as error:  # calls do not depend on it, so they go on as before
                if session.remote.closed.is_set():
                    return
                logging.getLogger("cutline").info(
                    "The cut %s could not be made ready: %s", plan.first.cut, error
                )
                if not router.health.is_silent:  # which says nothing of this plan
                    self._postponed[plan.first.cut] = router.clock() + _POSTPONE_S
                router.give_up()
                if isinstance(error, REFUSALS):
                    router.server_failed(error)
            ended = router.clock()
            self._paid_back_at = max(self._paid_back_at, ended + _PAYBACK * (ended - started))
