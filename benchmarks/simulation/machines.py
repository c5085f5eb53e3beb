"""The made-up device, its inputs, and the server behind its link."""

from __future__ import annotations

import math
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from greenlet import getcurrent

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.scenario import ERROR, MEAN_MARGIN, SLOWER_CPU, Scenario
from dag.graph.nodes import OUTPUT
from dag.planning.plan import Pass, Plan
from edge_client.adapt.records import Size
from edge_client.inputs import Input
from edge_client.media.clip import CodedFrame
from edge_client.network.remote import Trip
from edge_client.runners.base import Call, Head, Runner
from shared import wire
from shared.codecs import SOURCE
from shared.errors import DeadlineExceeded

_SLICES, _POLL_S, _TURN_MS = 6, 0.1, 5


class Surroundings(NamedTuple):
    """What the machines of one simulation share."""

    scenario: Scenario
    clock: Clock
    chance: random.Random

    def jitter(self, value: float) -> float:
        return value * self.chance.lognormvariate(0, 0.05)

    def sent_by(self, start_s: float, size_bytes: float) -> float:
        """When the link has carried so many bytes. Its rate changes only at tenths of a second."""
        while True:
            rate, end_s = self.scenario.mbps(start_s) * 125_000, (math.floor(start_s * 10 + 1e-6) + 1) / 10
            if size_bytes <= rate * (end_s - start_s):
                return start_s + size_bytes / rate
            start_s, size_bytes = end_s, size_bytes - rate * (end_s - start_s)


class Device(Runner):
    """One core. A pass holds the others up until it ends. The making of an engine gets a tenth of what calls want."""

    engine = "onnx"

    def __init__(self, world: Surroundings) -> None:
        super().__init__("cpu")
        self.world, self._loaded, self._free_at = world, {(OUTPUT, "float32")}, 0.0

    @property
    def engines(self) -> frozenset[tuple[str, str]]:
        return frozenset(self._loaded)

    def is_loaded(self, one: Pass) -> bool:
        return one.device is None or (one.cut, one.precisions.device) in self._loaded

    def load(self, plan: Plan, with_tail: bool) -> None:
        scenario = self.world.scenario
        for one in (one for one in plan.passes if not self.is_loaded(one)):
            left_ms = 1000 * scenario.making_s * SLOWER_CPU
            while left_ms > 0:
                turn_ms = max(1000 * (self._free_at - self.world.clock.now_s) / 9, _TURN_MS)
                self.compute(min(turn_ms, left_ms))
                left_ms -= turn_ms
            self._loaded.add((one.cut, one.precisions.device))

    def compute(self, ms: float) -> None:
        world, now_s = self.world, self.world.clock.now_s
        self._free_at = max(self._free_at, now_s) + world.jitter(ms / 1000) * world.scenario.heat(now_s)
        world.clock.wait(self._free_at - now_s)

    def run(self, plan: Plan, call: Call, with_tail: bool) -> Any:
        raise NotImplementedError


class Photo(Input):
    """An input whose exact scores lead by a margin, which each draft moves by an error of its own."""

    def __init__(
        self, device: Device, size: Size, sent_bytes: float, frame: CodedFrame | None = None
    ) -> None:
        """As a source it takes `sent_bytes`, or those of a camera's `frame` that the server lacks."""
        super().__init__(device, Call(((), {}), [], size))
        self._frame = frame
        scenario, clock, chance = device.world
        self._sent_bytes, times = sent_bytes, scenario.errors(clock.now_s)
        self.margin = scenario.margin or chance.expovariate(1 / MEAN_MARGIN)
        self._error = chance.gauss(0, ERROR * times * math.sqrt(math.pi / 2))
        self._trait = chance.gauss(0, 0.5) + (10 if times > 1 and scenario.is_visible else 0)
        self._trait += scenario.traits(clock.now_s)

    def _scores(self, one: Pass | None) -> np.ndarray:
        return np.float32([[self.margin + (self._error if one and one.trial else 0), 0]])

    @contextmanager
    def head(self, decision: Any) -> Iterator[Head]:
        one, device, factor = decision.plan.first, self.runner, self.call.size.factor

        def finish() -> np.ndarray:
            device.compute(device.world.scenario.local_ms * factor)
            return self._scores(None)

        device.compute(one.device_ms * factor + 1)
        if one.local:
            yield Head(str(one.device), lambda: self._scores(one))
        else:
            is_redone = (
                decision.plan.redoes_on_server and abs(self._scores(one)[0, 0]) < decision.plan.check.margin
            )
            yield Head("onnx", finish, [], lambda reply: self._scores(None if is_redone else one))

    def send(self, head: Head, decision: Any, ask: Any) -> wire.Reply:
        plan, factor = decision.plan, self.call.size.factor
        size_bytes = round(
            self._sent_bytes if plan.first.codec is SOURCE else plan.first.up.size_bytes * factor
        )
        margin, work_ms, checked = (
            abs(float(self._scores(plan.first)[0, 0])),
            plan.first.server_ms * factor,
            None,
        )
        if plan.redoes_on_server:
            checked = [margin], [abs(self._error)] * (margin < plan.check.margin)
        redo_ms = plan.redo.server_ms * factor if checked and checked[1] else 0
        getcurrent().work = work_ms, redo_ms

        def ask_for(size_bytes: int) -> wire.Reply:
            return ask(decision.wait_s(size_bytes), tensors=[{"data": [bytes(size_bytes)]}])

        if self._frame and plan.first.codec is SOURCE:
            reply = self._frame.send(Server.url, lambda source, _: ask_for(sum(map(len, source.data))))
        else:
            reply = ask_for(size_bytes)
        reply.checked = checked
        return reply

    def redo(self, rows: Any) -> Input:
        return self

    def again(self) -> Input:
        return self

    def traits(self, reply: wire.Reply | None) -> list[float]:
        return [self._trait]


