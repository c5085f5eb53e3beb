"""A client's one background thread. It steps the controller, reports to the servers, and follows their versions."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Iterable, Sequence
from functools import partial

from edge_client.adapt.controller import CONTACT_S, Controller
from edge_client.adapt.replica import Replica
from edge_client.connect import replica_without_bundle
from edge_client.device import Device
from edge_client.jobs import THREAD_NAME, Jobs
from edge_client.media.sources import Frames
from edge_client.session import Session
from edge_client.versions import Versions
from shared.errors import CutlineError, NoStorage, Unavailable
from shared.messages import ACTIVE_S, MAX_NAME_CHARACTERS, MAX_SOURCES, DeviceReport

log = logging.getLogger("cutline")

REPORT_EVERY_S = CONTACT_S
IDLE_REPORT_EVERY_S = 30.0
# A goodbye that is lost makes the device look dead, so a server that is up gets time for a new connection.
_GOODBYE_S, _GOODBYE_IN_OUTAGE_S = 2.0, 0.5


class Client:
    """Runs a split's background work. One without `versions` is for measuring: it keeps its version and never reports."""

    def __init__(self, replicas: Sequence[Replica], versions: Sequence[Versions] = ()) -> None:
        self.controller, self.versions = Controller(replicas, Jobs()), versions
        self._swapping, self._reported_at = threading.Lock(), -math.inf
        self.sources: set[Frames] = set()  # that are being watched
        self._thread = threading.Thread(target=self._work, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def _work(self) -> None:
        jobs = self.controller.jobs
        while not jobs.stopped.is_set():
            with jobs.surviving_faults():
                jobs.sleep(min(self.controller.step(), self._keep_in_touch()))

    def _keep_in_touch(self) -> float:
        """Starts the reports and the fetches that are due, and returns the seconds until the next one is."""
        controller, now_s = self.controller, time.perf_counter()
        if not self.versions:
            return math.inf
        is_active = now_s - controller.called_at <= ACTIVE_S
        every_s = REPORT_EVERY_S if is_active else IDLE_REPORT_EVERY_S
        if is_due := now_s >= self._reported_at + every_s:
            self._reported_at = now_s
        due_at = self._reported_at + every_s
        for versions in self.versions:
            if is_due:
                # It announces the idle pause early, since it may be idle before its next report.
                is_ending = now_s + 2 * every_s - controller.called_at > ACTIVE_S
                describe = partial(self._describe, versions, IDLE_REPORT_EVERY_S if is_ending else every_s)
                controller.jobs.start(
                    f"report {versions.remote.key}", partial(versions.report, describe, CONTACT_S)
                )
            if is_active and versions.fetch_at <= now_s:
                controller.jobs.start(f"fetch {versions.remote.key}", partial(self._fetch, versions))
            elif is_active:
                due_at = min(due_at, versions.fetch_at)
        return due_at - now_s

    def _fetch(self, versions: Versions) -> None:
        versions.fetch()
        if versions.found and not versions.needs_call:
            with self._swapping:
                self._swap(versions)

    def _swap(self, versions: Versions) -> None:
        controller, old = self.controller, versions.replica
        versions.open_found(
            _devices(one for one in (controller.used, *controller.replicas) if one is not old)
        )
        controller.replace(old, versions.replica)

    def take_up_versions(self) -> None:
        """Switches to each downloaded version that must be opened within a call. Under a memory limit, other calls wait."""
        for versions in (one for one in self.versions if one.found and one.needs_call):
            if self._swapping.acquire(blocking=versions.options.goal.max_memory_mb is not None):
                try:
                    self._swap(versions)
                finally:
                    self._swapping.release()

    def catch_up(self, outdated: Session) -> None:
        """Waits for the new version and opens it, for a call whose version has gone and that the device cannot finish."""
        with self._swapping:
            for versions in (one for one in self.versions if one.replica.session is outdated):
                if not versions.found:
                    versions.fetch_new()
                self._swap(versions)

    def _describe(self, versions: Versions, next_report_s: float | None) -> DeviceReport | None:
        """Makes the report for one server, or None if that was never reached. With no next report, it is a goodbye."""
        replica = versions.replica
        session, last = replica.session, None if replica.is_spare else replica.last_pass
        if session.device is None:
            return None
        if plan := last and last.summary():
            plan.cut = session.cut_name(plan.cut)[:MAX_NAME_CHARACTERS]
        down = {str(one.name)[:MAX_NAME_CHARACTERS] for one in self.sources.copy() if one.is_down}
        return DeviceReport(
            name=session.device.edge,
            model=session.remote.name,
            version=session.device.bundle.fingerprint,
            plan=plan,
            audited=self.controller.audited(replica),
            link=replica.now.link if replica.estimates.is_timed else None,
            sources_down=sorted(down)[:MAX_SOURCES],
            next_report_s=next_report_s,
            is_last=next_report_s is None,
            **self.controller.counts[session.remote.url].copy() - versions.reported,
        )

    def close(self, has_crashed: bool) -> None:
        """Says goodbye to the servers, and ends the background work. After a crash it says none, so that it is missed."""
        controller, next_report_s = self.controller, REPORT_EVERY_S if has_crashed else None
        controller.jobs.stopped.set()
        controller.catch_up()
        for one in self.versions:
            seconds = _GOODBYE_IN_OUTAGE_S if one.replica.session.health.outage else _GOODBYE_S
            one.report(partial(self._describe, one, next_report_s), seconds)
        for replica in controller.replicas:
            replica.session.remote.close()
        controller.jobs.stop()
        self._thread.join()
        with self._swapping:
            for bundle in filter(None, (one.replica.session.bundle for one in self.versions)):
                bundle.close()


def _devices(replicas: Iterable[Replica]) -> list[Device]:
    return [one.session.device for one in replicas if one.session.device]


def reach(every: Sequence[Versions]) -> Client:
    """Connects to the servers. One that answers is enough, and with none the device starts alone if it can."""
    opened: list[Replica] = []
    failures: dict[Versions, CutlineError] = {}
    for versions in every:
        try:
            versions.open(_devices(opened))
            opened.append(versions.replica)
        except CutlineError as error:
            failures[versions] = error
    if not opened:
        for refusal in (one for one in failures.values() if not isinstance(one, Unavailable | NoStorage)):
            raise refusal
        if not (alone := next((one for one in every if one.open_alone(failures[one])), None)):
            raise failures[every[0]]
        opened.append(alone.replica)
        log.warning("%s Running on this device meanwhile.", failures.pop(alone))
    for versions, failure in failures.items():  # these take no call, and only look for their server
        versions.replica = replica_without_bundle(opened[0].session.runner, versions.remote, failure)
        log.warning("%s is not used for now. %s", versions.remote.url, failure)
    return Client([versions.replica for versions in every], every)
