"""A client's one background thread. It steps the controller, reports to the servers, and follows their versions."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from edge_client.adapt.controller import ACTIVE_S, CONTACT_S, Controller
from edge_client.adapt.replica import Replica
from edge_client.connect import replica_without_bundle
from edge_client.device import Device
from edge_client.jobs import AFTER_FAULT_S, THREAD_NAME, Jobs
from edge_client.session import Session
from edge_client.versions import Versions
from shared.errors import CutlineError, NoStorage, Unavailable
from shared.messages import DeviceReport, ModelVersions

log = logging.getLogger("cutline")

REPORT_EVERY_S = CONTACT_S
_LAST_REPORT_S = 0.5
_NAME_CHARACTERS = 200  # a cut across branches names every one


class Client:
    """Without `versions` it is for measuring: it stays on its version, and reports to no one."""

    def __init__(self, replicas: Sequence[Replica], versions: Sequence[Versions] = ()) -> None:
        self.controller, self.versions = Controller(replicas, Jobs()), versions
        self._swapping, self._report_at = threading.Lock(), -math.inf
        self._reported: dict[int, Counter[str]] = {}  # the calls that each server has heard of
        for place, one in enumerate(versions):
            one.peers = partial(self._devices_beside, place)
        self._thread = threading.Thread(target=self._work, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def _devices_beside(self, place: int) -> list[Device]:
        used, every = self.controller.used, self.controller.replicas
        others = (one for one in dict.fromkeys((used, *every)) if one is not every[place])
        return [one.session.device for one in others if one.session.device]

    def _work(self) -> None:
        jobs = self.controller.jobs
        while not jobs.stopped.is_set():
            try:
                jobs.sleep(min(self.controller.step(), self._keep_in_touch()))
            except Exception:  # without this thread a lost server would never be found again
                log.exception("Cutline's background work failed, and will be tried again.")
                jobs.stopped.wait(AFTER_FAULT_S)

    def _keep_in_touch(self) -> float:
        """Starts the reports and the fetches that are due, and returns the seconds until the next one is."""
        controller, now_s = self.controller, time.perf_counter()
        if not self.versions or now_s - controller.called_at > ACTIVE_S:
            return math.inf
        if is_due := now_s >= self._report_at:
            self._report_at = now_s + REPORT_EVERY_S
        due_at = self._report_at
        for place, versions in enumerate(self.versions):
            if is_due:
                controller.jobs.start(f"report {place}", partial(self._report_and_hear, place))
            if (fetch_at := versions.fetch_at(controller.replicas[place])) <= now_s:
                controller.jobs.start(f"fetch {place}", partial(self._fetch, place))
            else:
                due_at = min(due_at, fetch_at)
        return due_at - now_s

    # Versions

    def _fetch(self, place: int) -> None:
        versions = self.versions[place]
        versions.fetch(self.controller.replicas[place])
        if versions.found and not versions.needs_call(self.controller.replicas[place]):
            with self._swapping:
                self._swap(place)

    def _swap(self, place: int) -> None:
        old = self.controller.replicas[place]
        self.controller.replace(old, self.versions[place].successor(old))

    def take_up_versions(self) -> None:
        """Opens each fetched version that only a call may open. Other calls carry on, if there is memory for both."""
        for place, versions in enumerate(self.versions):
            is_due = versions.found and versions.needs_call(self.controller.replicas[place])
            if is_due and self._swapping.acquire(blocking=versions.options.goal.max_memory_mb is not None):
                try:
                    self._swap(place)
                finally:
                    self._swapping.release()

    def catch_up(self, outdated: Session) -> None:
        """For a call that the device cannot finish, and whose version has gone: it waits for the new one."""
        with self._swapping:
            for place, versions in enumerate(self.versions):
                if (replica := self.controller.replicas[place]).session is outdated:
                    if not versions.found:
                        versions.fetch_new(replica)
                    self._swap(place)

    # Reports, which are also how a device that runs alone hears of a new version

    def _report_and_hear(self, place: int) -> None:
        replica = self.controller.replicas[place]
        if served := self._report(place, REPORT_EVERY_S):
            self.versions[place].hear(replica, served)

    def _report(self, place: int, seconds: float) -> ModelVersions | None:
        """Tells a server what this device does. None if it gives no answer, which calls do not depend on."""
        replica = self.controller.replicas[place]
        session, last = replica.session, None if replica.is_spare else replica.last_pass
        if session.device is None:
            return None
        counts, plan = self.controller.counts[session.remote.url].copy(), last and last.summary()
        if plan:
            plan.cut = session.cut_name(plan.cut)[:_NAME_CHARACTERS]
        report = DeviceReport(
            name=session.device.edge,
            model=session.remote.name,
            version=session.device.bundle.fingerprint,
            plan=plan,
            audited=self.controller.audited(replica),
            link=replica.estimates.conditions(replica.size).link if replica.estimates.is_timed else None,
            **counts - self._reported.get(place, Counter()),
        )
        with suppress(CutlineError):
            served = session.remote.report(report, replica.unless_silent(seconds))
            self._reported[place] = counts
            return served
        return None

    def close(self) -> None:
        controller = self.controller
        controller.jobs.stopped.set()
        controller.catch_up()
        for place in range(len(self.versions)):
            replica = controller.replicas[place]
            has_news = self._reported.get(place) != controller.counts[replica.session.remote.url]
            if has_news and not replica.health.outage:
                self._report(place, _LAST_REPORT_S)
        for replica in controller.replicas:
            replica.session.remote.close()
        controller.jobs.stop()
        self._thread.join()
        with self._swapping:
            for versions, replica in zip(self.versions, controller.replicas, strict=False):
                versions.peers = list  # it leads back here, which would keep the engines until a collection
                if replica.session.bundle:
                    replica.session.bundle.close()


def reach(every: Sequence[Versions]) -> Client:
    """One server that answers is enough, and the others are looked for later. With none, the device starts alone."""
    replicas: dict[Versions, Replica] = {}
    failures: dict[Versions, CutlineError] = {}
    for versions in every:
        versions.peers = lambda: [one.session.device for one in replicas.values() if one.session.device]
        try:
            replicas[versions] = versions.open()
        except CutlineError as error:
            failures[versions] = error
    if not replicas:
        for refusal in (one for one in failures.values() if not isinstance(one, Unavailable | NoStorage)):
            raise refusal
        for versions, outage in failures.items():
            if not replicas and (replica := versions.open_alone(outage)):
                replicas[versions] = replica
                log.warning("%s Running on this device meanwhile.", outage)
        if not replicas:
            raise failures[every[0]]
    runner = next(iter(replicas.values())).session.runner
    for versions in (
        one for one in every if one not in replicas
    ):  # these take no call, and only look for their server
        replicas[versions] = replica_without_bundle(runner, versions.remote, failures[versions])
        log.warning("%s is not used for now. %s", versions.remote.url, failures[versions])
    return Client([replicas[versions] for versions in every], every)
