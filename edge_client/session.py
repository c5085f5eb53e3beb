"""One version of a model on one server: the parts that a call runs through, and the background requests."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from dag.planning.plan import Plan
from edge_client.adapt.health import Health
from edge_client.adapt.limits import RequestLimit, Setup
from edge_client.adapt.records import Size
from edge_client.cache.bundle import CachedBundle
from edge_client.device import Device
from edge_client.jobs import give_way
from edge_client.network.deadlines import NO_FALLBACK, Traffic
from edge_client.network.remote import Remote, Trip
from edge_client.network.transport import Deadline, within
from edge_client.runners.base import Runner
from shared import wire
from shared.errors import CutlineError, DeadlineExceeded, NoStorage, TooLarge

PROBE_S = 2.0  # how long a probe may take, besides two round trips
ENGINE_S = 120.0  # for the server to make an engine


class Session:
    """One version of a model on one server. It has no `device` for as long as the server has never been reached."""

    def __init__(
        self,
        runner: Runner,
        remote: Remote,
        setup: Setup,
        device: Device | None = None,
        deadline_ms: float | None = None,
    ) -> None:
        self.runner, self.remote, self.setup, self.traffic = runner, remote, setup, Traffic()
        self.device, self.deadline_ms, self.health = device, deadline_ms, Health()
        self.probes: deque[Trip] = deque()  # until the controller takes them
        self.bundle: CachedBundle | None = device.bundle if device else None
        self.limit = RequestLimit()
        # How long the server takes to make an engine for the whole model.
        self.load_s = device.bundle.served.profile.making_ms / 1000 if device else 0.0

    def suits(self, plan: Plan, size: Size) -> bool:
        """Whether the server would accept a plan's requests at this size, and the device has the memory for it."""
        return self.limit.admits(plan, size) and self.setup.fits(plan, size)

    def refuse_fits(self, error: CutlineError) -> None:
        """Rules out the codec `fitted`, since one end lacks the fits."""
        self.limit = self.limit._replace(why=str(error), takes_fits=False)

    def cut_name(self, key: str) -> str:
        """A cut's name as the caller spelt it, if it is the one that they asked for."""
        pinned = self.setup.cut
        return pinned.name if pinned and pinned.key == key else key

    def probe(self, size_bytes: int, rtt_ms: float) -> None:
        """Measures the link by uploading this many bytes. An upload that times out still shows that the link is slow."""
        started, seconds = time.perf_counter(), PROBE_S if self.setup.can_finish else NO_FALLBACK.slack_s
        try:
            self.probes.append(self.remote.probe(size_bytes, within(seconds + 2 * rtt_ms / 1000)))
            self.traffic.heard_at = time.perf_counter()
        except TooLarge:
            pass  # a proxy's limit, which says nothing of the link
        except DeadlineExceeded:
            if not size_bytes:
                raise
            self.probes.append(Trip(started, size_bytes, 0, (time.perf_counter() - started) * 1000, 0, 0))

    def ping(self) -> None:
        """Pings the server, so that the requests under way can tell a busy link from a dead one."""
        with suppress(CutlineError):
            self.remote.probe(0, within(PROBE_S))
            self.traffic.heard_at = time.perf_counter()

    def look(self, size_bytes: int, rtt_ms: float, plans: Iterable[Plan]) -> None:
        """Probes the link. A lost server counts as back only once it has loaded the engines of `plans`."""
        was_lost = self.health.outage
        try:
            for one in sorted({0, size_bytes}):  # a ping tells a dead link from a slow one
                self.probe(one, rtt_ms)
            if was_lost:
                for plan in plans:
                    self.warm(plan, within(ENGINE_S))
                self.health.found()
                if self.device:
                    self.device.share()
        except CutlineError as error:
            self.health.lose(error)

    def warm(self, plan: Plan, deadline: Deadline) -> None:
        """Has the server make the engines that it lacks for a plan, and downloads the plan's encoders."""
        assert self.bundle is not None
        for one in plan.passes:
            if not self.health.has_engine(one):
                request = Plan(one).request(self.bundle, self.bundle.served, warm=True)
                self.remote.infer(wire.pack(request), deadline)
                try:
                    self.bundle.fetch_encoders(one, deadline)
                except (wire.OtherCalibration, NoStorage) as error:
                    self.refuse_fits(error)
                self.health.made_engine(one)

    def fetch(self, plan: Plan, size: Size, deadline: Deadline | None = None) -> None:
        """Downloads the files that a plan needs on the device."""
        assert self.bundle is not None
        for one in plan.passes:
            self.bundle.fetch(self.runner.files(one.cut, self.setup.can_finish_for(size)), deadline)

    def load(self, plan: Plan, size: Size, is_spare: bool) -> None:
        """Makes a plan's engines on the device, unless they would push out those of the server in use."""
        if not (self.runner.frugal and is_spare):
            give_way()
            self.runner.load(plan, self.setup.can_finish_for(size))
