"""Timing one cell of the speed grid: the classic method and the rival at their best, and Cutline as it is used."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cutline
from benchmarks.rig import slowed
from cutline.study.links import Scenario, through
from cutline.study.rig import Bench
from dag.planning.planner import Planner
from dag.tasks.scores import main_tensor
from edge_client.api import open_device
from edge_client.result import Result
from shared.codecs import RAW
from shared.options import LINKS, ClientOptions, Goal, WhatIf

GRID_LINKS = [Scenario(name, LINKS[name]) for name in ("3g", "4g", "wifi")]
EDGE = "slowed"
_TURN = 10  # photos for each method, but one for the classic, whose raw float32 costs the same for any
_CONTENDER = 1.25  # a baseline tries each of its ways that seems within this factor of its best
_MAX_CONTENDERS = 3
_SETTLE_S = 0.3  # Cutline's background work must not fall into a call of a baseline


class Call(NamedTuple):
    ms: float
    plan: str
    top: int | None
    redone: bool = False


Method = Callable[[int], Call]  # times the photo with this index


class Timing(NamedTuple):
    calls: Sequence[Call]

    @property
    def ms(self) -> float:
        return statistics.fmean(call.ms for call in self.calls)

    @property
    def p95_ms(self) -> float:
        return float(np.percentile([call.ms for call in self.calls], 95))

    @property
    def stalls(self) -> int:
        """How many calls that were not redone took over twice the median."""
        median_ms = statistics.median(call.ms for call in self.calls)
        return sum(call.ms > 2 * median_ms and not call.redone for call in self.calls)

    @property
    def plan(self) -> str:
        """The one that most calls got."""
        return Counter(call.plan for call in self.calls).most_common(1)[0][0]

    @property
    def redo_share(self) -> float:
        return statistics.fmean(call.redone for call in self.calls)


def cutline_method(run: Callable[[Any], Result], inputs: Sequence[Any]) -> Method:
    def call(index: int) -> Call:
        started = time.perf_counter()
        result = run(inputs[index])
        ms = (time.perf_counter() - started) * 1000
        lower = [f"{engine} {end}" for end, engine in result.engines.items() if "-" in (engine or "")]
        plan = ", ".join([result.cut, *[result.codec] * (result.codec != "raw"), *lower])
        scores = main_tensor(result.output)  # a bench keeps none
        return Call(ms, plan, None if scores is None else int(scores.argmax()), result.redone)

    return call


def rival_method(run: Callable[[Any], Any], plan: str, pictures: Sequence[Any]) -> Method:
    def call(index: int) -> Call:
        started = time.perf_counter()
        scores = run(pictures[index])
        return Call((time.perf_counter() - started) * 1000, plan, int(scores.argmax()))

    return call


@contextmanager
def slowed_bench(
    url: str, name: str, photos: Sequence[Any], model: Any = None, codec: str = "auto"
) -> Iterator[Bench]:
    """A bench whose profile was measured, and registered, while the device was slowed."""
    options = ClientOptions.of(codec=codec, edge=EDGE)
    with open_device(url, name, model, options) as device:
        device.check_precisions()
        with slowed():
            bench = Bench(device, options, [((photo,), {}) for photo in photos], WhatIf())
        yield bench


@contextmanager
def application(url: str, name: str, scenario: Scenario, **options: Any) -> Iterator[tuple[Any, Any]]:
    """`cutline.connect` through the scenario's link, and that link's proxy."""
    with (
        through(url, scenario) as (shaped, proxy),
        cutline.connect(shaped, name, edge=EDGE, **options) as split,
    ):
        yield split, proxy


def classic_methods(stack: ExitStack, classic: Bench, scenario: Scenario, limit: Goal) -> list[Method]:
    """Its most promising cuts within `limit`."""
    planner = Planner(classic.costs, limit, None, RAW)
    score = partial(planner.score, now=classic.conditions(scenario.link))
    ranked = sorted(planner.allowed, key=score)[:_MAX_CONTENDERS]
    return [
        cutline_method(
            stack.enter_context(
                classic.caller(classic.predict(classic.bundle.cut(c.first.cut), scenario, c))
            ),
            classic.calls,
        )
        for c in ranked
        if score(c) < _CONTENDER * score(ranked[0])
    ]


def time_cell(
    count: int, ours: Mapping[str, Method], classic: Sequence[Method], rivals: Mapping[str, Sequence[Method]]
) -> dict[str, Timing]:
    """Each of `ours` on `count` photos, and the fastest of the `classic` methods and of each rival's.

    They take turns, so that a drift in the machine's speed falls on all alike.
    """
    groups = {name: [method] for name, method in ours.items()}
    for name, methods in rivals.items():
        tried = {method: min(method(index).ms for index in range(3)) for method in methods}
        groups[name] = [method for method, ms in tried.items() if ms < _CONTENDER * min(tried.values())]
    groups |= {"classic": list(classic)} if classic else {}
    calls: dict[Method, list[Call]] = {method: [] for group in groups.values() for method in group}
    for start in range(0, count, _TURN):
        for method, made in calls.items():
            made += map(method, range(start, min(start + (1 if method in classic else _TURN), count)))
            time.sleep(_SETTLE_S * (method in ours.values()))
    return {
        name: min((Timing(calls[one]) for one in group), key=lambda timing: timing.ms)
        for name, group in groups.items()
    }
