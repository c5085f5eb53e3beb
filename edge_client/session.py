"""One version of a model on one server: the parts that a call runs through, and the requests that are no call's."""

from __future__ import annotations

import time
from contextlib import suppress

from dag.planning.plan import Pass, Plan
from edge_client.adapt.limits import Setup
from edge_client.adapt.records import Size
from edge_client.cache.bundle import CachedBundle
from edge_client.device import Device
from edge_client.network.deadlines import NO_FALLBACK, Traffic
from edge_client.network.remote import Remote, Trip
from edge_client.network.transport import Deadline, within
from edge_client.runners.base import Runner
from shared import wire
from shared.errors import CutlineError, DeadlineExceeded, TooLarge

PROBE_S = 2.0  # how long a probe may take, besides two round trips


class Session:
    """It learns nothing and has no thread. There is no `device` for as long as the server has never been reached."""

    def __init__(
        self,
        runner: Runner,
        remote: Remote,
        setup: Setup,
        device: Device | None = None,
        deadline_ms: float | None = None,
    ) -> None:
        self.runner, self.remote, self.setup, self.traffic = runner, remote, setup, Traffic()
        self.device, self.deadline_ms = device, deadline_ms
        self.bundle: CachedBundle | None = device.bundle if device else None
        layers = device.bundle.served.profile.layers if device else []
        self.load_s = sum(layer.load_ms for layer in layers) / 1000  # for the server to make a whole engine

    def cut_name(self, key: str) -> str:
        """A cut's name as the caller spelt it, if it is the one that they asked for."""
        pinned = self.setup.cut
        return pinned.name if pinned and pinned.key == key else key

    def probe(self, size_bytes: int, rtt_ms: float) -> Trip | None:
        """Times a body of this size. If the body is not taken in time, the trip says that the link is at least so slow."""
        started, seconds = time.perf_counter(), PROBE_S if self.setup.can_finish else NO_FALLBACK.slack_s
        try:
            trip = self.remote.probe(size_bytes, within(seconds + rtt_ms / 500))
        except TooLarge:  # a proxy's limit, which says nothing of the link
            return None
        except DeadlineExceeded:
            if not size_bytes:
                raise
            return Trip(started, size_bytes, 0, (time.perf_counter() - started) * 1000, 0, 0)
        self.traffic.heard_at = time.perf_counter()
        return trip

    def ping(self) -> None:
        """Tells the requests under way whether the server can still be heard."""
        with suppress(CutlineError):
            self.probe(0, 0)

    def warm(self, one: Pass, deadline: Deadline) -> None:
        """Has the server make the engine for its part of a pass."""
        assert self.bundle is not None
        request = Plan(one).request(self.bundle, self.bundle.served, warm=True)
        self.remote.infer(wire.pack(request), deadline)

    def fetch(self, plan: Plan, size: Size, deadline: Deadline | None = None) -> None:
        """Downloads the files that a plan needs on the device."""
        assert self.device is not None
        for one in plan.passes:
            self.device.bundle.fetch(
                self.device.runner.files(one.cut, self.setup.can_finish_for(size)), deadline
            )

    def load(self, plan: Plan, size: Size, is_spare: bool) -> None:
        """Makes a plan's engines on the device, unless only a call may, or they would push out those in use."""
        assert self.device is not None
        if not (self.runner.stays_on_caller or (self.runner.frugal and is_spare)):
            self.device.runner.load(plan, self.setup.can_finish_for(size))

    def share_profile(self) -> None:
        if self.device:
            self.device.share()
