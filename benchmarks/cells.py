"""Timing one cell of the speed grid: the classic method at its best, and Cutline as an application uses it."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import cutline
from benchmarks.rig import slowed
from cutline.measure.bench import Bench, Scenario, through
from dag.planning.planner import Planner
from edge_client.api import open_device
from edge_client.call import Result
from shared.codecs import RAW
from shared.options import LINKS, ClientOptions, Goal

GRID_LINKS = [Scenario(name, LINKS[name]) for name in ("3g", "4g", "wifi")]
EDGE = "slowed"
ROUNDS = 7  # of two photos for Cutline and one for the baseline, whose raw float32 costs the same for any
_CONTENDER = 1.25  # the baseline tries every cut that is predicted within this factor of its best
_MAX_CONTENDERS = 3
_SETTLE_S = 0.4  # Cutline's background work must not fall into a call of the baseline


class Timing(NamedTuple):
    ms: float
    cut: str
    codec: str

    @classmethod
    def of(cls, calls: Sequence[Timing]) -> Timing:
        """The median, and the plan that most calls got."""
        ((plan, _),) = Counter((call.cut, call.codec) for call in calls).most_common(1)
        return cls(statistics.median(call.ms for call in calls), *plan)

    @classmethod
    def call(cls, run: Callable[[Any], Result], argument: Any) -> Timing:
        started = time.perf_counter()
        result = run(argument)
        return cls((time.perf_counter() - started) * 1000, result.cut, result.codec)

    def __str__(self) -> str:
        return f"{self.ms:.0f} ({self.cut}{'' if self.codec == 'raw' else ', ' + self.codec})"


@contextmanager
def slowed_bench(
    url: str, name: str, photos: Sequence[Any], model: Any = None, codec: str = "auto"
) -> Iterator[Bench]:
    """A bench whose profile was measured, and registered, while the device was slowed."""
    options = ClientOptions.of(codec=codec, edge=EDGE)
    with open_device(url, name, model, options) as device:
        device.runner.load(device.largest_head, with_tail=True)
        with slowed():
            bench = Bench(device, options, [((photo,), {}) for photo in photos])
        yield bench


@contextmanager
def application(url: str, name: str, scenario: Scenario, **options: Any) -> Iterator[tuple[Any, Any]]:
    """`cutline.connect` through the scenario's link, and that link's proxy."""
    with (
        through(url, scenario) as (shaped, proxy),
        cutline.connect(shaped, name, edge=EDGE, **options) as split,
    ):
        yield split, proxy


def time_cell(
    classic: Bench,
    url: str,
    scenario: Scenario,
    photos: Sequence[Any],
    ours: Mapping[Any, dict[str, Any]],
    limit: Goal,
) -> tuple[Timing, dict[Any, Timing]]:
    """The baseline's fastest cut within `limit`, and Cutline with each set of options in `ours`.

    They take turns on the slowed device, so that a drift in the machine's speed falls on all alike.
    """
    planner, now = Planner(classic.costs, limit, None, RAW), classic.conditions(scenario.link)
    ranked = sorted(planner.allowed, key=lambda candidate: planner.score(candidate, now))[:_MAX_CONTENDERS]
    contenders = [c for c in ranked if planner.score(c, now) < _CONTENDER * planner.score(ranked[0], now)]
    with ExitStack() as stack:
        baselines: dict[str, Callable[..., Result]] = {
            c.cut: stack.enter_context(classic.caller(classic.bundle.cut(c.cut), scenario, c))
            for c in contenders
        }
        stack.enter_context(slowed())
        splits = {
            key: stack.enter_context(application(url, classic.bundle.name, scenario, **options))[0]
            for key, options in ours.items()
        }
        theirs: dict[str, list[Timing]] = {cut: [] for cut in baselines}
        results: dict[Any, list[Timing]] = {key: [] for key in splits}
        for turn in range(ROUNDS):
            for key, split in splits.items():
                results[key] += (Timing.call(split.run, photo) for photo in photos[2 * turn : 2 * turn + 2])
            time.sleep(_SETTLE_S)
            for cut, call in baselines.items():
                theirs[cut].append(Timing.call(call, classic.calls[turn]))
    return min(map(Timing.of, theirs.values())), {key: Timing.of(timed) for key, timed in results.items()}
