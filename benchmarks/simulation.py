"""The real call and the real controller, between a made-up device, link and server, on a simulated clock.

Every timing is emulated. Threads are greenlets, so a scenario of minutes takes a fraction of a second, and its seed
repeats it exactly.
"""

from __future__ import annotations

import heapq
import itertools
import math
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from greenlet import getcurrent, greenlet

from dag.bundle.manifest import Meaning
from dag.graph.cuts import resolve_cut
from dag.graph.nodes import INPUT, OUTPUT, Graph
from dag.planning.costs import Costs, Machine, Payload
from dag.planning.plan import Pass, Plan
from edge_client.adapt.controller import Controller
from edge_client.adapt.limits import Setup
from edge_client.adapt.records import Size, Use
from edge_client.adapt.replica import Replica
from edge_client.call import run_call
from edge_client.connect import reach_server
from edge_client.inputs import Input
from edge_client.network.remote import Trip
from edge_client.result import Result
from edge_client.runners.base import Call, Head, Runner
from edge_client.session import Session
from edge_client.stream import Slot
from shared import wire
from shared.calibration import Calibration, Precisions, Threshold, Trial
from shared.codecs import SOURCE
from shared.errors import CutlineError, DeadlineExceeded
from shared.messages import CodecSpeed, Engine
from shared.options import Goal

Curve = Callable[[float], float]  # of the seconds since the start

GRAPH = Graph({INPUT: [], "a": [(INPUT, 0)], "b": [("a", 0)], OUTPUT: [("b", 0)]})
_SLICES, _POLL_S = 6, 0.1
_INT8_SHARE, _DRAFT_BYTES_SHARE, _ERROR = 0.4, 0.3, 0.1
_MEAN_MARGIN, _SLOWER_CPU = 4.0, 5
_CHECKS = [Threshold(0, 0, 4, 0.0125, 0.02), Threshold(0.15, 0.04, 0, 0.003, 0.006)]
_CHECKS += [Threshold(0.3, 0.07, 0, 0.001, 0.002), Threshold(1, 0.22, 0, 0, 0.0002)]
_CLOCKED = [
    "edge_client.call",
    "edge_client.exchange",
    "edge_client.session",
    "edge_client.network.transport",
]


def steady(value: float) -> Curve:
    return lambda at_s: value


@dataclass
class Scenario:
    """A model, two machines and a link. The curves say how each changes, and a test may change them as it goes."""

    mbps: Curve
    rtt_ms: float = 10
    local_ms: float = 200  # as profiled
    server_ms: float = 40
    input_bytes: int = 70_000
    heat: Curve = field(default=steady(1))  # how many times slower the device is than its profile
    load: Curve = field(default=steady(1))  # and the server
    queue_ms: float = 0
    errors: Curve = field(default=steady(1))  # how many times the calibration's the drafts' errors are
    margin: float | None = None  # of every input; by default they vary as the samples' did
    is_visible: bool = True  # whether the inputs' traits change with the errors
    level: float | None = None  # `min_agreement`
    frame_bytes: Callable[[int], float] | None = None  # for a video, each frame's packets
    making_s: float = 0  # what an engine costs the server
    cut: str | None = None
    failure: Callable[[str], CutlineError | None] = lambda kind: (
        None
    )  # of a "call", "audit", "probe" or "warm"
    seed: int = 0

    def costs(self) -> Costs:
        def machine(whole_ms: float, cpu: float) -> Machine:
            shares = {"float32": 1} | ({"int8": _INT8_SHARE} if self.level else {})
            return Machine(
                {
                    Engine("onnx", one): dict.fromkeys("ab", share * whole_ms / 2)
                    for one, share in shares.items()
                },
                {"jpeg98": CodecSpeed(decode_ms_per_mb=cpu)},
            )

        def trial(cut: str, codec: str, sent_bytes: float, **precisions: str) -> Trial:
            figures = {
                "observed": 0.99,
                "agreement": 0.9875,
                "low": 0.98,
                "high": 1,
                "error": _ERROR,
                "reply_bytes": 0,
            }
            return Trial(
                cut=cut,
                codec=codec,
                sent_bytes=round(sent_bytes),
                checks=_CHECKS,
                precisions=Precisions(**precisions),
                **figures,
            )

        trials = [trial(OUTPUT, "raw", 0, device="int8"), trial(INPUT, "raw", 0, server="int8")]
        trials += [trial(INPUT, "q4", _DRAFT_BYTES_SHARE * self.input_bytes, server="int8")]
        described = {"fingerprint": "", "metric": "top1", "samples": 400, "rows": 400, "scores": 0}
        calibration = Calibration(trials=trials, close_margin=1.15, traits=[(0, 1)], **described)
        payloads = {(INPUT, 0): Payload(self.input_bytes), ("a", 0): Payload(1e7), ("b", 0): Payload(40)}
        machines = machine(self.local_ms, _SLOWER_CPU), machine(self.server_ms, 1)
        return Costs(
            GRAPH,
            *machines,
            payloads,
            {"a": 1e6, "b": 1e6},
            calibration=calibration if self.level else None,
            takes_photos=bool(self.frame_bytes),
        )


