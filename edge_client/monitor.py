"""The slow work that the router asks for: finding the server again, probing the link, and readying plans."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from dag.graph.nodes import INPUT
from edge_client.device import Device
from edge_client.inputs import InputSampler
from edge_client.network.transport import within
from edge_client.routing.deadlines import NO_FALLBACK
from edge_client.routing.plan import REFUSALS, Plan
from edge_client.routing.probes import PING
from edge_client.routing.router import Router
from edge_client.server import Server
from shared.calibration import Precisions
from shared.codecs import RAW
from shared.errors import CutlineError, DeadlineExceeded, TooLarge

log = logging.getLogger("cutline")

_STEP_S, _AFTER_FAULT_S = 0.1, 5.0
_FIRST_PROBE_BYTES = (16_000, 64_000, 256_000)  # at connect, each only if the last was too quick to time
PING_S = 2.0
THREAD_NAME = "cutline-monitor"
_ENGINE_S = 120.0


class Background:
    """A thread that repeats `step` until it is stopped."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._work, args=(step,), name=THREAD_NAME, daemon=True)
        self._thread.start()

    def _work(self, step: Callable[[], None]) -> None:
        while not self._stopped.wait(_STEP_S):
            try:
                step()
            except Exception:  # without this thread the server would never be found again
                log.exception("Cutline's background work failed, and will be tried again.")
                self._stopped.wait(_AFTER_FAULT_S)

    def stop(self, wait: bool = True) -> None:
        """Close the remote first, or this waits for whatever is under way."""
        self._stopped.set()
        if wait and self._thread is not threading.current_thread():
            self._thread.join()


class Monitor:
    def __init__(self, device: Device, router: Router, server: Server, inputs: InputSampler) -> None:
        self._device, self._router, self._server, self._inputs = device, router, server, inputs
        self._can_finish = router.setup.can_finish

    def connect(self) -> None:
        """Measure the link, and have the server ready for the first plan."""
        router = self._router
        self._device.share()
        if router.setup.adaptive:
            for size_bytes in (PING, PING, PING, *_FIRST_PROBE_BYTES):
                if self._probe(size_bytes, first=True) > router.link().rtt_ms + 25 and size_bytes:
                    break
        load_s = sum(layer.load_ms for layer in self._device.info.profile.layers) / 1000
        self._warm(router.first_plan(), NO_FALLBACK.seconds(load_s) if self._can_finish else _ENGINE_S)

    def step(self) -> None:
        router = self._router
        if self._server.is_overdue():
            with suppress(CutlineError):
                self._server.probe(PING, within(PING_S))
        try:
            if router.server_is_up:
                self._tend()
            elif router.look_is_due():
                self._look()
        except CutlineError as error:
            router.server_failed(error)

    def _look(self) -> None:
        """The server counts as back once it has this model's engine ready, not merely when it answers."""
        for size_bytes in self._router.probes_due():
            self._probe(size_bytes)
        remote = [plan for plan in self._router.plans() if not all(one.cut.local for one in plan.passes)]
        whole = Plan(
            self._device.bundle.cut(INPUT), RAW, None, None, Precisions(server=self._device.info.precision)
        )
        for plan in remote or [whole]:
            self._warm(plan, _ENGINE_S)
        self._router.server_found()
        self._device.share()

    def _tend(self) -> None:
        if not self._router.setup.adaptive:
            return
        for plan in self._router.search():
            try:
                with self._router.making_engines(plan):
                    self._make_ready(plan)
            except REFUSALS:
                raise
            except CutlineError as error:  # calls do not depend on it, so they go on as before
                log.info("The cut %s could not be made ready: %s", plan.cut.name, error)
        self._inputs.catch_up()
        for size_bytes in self._router.probes_due():
            self._probe(size_bytes)

    def _make_ready(self, plan: Plan) -> None:
        runner, with_tail = self._device.runner, self._router.with_tail()
        self._warm(plan, _ENGINE_S)
        for one in plan.passes:
            runner.fetch(one.cut, with_tail)
        if runner.frugal:  # the old layers are about to go, so calls must not ask for them again
            self._router.adopt(plan)
        if not runner.stays_on_caller:
            runner.load(plan, with_tail)

    def _warm(self, plan: Plan, seconds: float) -> None:
        for one in plan.passes:
            if not self._router.is_warm(one):
                self._router.server_warmed(one, self._server.warm(one, within(seconds)))

    def _probe(self, size_bytes: int, first: bool = False) -> float:
        """Its milliseconds. A probe that fails after its ping got through shows a slow link, and not a dead one."""
        seconds = PING_S if self._can_finish else NO_FALLBACK.slack_s
        started, trip = time.perf_counter(), None
        try:
            trip = self._server.probe(size_bytes, within(seconds + self._router.link().rtt_ms / 500))
        except (DeadlineExceeded, TooLarge):
            if not size_bytes:
                raise
        finally:
            waited_ms = (time.perf_counter() - started) * 1000
            self._router.learn_probe(size_bytes, trip, waited_ms, first)
        return waited_ms if trip else float("inf")
