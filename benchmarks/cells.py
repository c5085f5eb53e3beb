"""Timing one cell of the speed grid: the classic method at its best, and Cutline as an application uses it."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cutline
from benchmarks.rig import one_core_server, slowed
from cutline.measure.bench import Bench, Scenario, through
from cutline.models.sources import load_model
from dag.planning.planner import Planner
from edge_client.device import Device
from edge_client.network.remote import Remote
from shared.options import LINKS, Connection, Goal, Run

GRID_LINKS = [Scenario(name, LINKS[name]) for name in ("3g", "4g", "wifi")]
EDGE = "slowed"
_CONTENDER = 1.25  # the baseline tries every cut that is predicted within this factor of its best
_MAX_CONTENDERS = 3
_BASELINE_PHOTOS = 5  # raw float32 costs the same for every photo


class Timing(NamedTuple):
    ms: float
    cut: str
    codec: str

    def __str__(self) -> str:
        return f"{self.ms:.0f} ({self.cut}{'' if self.codec == 'raw' else ', ' + self.codec})"


@contextmanager
def slowed_bench(
    url: str, name: str, photos: Sequence[Any], model: Any = None, codec: str = "auto"
) -> Iterator[Bench]:
    """A bench whose profile was measured, and registered, while the device was slowed."""
    run, connection = Run(codec=codec), Connection()
    with closing(Remote(url, name, connection)) as remote:
        device = Device(remote, remote.info(), model, run, EDGE)
        device.runner.load(device.largest_head, with_tail=True)
        with slowed():
            bench = Bench(device, run, Goal(), connection, [((photo,), {}) for photo in photos])
        yield bench


def baselines(
    spec: str, bundle: Path, photos: Sequence[Any], cells: Sequence[tuple[Scenario, Goal]]
) -> list[Timing]:
    """Eager PyTorch at both ends and raw float32, at the fastest measured cut that the goal allows."""
    timed: dict[tuple[str, str], Timing] = {}
    best = []
    with (
        one_core_server(bundle, "--engine", "walker") as server,
        slowed_bench(
            server.url, bundle.name, photos[:_BASELINE_PHOTOS], load_model(spec).model, "raw"
        ) as bench,
        slowed(),
    ):
        for scenario, goal in cells:
            planner, now = Planner(bench.costs, goal, None, "raw"), bench.conditions(scenario.link)
            ranked = sorted(planner.allowed, key=lambda candidate: planner.score(candidate, now))
            close = [
                c
                for c in ranked[:_MAX_CONTENDERS]
                if planner.score(c, now) < _CONTENDER * planner.score(ranked[0], now)
            ]
            keys = [(candidate.cut, "any" if candidate.local else scenario.name) for candidate in close]
            for key, candidate in zip(keys, close, strict=True):
                if key not in timed:
                    (row,) = bench.measure(
                        [(bench.bundle.cut(candidate.cut), scenario, candidate, False)], _BASELINE_PHOTOS
                    )
                    timed[key] = Timing(row["p50_ms"], candidate.cut, "raw")
            best.append(min(timed[key] for key in keys))
    return best


@contextmanager
def application(url: str, name: str, scenario: Scenario, **options: Any) -> Iterator[tuple[Any, Any]]:
    """`cutline.connect` on the slowed device through the scenario's link, and that link's proxy."""
    with (
        through(url, scenario) as (shaped, proxy),
        slowed(),
        cutline.connect(shaped, name, edge=EDGE, **options) as split,
    ):
        yield split, proxy


def automatic(url: str, name: str, scenario: Scenario, photos: Sequence[Any], **goal: Any) -> Timing:
    """The median over the photos with `cut="auto"`, and the plan that most of them got."""
    with application(url, name, scenario, **goal) as (split, _):
        results = [split.run(photo) for photo in photos]
    ((plan, _),) = Counter((result.cut, result.codec) for result in results).most_common(1)
    return Timing(statistics.median(result.timings["total"] for result in results), *plan)