class Clock:
    """Runs greenlets in the order of simulated time. It is also the controller's `Jobs`."""

    def __init__(self) -> None:
        self.now_s, self._due, self._order = 0.0, list[Any](), itertools.count()
        self._loop = greenlet(self._run)
        self._running: set[str] = set()
        self._ended_at: dict[str, float] = {}
        self._sleeper: list[Any] = []
        self.started: list[tuple[float, str]] = []

    def _run(self) -> None:
        while True:
            self.now_s, _, waiter = heapq.heappop(self._due)
            if waiter:
                waiter.pop().switch()

    def spawn(self, work: Callable[[], object]) -> None:
        heapq.heappush(self._due, (self.now_s, next(self._order), [greenlet(work, self._loop)]))

    def wait(self, seconds: float, waiter: list[Any] | None = None) -> None:
        (waiter := [] if waiter is None else waiter).append(getcurrent())
        heapq.heappush(self._due, (self.now_s + max(seconds, 1e-9), next(self._order), waiter))
        self._loop.switch()

    def sleep(self, seconds: float) -> None:
        self._sleeper = []
        self.wait(seconds, self._sleeper)

    def wake(self) -> None:
        heapq.heappush(self._due, (self.now_s, next(self._order), self._sleeper))

    def start(self, name: str, work: Callable[[], object]) -> bool:
        def run() -> None:
            work()
            self._running.remove(name)
            self._ended_at[name] = self.now_s
            self.wake()

        if is_free := name not in self._running:
            self._running.add(name)
            self.started.append((self.now_s, name))
            self.spawn(run)
        return is_free

    def last_busy_at(self, *names: str) -> float:
        return max(
            math.inf if name in self._running else self._ended_at.get(name, -math.inf) for name in names
        )


