"""The speed grid: Cutline, exact and at 0.99, against the rival and the classic method.

Arguments: the photos' folder, and optionally some of the models' titles. Run `benchmarks.agreement` first: it leaves
a calibration in each bundle, made on other photos than those that are timed here.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import rival
from benchmarks.agreement import EARLIEST, LEVEL, held_out
from benchmarks.cells import (
    EDGE,
    GRID_LINKS,
    Timing,
    application,
    classic_methods,
    cutline_method,
    rival_method,
    slowed_bench,
    time_cell,
)
from benchmarks.rig import (
    GRID_MODELS,
    SERVER_CORE,
    become_device,
    bundle_for,
    one_core_server,
    print_table,
    slowed,
    verdict,
)
from cutline.measure.bench import through
from cutline.models.sources import load_model
from dag.bundle.reader import Bundle
from edge_client.api import ask_plan
from shared.options import Connection, Goal

PHOTOS = 100
GOALS = {"exact": {}, "draft": {"min_agreement": LEVEL}}


class Cell(NamedTuple):
    title: str
    link: str
    timings: dict[str, Timing]
    predicted_ms: dict[str, float]

    def gain(self, ours: str, theirs: str) -> float:
        return self.timings[theirs].ms / self.timings[ours].ms

    def shown(self, name: str) -> str:
        return f"{self.timings[name].ms:.0f} / {self.timings[name].p95_ms:.0f}"


def for_rival(bundle: Bundle, model: Any, photos: list[Any]) -> tuple[Path, list[np.ndarray]]:
    """Its ONNX file, and the photos as the 8-bit pictures that they were before normalisation."""
    mean, std = bundle.manifest.preprocess.mean, bundle.manifest.preprocess.std
    pictures = [
        np.rint((x[0].permute(1, 2, 0).numpy() * std + mean) * 255).astype(np.uint8, order="C")
        for x in photos
    ]
    path = bundle.folder.with_name(f"{bundle.name}.rival.onnx")
    if not path.exists():
        rival.export(model, pictures[0], mean, std, path)
    return path, pictures


def cells(title: str, folder: Path) -> Iterator[Cell]:
    """One for each link, and then one on the last link with `earliest_cut`."""
    bundle, model = Bundle(bundle_for(GRID_MODELS[title])), load_model(GRID_MODELS[title]).model
    if bundle.calibration() is None:
        sys.exit(f"{title} has no calibration. Run the benchmark agreement first.")
    photos = held_out(folder, bundle.folder, PHOTOS)
    path, pictures = for_rival(bundle, model, photos)
    limit = {"earliest_cut": EARLIEST[title]}
    with (
        one_core_server(bundle.folder, "--engine", "walker") as eager,
        slowed_bench(eager.url, bundle.name, photos, model, "raw") as classic,
        rival.server(path, SERVER_CORE) as rival_url,
        one_core_server(bundle.folder) as server,
    ):
        here = rival_method(rival.local(path), "local", pictures)
        with slowed_bench(server.url, bundle.name, photos[:10]):
            pass
        for scenario, limits in (*((scenario, {}) for scenario in GRID_LINKS), (GRID_LINKS[-1], limit)):
            goals = {"draft": GOALS["draft"] | limits} if limits else GOALS
            asked = {name: {"link": scenario.name, "edge": EDGE, **goal} for name, goal in goals.items()}
            plans = {
                name: ask_plan(server.url, bundle.name, Connection(), query) for name, query in asked.items()
            }
            with ExitStack() as stack:
                baselines = classic_methods(stack, classic, scenario, Goal(**limits))
                post = stack.enter_context(rival.remote(stack.enter_context(through(rival_url, scenario))[0]))
                stack.enter_context(slowed())
                splits = {
                    name: stack.enter_context(application(server.url, bundle.name, scenario, **goal))[0]
                    for name, goal in goals.items()
                }
                ours = {name: cutline_method(split.run, photos) for name, split in splits.items()}
                rivals = [] if limits else [here, rival_method(post, "WebP", pictures)]
                timings = time_cell(PHOTOS, ours, baselines, rivals)
            print(
                title, scenario.name, {n: (round(t.ms), t.plan) for n, t in timings.items()}, file=sys.stderr
            )
            yield Cell(
                title, scenario.name, timings, {n: plan.predicted_ms.total for n, plan in plans.items()}
            )


def agreement(grid: list[Cell], cell: Cell) -> float:
    """With the rival's answers, which no code of Cutline's made."""
    exact = next(one for one in grid if one.title == cell.title).timings["rival"].calls
    return statistics.fmean(a.top == b.top for a, b in zip(exact, cell.timings["draft"].calls, strict=True))


def report(grid: list[Cell], limited: list[Cell]) -> list[tuple[str, str, bool]]:
    def draft(cell: Cell) -> list[str]:
        timing = cell.timings["draft"]
        return [cell.shown("draft"), timing.plan, f"{timing.redo_share:.0%}", f"{agreement(grid, cell):.0%}"]

    about = [f"At {LEVEL}", "Its first pass", "Redone", "Agreement"]
    print_table(
        ["Model", "Link", "Classic", "Rival", "Exact", *about, "Gain on the rival"],
        [
            [
                c.title,
                c.link,
                f"{c.timings['classic'].ms:.0f}",
                c.shown("rival"),
                c.shown("exact"),
                *draft(c),
                f"{c.gain('draft', 'rival'):.2f}",
            ]
            for c in grid
        ],
    )
    print_table(
        ["Model", "earliest_cut", "Classic", *about, "Gain"],
        [
            [
                c.title,
                EARLIEST[c.title],
                f"{c.timings['classic'].ms:.0f}",
                *draft(c),
                f"{c.gain('draft', 'classic'):.2f}",
            ]
            for c in limited
        ],
    )
    errors = [[cell.predicted_ms[name] / cell.timings[name].ms - 1 for cell in grid] for name in GOALS]
    print_table(
        ["Prediction", *(f"{c.title} {c.link}" for c in grid)],
        [[name, *(f"{e:+.0%}" for e in row)] for name, row in zip(GOALS, errors, strict=True)],
    )

    def mean_gain(ours: str, theirs: str) -> float:
        return statistics.geometric_mean(cell.gain(ours, theirs) for cell in grid)

    gains = [
        (f"at {LEVEL}, on the rival", mean_gain("draft", "rival"), 1.7),
        (f"at {LEVEL}, on the rival in every cell", min(cell.gain("draft", "rival") for cell in grid), 1.2),
        (f"at {LEVEL}, on the classic method", mean_gain("draft", "classic"), 4),
        ("exact, on the rival", mean_gain("exact", "rival"), 1),
        ("exact, on the classic method", mean_gain("exact", "classic"), 2.3),
        *(
            (f"{c.title} with earliest_cut, on the classic method", c.gain("draft", "classic"), 2.5)
            for c in limited
        ),
    ]
    tail = statistics.geometric_mean(c.timings["rival"].p95_ms / c.timings["draft"].p95_ms for c in grid)
    print(f"At {LEVEL}, the 95th percentile is {tail:.2f}x as fast as the rival's.")
    agrees, error = statistics.fmean(agreement(grid, cell) for cell in grid), float(np.median(np.abs(errors)))
    return [
        *((f"{target}x {name}", f"{gain:.2f}x", gain >= target) for name, gain, target in gains),
        (f"agreement of {LEVEL} over all calls", f"{agrees:.2%}", agrees >= LEVEL - 1e-9),
        ("the chosen plans' median prediction error at most 7%", f"{error:.1%}", error <= 0.07),
    ]


def main() -> None:
    become_device()
    grid, limited = [], []
    for title in sys.argv[2:] or GRID_MODELS:
        *links, last = cells(title, Path(sys.argv[1]))
        grid += links
        limited.append(last)
    sys.exit(not all([verdict(*target) for target in report(grid, limited)]))  # noqa: C419


if __name__ == "__main__":
    main()
