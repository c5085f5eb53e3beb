"""A device that knows its bundle: the first plan, and then each call from route to result."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dag.graph.cuts import Cut
from dag.planning.costs import Costs, bundle_costs
from dag.planning.planner import Conditions, Planner
from dag.profiling.layers import codec_speeds
from edge_client.adapt.pilot import Pilot, Use
from edge_client.adapt.scout import Scout
from edge_client.device import Device
from edge_client.exchange import Exchange, Result
from edge_client.network.transport import Patience
from edge_client.stream import Turn
from shared.errors import Overloaded, Unavailable
from shared.options import LINKS, Connection, Goal, Run

# A default deadline is (factor, seconds) over the predicted wait. It is short where the planner chose the
# server only to save time, and long where missing it means overruling the caller or failing the call.
_WHEN_PLANNED = (2, 0.2)
_WHEN_PINNED = (3, 1.0)
_WHEN_HELPLESS = (10, 10.0)


class Session:
    def __init__(
        self, device: Device, run: Run, goal: Goal, connection: Connection, outage: Unavailable | None
    ) -> None:
        """`outage` is why the server could not be reached, if the device is starting from its cache."""
        self.device, self._deadline_ms = device, connection.deadline_ms
        bundle, runner = device.bundle, device.runner
        cut = None if run.cut == "auto" else bundle.cut(run.cut)
        if cut:
            runner.check(cut)
        # The limits need no profile, so one that nothing meets is reported before anything is downloaded.
        offered = None if len(runner.cuts) == len(bundle.cuts) and runner.engine != "hooks" else runner.cuts
        untimed = replace(
            bundle_costs(bundle, None, device.info.profile, device.info.calibration), offered=offered
        )
        Planner(untimed, goal, cut, run.codec).best(Conditions(LINKS["lan"]))

        can_finish = connection.fallback and runner.can_finish and device.largest_head.local
        if outage and not can_finish:
            raise outage
        adaptive = cut is None or (run.codec == "auto" and not cut.local)
        self._allowance = _WHEN_HELPLESS if not can_finish else _WHEN_PINNED if cut else _WHEN_PLANNED
        costs, fresh = self._costs(untimed, cut, adaptive, can_finish, online=outage is None)
        self.pilot = Pilot(runner, costs, goal, cut, run.codec, can_finish)
        self.scout = Scout(device, self.pilot, adaptive)
        self._start(outage, adaptive, retime=cut is None and not fresh)

    def _costs(
        self, untimed: Costs, cut: Cut | None, adaptive: bool, can_finish: bool, online: bool
    ) -> tuple[Costs, bool]:
        """The costs to plan with, and whether the device was measured just now."""
        device = self.device
        if not adaptive:
            return untimed, True
        if cut and not can_finish:  # only the codec is open, and only the head may be downloaded
            return replace(untimed, device_codecs=codec_speeds()), True
        profile = known = device.known_profile(online)
        if profile is None:
            profile = device.measure()
            if online:
                device.share(profile)
        return bundle_costs(
            device.bundle, profile, device.info.profile, device.info.calibration
        ), known is None

    def _start(self, outage: Unavailable | None, adaptive: bool, retime: bool) -> None:
        pilot, scout, device = self.pilot, self.scout, self.device
        if retime and device.largest_head.local:
            device.runner.load(pilot.local.cut, pilot.can_finish)
            scout.time_device()
        try:
            if outage:
                raise outage
            if adaptive:
                scout.measure_link()
            scout.make_ready(pilot.first_route())
        except Unavailable as error:
            if not pilot.can_finish:
                raise
            pilot.report_outage(error)
            scout.make_ready(pilot.first_route())
        scout.start()

    def run(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        patience: Patience | None = None,
        turn: Turn | None = None,
    ) -> Result:
        """`turn` is given for the frames of a stream."""
        if turn:  # first, since a frame's route depends on what the server has in hand by then
            turn.hold(True)
        started, pilot = time.perf_counter(), self.pilot
        call = self.device.runner.bind(args, kwargs)
        self.scout.before_call(call)
        if pilot.refusal:
            raise type(pilot.refusal)(str(pilot.refusal))
        size_factor = self.device.runner.size_factor(call)
        use: Use = "call" if turn is None else "latest" if turn.latest else "stream"
        route, reason = pilot.route(size_factor, use), None
        if (outage := pilot.outage) and pilot.can_finish:
            route, reason = pilot.local, str(outage)
        elif not route.cut.local:
            self._wait_as_asked()
        remote = not route.cut.local
        with pilot.lock:
            others = pilot.in_flight
            pilot.in_flight += remote

        def allow_s(size_bytes: int) -> float:
            if self._deadline_ms is not None:
                return self._deadline_ms / 1000 - (time.perf_counter() - started)
            factor, slack_s = self._allowance
            return (
                factor * max(pilot.in_flight, 1) * pilot.expected_wait_ms(route, size_bytes) / 1000 + slack_s
            )

        exchange = Exchange(
            self.device.runner,
            self.device.remote,
            route.cut,
            route.candidate.codec,
            allow_s,
            pilot.can_finish,
            patience,
            turn,
        )
        try:
            return exchange.run(call, reason)
        finally:
            with pilot.lock:
                pilot.in_flight -= remote
                others = max(others, pilot.in_flight)
            if not (patience and patience.cancelled.is_set()):
                pilot.observe(route, exchange, size_factor, others)

    def _wait_as_asked(self) -> None:
        """Honour an earlier Retry-After, on a device that has no other way to an answer."""
        wait_s = self.pilot.not_before - time.monotonic()
        if wait_s > (self._deadline_ms / 1000 if self._deadline_ms else self._allowance[1]):
            raise Overloaded(f"The server asked to be left alone for another {wait_s:.1f} s.", wait_s)
        if wait_s > 0:
            time.sleep(wait_s)
