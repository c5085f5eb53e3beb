"""The client's background thread: it finds the server again, probes an unused link, and finds and readies routes."""

from __future__ import annotations

import logging
import threading
import time

import torch

from dag.graph.nodes import INPUT
from dag.planning.costs import Payload, input_payloads
from edge_client.adapt.pilot import Pilot, Route
from edge_client.device import Device
from edge_client.network.transport import Patience
from edge_client.runners.base import Call
from shared import wire
from shared.errors import CutlineError, DeadlineExceeded, Unavailable

PROBE_BYTES_PER_S = 8_000  # the budget while calls run locally, headers included
_PROBE_BYTES = 10_000
_HEADER_BYTES = 500  # a generous figure for one request and its reply
_PROBE_EVERY_S = (_PROBE_BYTES + 2 * _HEADER_BYTES) / PROBE_BYTES_PER_S
_FIRST_PROBE_BYTES = (16_000, 64_000, 256_000)  # at connect, each only if the last was too quick to time
_ACTIVE_S = 60  # with no call for this long, the scout sends nothing
_PAUSES_S = (0.2, 0.25, 0.5, 1.0)  # between looks, by the number of failures in a row
_ANSWER_S = 2.0
_ENGINE_S = 120.0
_INPUTS_EVERY_S, _INPUTS_SHARE = 3.0, 0.005  # or less often, to stay within this share of the device's time
_DEVICE_EVERY_S = 30.0