class Turns:
    """A lock for greenlets, which they get in the order in which they asked."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._asked, self._served = clock, 0, 0

    def acquire(self) -> bool:
        ticket, self._asked = self._asked, self._asked + 1
        while self._served < ticket:
            self._clock.wait(0.005)
        return True

    def release(self) -> None:
        self._served += 1


class Device(Runner):
    """One core. Whatever computes on it holds the other threads up until it ends, as was measured on the slowed device."""

    engine = "onnx"

    def __init__(self, world: World) -> None:
        super().__init__("cpu")
        self._world, self._loaded, self._free_at = world, {(OUTPUT, "float32")}, 0.0

    @property
    def engines(self) -> frozenset[tuple[str, str]]:
        return frozenset(self._loaded)

    def is_loaded(self, one: Pass) -> bool:
        return one.device is None or (one.cut, one.precisions.device) in self._loaded

    def files(self, cut: str, with_tail: bool) -> list[str]:
        return []

    def load(self, plan: Plan, with_tail: bool) -> None:
        scenario = self._world.scenario
        for one in (one for one in plan.passes if not self.is_loaded(one)):
            self.compute(1000 * scenario.making_s * _SLOWER_CPU)
            self._loaded.add((one.cut, one.precisions.device))

    def compute(self, ms: float) -> None:
        world, now_s = self._world, self._world.clock.now_s
        self._free_at = max(self._free_at, now_s) + world.jitter(ms / 1000) * world.scenario.heat(now_s)
        world.clock.wait(self._free_at - now_s)

    def run(self, plan: Plan, call: Call, with_tail: bool) -> Any:
        raise NotImplementedError


class Photo(Input):
    """An input whose exact scores lead by a margin, which each draft moves by an error of its own."""

    def __init__(self, world: World, size: Size, sent_bytes: float) -> None:
        super().__init__(world.device, Call(((), {}), [], size))
        scenario, chance = world.scenario, world.chance
        self._world, self._sent_bytes, times = world, sent_bytes, scenario.errors(world.clock.now_s)
        self.margin = scenario.margin or chance.expovariate(1 / _MEAN_MARGIN)
        self._error = chance.gauss(0, _ERROR * times * math.sqrt(math.pi / 2))
        self._trait = chance.gauss(0, 0.5) + (10 if times > 1 and scenario.is_visible else 0)

    def _scores(self, one: Pass | None) -> np.ndarray:
        return np.float32([[self.margin + (self._error if one and one.trial else 0), 0]])

    @contextmanager
    def head(self, decision: Any) -> Iterator[Head]:
        one, world, factor = decision.plan.first, self._world, self.call.size.factor

        def finish() -> np.ndarray:
            world.device.compute(world.scenario.local_ms * factor)
            return self._scores(None)

        world.device.compute(one.device_ms * factor + 1)
        if one.local:
            yield Head("onnx", lambda: self._scores(one))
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
        reply = ask(decision.wait_s(size_bytes), tensors=[{"data": bytes(size_bytes)}])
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

    def __init__(self, world: World) -> None:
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


class World:
    """Use it through `simulated`."""

    def __init__(self, scenario: Scenario, clock: Clock) -> None:
        self.scenario, self.clock, self.chance = scenario, clock, random.Random(scenario.seed)
        self.device, self.server, self.costs = Device(self), Server(self), scenario.costs()
        self.steps, self.misses, self._turns = 0, 0, Turns(clock)
        cut = scenario.cut and resolve_cut(GRAPH, scenario.cut)
        setup = Setup(Goal(min_agreement=scenario.level), cut, is_loaded=self.device.is_loaded)
        self.session = session = Session(self.device, self.server, setup)
        session.bundle = SimpleNamespace(
            fingerprint="",
            graph=GRAPH,
            cut=lambda key: resolve_cut(GRAPH, key),
            by_row=lambda values: False,
            fetch=lambda *_: None,
            served=SimpleNamespace(fingerprint="", calibration=None),
            manifest=SimpleNamespace(meaning=Meaning(task="classification")),
        )
        session.device = SimpleNamespace(runner=self.device, bundle=session.bundle, share=lambda: None)
        session.load_s = scenario.making_s
        self.replica = Replica(session, self.costs, lambda: clock.now_s)
        reach_server(self.replica)
        self.device.load(self.replica.choices["call"].plan, True)
        self.controller = Controller([self.replica], clock, lambda: clock.now_s)
        clock.spawn(self._control)

    def _control(self) -> None:
        while True:
            self.steps += 1
            self.clock.sleep(self.controller.step())

    def jitter(self, value: float) -> float:
        return value * self.chance.lognormvariate(0, 0.05)

    def sent_by(self, start_s: float, size_bytes: float) -> float:
        """When the link has carried so many bytes. Its rate changes only at tenths of a second."""
        while True:
            rate, end_s = self.scenario.mbps(start_s) * 125_000, (math.floor(start_s * 10 + 1e-6) + 1) / 10
            if size_bytes <= rate * (end_s - start_s):
                return start_s + size_bytes / rate
            start_s, size_bytes = end_s, size_bytes - rate * (end_s - start_s)

    def call(
        self,
        after_s: float = 0,
        factor: float = 1,
        use: Use = "call",
        sent_bytes: float = 0,
        mean_bytes: float = 0,
    ) -> Result:
        self.clock.wait(after_s)
        (slot := Slot(use, None if use == "call" else self._turns)).acquire()
        route = self.controller.routes[use][0]
        source = route.source_cost(mean_bytes, 1e5, math.inf) if mean_bytes else None
        photo = Photo(self, Size(factor, source=source), sent_bytes)
        result = run_call(self.controller, route, photo, slot, self.clock.now_s, False, False)
        slot.release()
        self.misses += int(result.output.argmax())
        return result

    def calls(self, seconds: float) -> list[Result]:
        """Back to back."""
        until = self.clock.now_s + seconds
        return list(iter(lambda: self.call() if self.clock.now_s < until else None, None))

    def stream(self, frames: int, use: Use = "stream") -> list[Result]:
        """With as many frames in flight as the route says. A video's plan follows the mean of its recent frames."""
        self.controller.expect(use)
        results: dict[int, Result] = {}
        sizes = [self.scenario.frame_bytes(at) if self.scenario.frame_bytes else 0 for at in range(frames)]

        def run(index: int) -> None:
            mean_bytes = float(np.mean(sizes[max(index - 50, 0) : index + 1]))
            results[index] = self.call(use=use, sent_bytes=sizes[index], mean_bytes=mean_bytes)

        started = ended = 0
        while ended < frames:
            if started < frames and started - ended < self.controller.routes[use][0].window:
                self.clock.spawn(lambda index=started: run(index))
                started += 1
            self.clock.wait(0.005)
            ended = next((at for at in range(ended, frames) if at not in results), frames)
        return [results[index] for index in range(frames)]


@contextmanager
def simulated(scenario: Scenario) -> Iterator[World]:
    """A connected client. The caller's greenlet is the application's thread."""
    clock = Clock()
    with ExitStack() as stack:
        for module in _CLOCKED:
            stack.enter_context(patch(f"{module}.time", SimpleNamespace(perf_counter=lambda: clock.now_s)))
        stack.enter_context(patch("edge_client.call.random", random.Random(scenario.seed)))
        stack.enter_context(patch("edge_client.call.score_traits", lambda scores: []))
        yield World(replace(scenario), clock)
