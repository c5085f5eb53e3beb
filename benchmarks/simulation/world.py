"""A real client that is connected to the made-up machines, and the application that calls it."""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.simulation.clock import Clock, Turns
from benchmarks.simulation.machines import Device, Photo, Server, Surroundings
from benchmarks.simulation.scenario import GRAPH, Scenario
from dag.bundle.manifest import Meaning
from dag.graph.cuts import resolve_cut
from edge_client.adapt.controller import Controller
from edge_client.adapt.limits import Setup
from edge_client.adapt.records import Size, Use
from edge_client.adapt.replica import Replica
from edge_client.call import run_call
from edge_client.connect import reach_server
from edge_client.media.clip import Clip, CodedFrame
from edge_client.result import Result
from edge_client.session import Session
from edge_client.stream import Slot
from shared.codecs import codec_named
from shared.options import Goal
from shared.wire import Track


class Camera(NamedTuple):
    fps: float
    frame_bytes: Callable[[int], int]
    is_key: Callable[[int], bool]


class Watched(NamedTuple):
    camera: int
    late_s: float  # from the frame's capture to its answer
    result: Result


class World:
    """Use it through `simulated`."""

    def __init__(self, scenario: Scenario, clock: Clock) -> None:
        self.scenario, self.clock, self.costs = scenario, clock, scenario.costs()
        self.surroundings = Surroundings(scenario, clock, random.Random(scenario.seed))
        self.device, self.server = Device(self.surroundings), Server(self.surroundings)
        self.steps, self.misses, self._turns = 0, 0, Turns(clock)
        cut = scenario.cut and resolve_cut(GRAPH, scenario.cut)
        setup = Setup(Goal(min_agreement=scenario.level), cut, codec_named(scenario.codec))
        self.session = session = Session(self.device, self.server, setup)
        session.bundle = SimpleNamespace(
            fingerprint="",
            graph=GRAPH,
            cut=lambda key: resolve_cut(GRAPH, key),
            by_row=lambda values: False,
            fetch=lambda *_: None,
            fetch_encoders=lambda *_: None,
            served=SimpleNamespace(fingerprint="", calibration=None),
            manifest=SimpleNamespace(meaning=Meaning(task="classification")),
        )
        session.load_s = scenario.making_s
        self.replica = Replica(session, self.costs)
        reach_server(self.replica)
        self.device.load(self.replica.choices["call"].plan, True)
        self.controller = Controller([self.replica], clock)
        clock.spawn(self._control)

    def _control(self) -> None:
        while True:
            self.steps += 1
            self.clock.sleep(self.controller.step())

    def call(
        self,
        after_s: float = 0,
        factor: float = 1,
        use: Use = "call",
        sent_bytes: float = 0,
        mean_bytes: float = 0,
        frame: CodedFrame | None = None,
    ) -> Result:
        self.clock.wait(after_s)
        (slot := Slot(use, None if use == "call" else self._turns)).acquire()
        route = self.controller.routes[use][0]
        source = route.source_cost(mean_bytes, 1e5, math.inf) if mean_bytes else None
        if frame and (offer := frame.offer(self.server.url)):
            source = route.source_cost(offer.size_bytes, offer.pixels, math.inf)
        photo = Photo(self.device, Size(factor, source=source), sent_bytes, frame)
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

    def watch(self, cameras: Sequence[Camera], seconds: float) -> list[Watched]:
        """Live cameras as one stream: a free place goes to the one that has waited longest, with its newest frame."""
        self.controller.expect("latest")
        clips = [Clip(Track(b"", "h264", 0, 0), (432, 768), 1, is_live=True) for _ in cameras]
        turns, newest, watched = list(range(len(cameras))), [-1] * len(cameras), list[Watched]()
        start_s, started = self.clock.now_s, 0

        def run(at: int, index: int) -> None:
            camera = cameras[at]
            key = next(one for one in range(index, -1, -1) if camera.is_key(one))
            packets = [bytes(camera.frame_bytes(one)) for one in range(key, index + 1)]
            result = self.call(use="latest", frame=CodedFrame(clips[at], key, packets, index))
            watched.append(Watched(at, self.clock.now_s - start_s - index / camera.fps, result))

        while (now_s := self.clock.now_s - start_s) < seconds:
            for at in [one for one in turns if int(now_s * cameras[one].fps) > newest[one]][:1]:
                window = 1 if self._turns.locked() else self.controller.routes["latest"][0].live_window()
                if started - len(watched) < window:
                    newest[at], started = int(now_s * cameras[at].fps), started + 1
                    self.clock.spawn(partial(run, at, newest[at]))
                    turns.append(turns.pop(turns.index(at)))
            self.clock.wait(0.005)
        return watched[:]


@contextmanager
def simulated(scenario: Scenario) -> Iterator[World]:
    """A connected client. The caller's greenlet is the application's thread."""
    clock = Clock()
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("edge_client.") and hasattr(module, "time"):
                stack.enter_context(
                    patch.object(module, "time", SimpleNamespace(perf_counter=lambda: clock.now_s))
                )
        stack.enter_context(patch("edge_client.call.random", random.Random(scenario.seed)))
        stack.enter_context(patch("edge_client.call.score_traits", lambda scores: []))
        yield World(replace(scenario), clock)