class Server:
    """The link, which uploads share slice by slice, and one queue behind it."""

    url = "simulated"

    def __init__(self, world: Surroundings) -> None:
        self._world, self._link_free_at, self._free_at = world, 0.0, 0.0
        self.closed, self.probed = threading.Event(), list[int]()

    def _wait_until(self, moment_s: float, deadline: Callable[[], float]) -> None:
        clock = self._world.clock
        while moment_s - clock.now_s > 1e-8:
            if (left_s := deadline()) <= 0:
                raise DeadlineExceeded("The server did not answer in time.")
            clock.wait(min(moment_s - clock.now_s, left_s, _POLL_S))

    def _request(
        self, kind: str, size_bytes: int, work_s: float, deadline: Callable[[], float]
    ) -> tuple[Trip, float]:
        world, clock, scenario = self._world, self._world.clock, self._world.scenario
        started, first_at = clock.now_s, None
        if error := scenario.failure(kind):
            self._wait_until(math.inf if isinstance(error, DeadlineExceeded) else started + 1e-3, deadline)
            raise error
        for _ in range(slices := _SLICES if size_bytes else 1):
            self._link_free_at = world.sent_by(
                max(self._link_free_at, clock.now_s), (size_bytes + 300) / slices
            )
            self._wait_until(self._link_free_at, deadline)
            first_at = first_at or clock.now_s
        arrived, queue_s = clock.now_s, scenario.queue_ms / 1000
        if kind == "audit":  # it gets what the calls leave
            work_s *= 4
        elif work_s:
            queue_s += max(self._free_at - arrived, 0)
            self._free_at = max(self._free_at, arrived) + work_s
        server_s = queue_s + work_s if work_s else 0
        self._wait_until(arrived + server_s + scenario.rtt_ms / 1000 + world.chance.random() * 2e-3, deadline)
        network_ms = (clock.now_s - started - server_s) * 1000
        return Trip(
            started, size_bytes, 0, network_ms, (arrived - first_at) * 1000, 0, queue_s * 1000
        ), server_s

    def probe(self, size_bytes: int, deadline: Callable[[], float]) -> Trip:
        self.probed.append(size_bytes)
        return self._request("probe", size_bytes, 0, deadline)[0]

    def infer(self, body: bytes, deadline: Callable[[], float]) -> tuple[wire.Reply, Trip]:
        world, scenario = self._world, self._world.scenario
        if b"\xa4warm\xc3" in body[:200]:
            return wire.Reply(engine="onnx"), self._request("warm", 0, scenario.making_s, deadline)[0]
        work_ms, redo_ms = (world.jitter(one) * scenario.load(world.clock.now_s) for one in getcurrent().work)
        kind = "audit" if body.endswith(b"\xa5aside\xc3") else "call"
        trip, server_s = self._request(kind, len(body), (work_ms + redo_ms) / 1000, deadline)
        return wire.Reply(engine="onnx", compute_ms=work_ms, server_ms=1000 * server_s), trip