class Scout:
    def __init__(self, device: Device, pilot: Pilot, adaptive: bool) -> None:
        self._device, self._pilot, self._adaptive = device, pilot, adaptive
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._work, name="cutline-scout", daemon=True)
        self._called = self._probed = self._inputs_due = time.monotonic()
        self._failures = 0
        self._inputs: list[torch.Tensor] | None = None
        self._first_call = True

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Cancel the remote first, or this waits for whatever is under way."""
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def before_call(self, call: Call) -> None:
        """Real inputs may compress far better or worse than the bundle's example did."""
        self._called = time.monotonic()
        if self._adaptive and self._first_call:
            self._first_call = False
            self._learn_inputs(call.leaves, weight=0)
        elif self._adaptive and self._called > self._inputs_due:
            self._inputs, self._inputs_due = call.leaves, self._called + _INPUTS_EVERY_S

    def ping(self) -> None:
        trip, queue_ms = self._device.remote.probe(
            0, Patience(_ANSWER_S + self._pilot.estimates.link.rtt_ms / 500)
        )
        with self._pilot.lock:
            self._pilot.estimates.add_ping(trip)
            self._pilot.estimates.queue.add(queue_ms)

    def _probe(self, size_bytes: int) -> float:
        """Milliseconds beyond the round trip."""
        self._probed, estimates = time.monotonic(), self._pilot.estimates
        try:
            trip, queue_ms = self._device.remote.probe(size_bytes, Patience(_ANSWER_S))
        except DeadlineExceeded:  # the ping before it got through, so the link is slow and not dead
            estimates.add_timeout(size_bytes, _ANSWER_S * 1000)
            return _ANSWER_S * 1000
        with self._pilot.lock:
            estimates.add_trip(trip)
            estimates.queue.add(queue_ms)
        return trip.network_ms - estimates.link.rtt_ms

    def measure_link(self) -> None:
        for _ in range(3):
            self.ping()
        for size_bytes in _FIRST_PROBE_BYTES:
            self._pilot.estimates.forget_bandwidth()
            if self._probe(size_bytes) > 25:
                break

    def time_device(self) -> None:
        """A stored profile may be from a cooler or idler day."""
        runner, local = self._device.runner, self._pilot.local
        if not self._pilot.is_ready(local) or not 2 < local.candidate.device_ms < float("inf"):
            return
        for _ in range(3):
            example, started = runner.example(), time.perf_counter()
            runner.run(local.cut, example, lambda *_: None)
            factor = (time.perf_counter() - started) * 1000 / local.candidate.device_ms
            with self._pilot.lock:
                self._pilot.estimates.device.add(factor)
            if 0.8 < factor / self._pilot.estimates.device.value < 1.25:
                break
        self._pilot.device_timed = time.monotonic()

    def warm_server(self, cut: str) -> None:
        request = wire.Request(fingerprint=self._device.bundle.fingerprint, cut=cut, warm=True)
        self._device.remote.infer(wire.pack(request), Patience(_ENGINE_S))
        self._pilot.warm_cuts.add(cut)

    def make_ready(self, route: Route) -> None:
        if route.cut.key not in self._pilot.warm_cuts and not self._pilot.outage:
            self.warm_server(route.cut.key)
        if self._device.runner.frugal:  # the old layers are about to go, so calls must not ask for them again
            self._pilot.adopt(route)
        self._device.runner.load(route.cut, self._pilot.can_finish)

    def _work(self) -> None:
        pilot = self._pilot
        while not self._stopped.wait(_PAUSES_S[min(self._failures, len(_PAUSES_S) - 1)]):
            now = time.monotonic()
            if now - self._called > _ACTIVE_S or now < max(
                pilot.not_before, pilot.rest_until if pilot.outage else 0
            ):
                continue
            try:
                self._recover() if pilot.outage or pilot.refusal else self._tend(now)
            except Unavailable as error:
                self._failures += 1
                pilot.report_outage(error)
            except CutlineError as error:
                self._failures += 1
                pilot.refusal = error
            except (
                Exception
            ):  # such as a full disk; without this thread the server would never be found again
                self._failures += 1
                logging.getLogger("cutline").exception(
                    "Cutline's background work failed, and will be tried again."
                )

    def _recover(self) -> None:
        """The server counts as back once it has this model's engine ready, not merely when it answers."""
        self.ping()
        for cut in {route.cut.key for route in self._pilot.routes() if not route.cut.local} or {INPUT}:
            if not self._device.bundle.cut(cut).local:
                self.warm_server(cut)
        if self._adaptive and time.monotonic() - self._probed > _PROBE_EVERY_S:
            self._probe(_PROBE_BYTES)
        self._failures, self._pilot.outage, self._pilot.refusal = 0, None, None

    def _tend(self, now: float) -> None:
        pilot = self._pilot
        self._failures = 0
        if not self._adaptive:
            return
        pilot.search()
        routes = pilot.routes()
        for route in pilot.wanted():
            if not pilot.is_ready(route):
                with pilot.making_engines():
                    self.make_ready(route)
        if self._inputs is not None:
            inputs, self._inputs = self._inputs, None
            self._learn_inputs(inputs, weight=0.3)
        if self._called > self._probed and now - self._probed > _PROBE_EVERY_S:
            if now - pilot.link_timed > _PROBE_EVERY_S and not pilot.in_flight:
                self._probed = now
                self.ping()
                pilot.estimates.server.add(1)  # unused, the server is assumed to return to its profile
                if pilot.server_could_help() or not all(route.cut.local for route in routes):
                    self._probe(_PROBE_BYTES)
            elif pilot.estimates.rtt_in_doubt:
                self._probed = now
                self.ping()
        if (
            pilot.estimates.device.value > 1.3
            and now - pilot.device_timed > _DEVICE_EVERY_S
            and self._called > pilot.device_timed
        ):
            self.time_device()

    def _learn_inputs(self, leaves: list[torch.Tensor], weight: float) -> None:
        """Move each input's packed sizes `weight` of the way to these. A change of kind is taken whole."""
        costs, changed, started = self._pilot.costs, {}, time.monotonic()
        for value, seen in input_payloads(costs, self._device.bundle, [leaves]).items():
            old, packed = costs.payloads[value], seen.packed_bytes
            ratios = [
                packed[codec] / max(old.packed_bytes[codec], 1)
                for codec in packed.keys() & old.packed_bytes.keys()
            ]
            if packed.keys() != old.packed_bytes.keys() or any(not 0.5 < ratio < 2 for ratio in ratios):
                changed[value] = seen
            elif any(abs(ratio - 1) * weight > 0.05 for ratio in ratios):
                blended = {
                    codec: size + weight * (packed[codec] - size) for codec, size in old.packed_bytes.items()
                }
                changed[value] = Payload(old.size_bytes, blended, True)
        if changed:
            self._pilot.set_payloads(changed)
        self._inputs_due = started + max(_INPUTS_EVERY_S, (time.monotonic() - started) / _INPUTS_SHARE)
