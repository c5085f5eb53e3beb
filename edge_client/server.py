"""One server, as a client holds it: the current session on it, and the background work that keeps that good."""

from __future__ import annotations

import threading

from edge_client import reporter
from edge_client.jobs import Prober, Replanner, ping_crowded_link
from edge_client.session import Session
from edge_client.upkeep import Job, Upkeep
from edge_client.versions import Versions

_LAST_REPORT_S = 0.5


class Server:
    """Each has a thread of its own, so that waiting for a silent one never delays the watch on another."""

    def __init__(self, session: Session, versions: Versions | None = None) -> None:
        """Without `versions` it is for measuring: it stays on this session, and reports to no one."""
        self.session, self.versions, self._swapping = session, versions, threading.Lock()
        self.reporter, prober = reporter.Reporter(), Prober(session.router.clock())
        jobs = [
            Job(ping_crowded_link),
            Job(prober.find_server),
            Job(Replanner().improve),
            Job(lambda session: session.inputs.catch_up()),
            Job(prober.measure_link),
        ]
        if versions:
            jobs += [Job(self._report, reporter.REPORT_EVERY_S), Job(versions.fetch)]
        self.upkeep = Upkeep(self.current, jobs)

    @property
    def is_up(self) -> bool:
        return self.session.bundle is not None and self.session.router.health.state == "up"

    def _report(self, session: Session) -> None:
        if self.versions and (served := self.reporter.send(session, reporter.REPORT_EVERY_S)):
            self.versions.hear(session, served)

    def current(self, in_call: bool = False) -> Session:
        """It first takes up any version that has been fetched. Other calls carry on, if there is memory for both."""
        versions = self.versions
        if versions and versions.found and versions.needs_call(self.session) == in_call:
            is_limited = versions.options.goal.max_memory_mb is not None
            if self._swapping.acquire(blocking=is_limited):
                try:
                    self.session = versions.successor(self.session)
                finally:
                    self._swapping.release()
        return self.session

    def catch_up(self, outdated: Session) -> Session:
        """For a call that the device cannot finish, and whose version has gone: it waits for the new one."""
        assert self.versions is not None
        with self._swapping:
            if self.session is outdated:
                for _ in () if self.versions.found else self.versions.fetch_new(outdated):
                    pass
                self.session = self.versions.successor(outdated)
        return self.session

    def close(self) -> None:
        if self.versions and self.reporter.has_news and self.is_up:
            self.reporter.send(self.session, _LAST_REPORT_S)
        self.session.remote.close()
        self.upkeep.stop()
        self.session.aside.finish()
        with self._swapping:
            if self.versions and self.session.bundle:
                self.session.bundle.close()
        if self.versions:
            self.versions.peers = list
