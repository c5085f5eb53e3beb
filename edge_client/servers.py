"""Which of a client's servers its calls go to, and what the log says when that changes."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Sequence

from edge_client.call import Result
from edge_client.device import Device
from edge_client.server import Server
from edge_client.session import Session
from edge_client.versions import Versions
from shared.errors import CutlineError, NoStorage, Unavailable
from shared.logs import BoundedLog

_MARGIN = 0.8  # another server must cost less than this share of the one in use
_PATIENCE_S, _MOST_PATIENCE_S = 5.0, 600.0  # and for this long, which doubles with each such move


class Servers:
    """Safe to use from several threads."""

    def __init__(self, every: Sequence[Server], is_alone: bool = False) -> None:
        """A later one is used first only if it is clearly faster."""
        self.every, self.used = every, next((one for one in every if one.session.bundle), every[0])
        self._lock, self._log = threading.Lock(), BoundedLog()
        self._patience_s, self._behind_since = _PATIENCE_S, math.inf
        self._is_local, self._changed_at = is_alone, -math.inf
        self.used = (len(every) > 1 and self._faster(self._others())) or self.used
        for one in every:
            if one.versions:
                one.versions.peers = lambda one=one: self._devices(beside=one)  # type: ignore[misc]

    def _devices(self, beside: Server) -> list[Device]:
        others = (one for one in dict.fromkeys((self.used, *self.every)) if one is not beside)
        return [one.session.device for one in others if one.session.device]

    def _others(self) -> list[Server]:
        """The best first."""
        others = (one for one in self.every if one is not self.used and one.session.bundle)
        return sorted(others, key=lambda one: (not one.is_up, one.session.router.outlook()[1]))

    def _faster(self, others: Sequence[Server]) -> Server | None:
        if not (others and others[0].is_up):
            return None
        (is_local, cost), (_, present) = (one.session.router.outlook() for one in (others[0], self.used))
        return others[0] if not is_local and cost < _MARGIN * present else None

    def for_call(self) -> Sequence[Server]:
        """In the order in which to try them."""
        if len(self.every) == 1:
            return self.every
        for one in self.every:
            one.current(in_call=True)
        with self._lock:
            for one in self.every:
                if one is not self.used:
                    one.session.router.stand_by(self.used.session.router)
            others, now = self._others(), time.monotonic()
            faster, health = self._faster(others), self.used.session.router.health
            self._behind_since = min(self._behind_since, now) if faster else math.inf
            if others and not self.used.is_up and (others[0].is_up or not self.used.session.bundle):
                self._move(others[0], health.why)
            elif faster and now - self._behind_since > self._patience_s:
                self._patience_s = min(2 * self._patience_s, _MOST_PATIENCE_S)
                self._move(faster, "It is predicted to be faster.")
            else:
                return [self.used, *others]
            return [self.used, *self._others()]

    def _move(self, server: Server, why: str) -> None:
        if server.session.runner is not self.used.session.runner:
            self.used.session.runner.make_room()
        self.used, self._behind_since = server, math.inf
        self._log.warning("Calls now go to %s. %s", server.session.remote.url, why)

    def note(self, server: Server, result: Result, started: float) -> None:
        """A call that began before the last change says nothing about the present."""
        server.reporter.count(result)
        is_local = result.fallback is not None
        if is_local == self._is_local or not (is_local or server.is_up):
            return
        with self._lock:
            if is_local != self._is_local and started > self._changed_at:
                self._is_local, self._changed_at = is_local, time.perf_counter()
                if is_local:
                    self._log.warning("This device now answers by itself. %s", result.fallback)
                else:
                    self._log.warning("This device is back on the server at %s.", server.session.remote.url)


def reach(every: Sequence[Versions]) -> Servers:
    """One that answers is enough, and the others are looked for in the background. With none, the device starts alone."""
    sessions: dict[Versions, Session] = {}
    failures: dict[Versions, CutlineError] = {}
    for versions in every:
        versions.peers = lambda: [session.device for session in sessions.values() if session.device]
        try:
            sessions[versions] = versions.first_session()
        except CutlineError as error:
            failures[versions] = error
    log, is_alone = logging.getLogger("cutline"), not sessions
    if is_alone:
        for refusal in (one for one in failures.values() if not isinstance(one, Unavailable | NoStorage)):
            raise refusal
        for versions, outage in failures.items():
            if not sessions and (session := versions.session_alone(outage)):
                sessions[versions] = session
                log.warning("%s Running on this device meanwhile.", outage)
        if not sessions:
            raise failures[every[0]]
    first = next(iter(sessions.values()))
    for versions in (one for one in every if one not in sessions):
        sessions[versions] = versions.session_in_waiting(first, failures[versions])
        log.warning("%s is not used for now. %s", sessions[versions].remote.url, failures[versions])
    return Servers([Server(sessions[versions], versions) for versions in every], is_alone)
