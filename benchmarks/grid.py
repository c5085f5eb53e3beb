"""The speed grid: Cutline, exact and at 0.99, against the rival and the tuned rival.

Arguments: the photos' folder, and optionally some of the models' titles and of the links, and the number of photos.
With `classic`, the papers' method is timed too. Run `benchmarks.agreement` first: it leaves a calibration in each
bundle, made on other photos than those that are timed here.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import rival
from benchmarks.agreement import EARLIEST, LEVEL, held_out
from benchmarks.cells import (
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
    photos,
    print_table,
    slowed,
    verdict,
)
from cutline.models.sources import load_model
from cutline.study.links import Scenario, through
from dag.bundle.reader import Bundle
from shared.options import Goal

PHOTOS = 100
GOALS = {"exact": {}, "draft": {"min_agreement": LEVEL}}


class Cell(NamedTuple):
    title: str
    link: str
    timings: dict[str, Timing]

    def gain(self, ours: str, theirs: str) -> float:
        return self.timings[theirs].ms / self.timings[ours].ms

    def shown(self, name: str) -> str:
        return f"{self.timings[name].ms:.0f} / {self.timings[name].p95_ms:.0f}"

    @property
    def agreement(self) -> float:
        """With the rival's answers, which no code of Cutline's made."""
        pairs = zip(self.timings["rival"].calls, self.timings["draft"].calls, strict=True)
        return statistics.fmean(theirs.top == ours.top for theirs, ours in pairs)


def as_pictures(bundle: Bundle, tensors: Sequence[Any]) -> list[np.ndarray]:
    """The 8-bit pictures that they were before normalisation."""
    mean, std = bundle.manifest.preprocess.mean, bundle.manifest.preprocess.std
    return [
        np.rint((x[0].permute(1, 2, 0).numpy() * std + mean) * 255).astype(np.uint8, order="C")
        for x in tensors
    ]


def rival_ways(title: str, bundle: Bundle, folder: Path) -> dict[str, list[rival.Way]]:
    """Each rival's ways. The tuned one is chosen on the photos that Cutline was calibrated on."""
    preprocess, pictures = (
        bundle.manifest.preprocess,
        as_pictures(bundle, photos(folder, bundle.folder, 10**6)[::2]),
    )
    if not (path := bundle.folder.with_name(f"{bundle.name}.rival.onnx")).exists():
        rival.export(load_model(GRID_MODELS[title]).model, pictures[0], preprocess.mean, preprocess.std, path)
    return {"rival": [rival.Way(path)], "tuned": rival.tuned(path, pictures, LEVEL)}


def cells(
    title: str, folder: Path, scenarios: Sequence[Scenario], count: int, with_classic: bool
) -> Iterator[Cell]:
    """One for each link. With the classic method, one more on the last link with `earliest_cut`."""
    bundle = Bundle(bundle_for(GRID_MODELS[title]))
    if bundle.calibration() is None:
        sys.exit(f"{title} has no calibration. Run the benchmark agreement first.")
    ways, unseen = rival_ways(title, bundle, folder), held_out(folder, bundle.folder, count)
    pictures, limit = as_pictures(bundle, unseen), {"earliest_cut": EARLIEST[title]}
    for way in ways["tuned"]:
        print(f"Tuned: {way.path.name} on {way.engine}, at quality {way.quality}.", flush=True)
    with ExitStack() as servers:
        if with_classic:
            eager = servers.enter_context(one_core_server(bundle.folder, "--engine", "walker"))
            classic = servers.enter_context(
                slowed_bench(eager.url, bundle.name, unseen, load_model(GRID_MODELS[title]).model, "raw")
            )
        urls = {
            way: servers.enter_context(rival.server(way.path, SERVER_CORE, way.engine))
            for way in {*ways["rival"], *ways["tuned"]}
        }
        here = {name: rival_method(rival.local(*own[0][:2]), "local", pictures) for name, own in ways.items()}
        server = servers.enter_context(one_core_server(bundle.folder))
        with slowed_bench(server.url, bundle.name, unseen[:10]):
            pass
        for scenario, limits in (*((one, {}) for one in scenarios), *[(scenarios[-1], limit)] * with_classic):
            with ExitStack() as stack:
                baselines = classic_methods(stack, classic, scenario, Goal(**limits)) if with_classic else []
                rivals = {name: [method] for name, method in here.items()}
                for name, way in ((name, way) for name, own in ways.items() for way in own):
                    post = stack.enter_context(
                        rival.remote(stack.enter_context(through(urls[way], scenario))[0], way.quality)
                    )
                    rivals[name].append(
                        rival_method(post, f"JPEG {way.quality}" if way.quality else "WebP", pictures)
                    )
                goals = {"draft": GOALS["draft"] | limits} if limits else GOALS
                stack.enter_context(slowed())
                splits = {
                    name: stack.enter_context(application(server.url, bundle.name, scenario, **goal))[0]
                    for name, goal in goals.items()
                }
                ours = {name: cutline_method(split.run, unseen) for name, split in splits.items()}
                timings = time_cell(count, ours, baselines, {} if limits else rivals)
            print(
                title,
                scenario.name,
                {n: (round(t.ms), round(t.p95_ms), t.plan) for n, t in timings.items()},
                file=sys.stderr,
            )
            yield Cell(title, scenario.name, timings)


def report(grid: list[Cell], limited: list[Cell]) -> list[tuple[str, str, bool]]:
    def row(cell: Cell) -> list[str]:
        draft, shown = cell.timings["draft"], map(cell.shown, ("rival", "tuned", "exact", "draft"))
        return [cell.title, cell.link, *shown, draft.plan, f"{draft.redo_share:.0%}", f"{cell.agreement:.0%}"]

    def mean_gain(ours: str, theirs: str) -> float:
        return statistics.geometric_mean(cell.gain(ours, theirs) for cell in grid)

    def tail_gain(theirs: str) -> float:
        return statistics.geometric_mean(
            cell.timings[theirs].p95_ms / cell.timings["draft"].p95_ms for cell in grid
        )

    about = [
        "Model",
        "Link",
        "Rival",
        "Tuned rival",
        "Exact",
        f"At {LEVEL}",
        "Its first pass",
        "Redone",
        "Agreement",
    ]
    print_table(about, list(map(row, grid)))
    mean, tail = mean_gain("draft", "rival"), tail_gain("rival")
    print(f"At {LEVEL}, the mean is {mean:.2f}x as fast as the rival's, and the 95th percentile {tail:.2f}x.")
    gains = [
        (f"at {LEVEL}, on the tuned rival", mean_gain("draft", "tuned"), 1.25),
        (f"at {LEVEL}, on the rival", mean, 2.1),
        *(
            (f"at {LEVEL}, on the tuned rival for ViT-B/16 on 3g", cell.gain("draft", "tuned"), 1.6)
            for cell in grid
            if (cell.title, cell.link) == ("ViT-B/16", "3g")
        ),
        (
            f"at {LEVEL}, on the tuned rival in every cell",
            min(cell.gain("draft", "tuned") for cell in grid),
            0.95,
        ),
        (f"at {LEVEL}, on the tuned rival's 95th percentile", tail_gain("tuned"), 0.85),
        ("exact, on the rival", mean_gain("exact", "rival"), 1),
    ]
    if limited:
        gains += [(f"at {LEVEL}, on the classic method", mean_gain("draft", "classic"), 4)]
        gains += [("exact, on the classic method", mean_gain("exact", "classic"), 2.3)]
        gains += [
            (f"{c.title} with earliest_cut, on the classic method", c.gain("draft", "classic"), 2.5)
            for c in limited
        ]
    agrees = statistics.fmean(cell.agreement for cell in grid)
    stalls = {
        name: sum(cell.timings[name].stalls for cell in grid) for name in ("rival", "tuned", "exact", "draft")
    }
    has_more = max(stalls["exact"], stalls["draft"]) > max(stalls["rival"], stalls["tuned"])
    return [
        (
            "no more calls over twice their cell's median than a rival has, redos aside",
            str(stalls),
            not has_more,
        ),
        *((f"{target}x {name}", f"{gain:.2f}x", gain >= target) for name, gain, target in gains),
        (f"agreement of {LEVEL} over all calls", f"{agrees:.2%}", agrees >= LEVEL - 1e-9),
    ]


def main() -> None:
    become_device()
    asked = sys.argv[2:]
    scenarios = [one for one in GRID_LINKS if one.name in asked] or GRID_LINKS
    count = next((int(one) for one in asked if one.isdecimal()), PHOTOS)
    titles = [title for title in GRID_MODELS if title in asked] or GRID_MODELS
    made = [
        cell
        for title in titles
        for cell in cells(title, Path(sys.argv[1]), scenarios, count, "classic" in asked)
    ]
    grid, limited = (
        [cell for cell in made if ("rival" in cell.timings) == wanted] for wanted in (True, False)
    )
    sys.exit(not all([verdict(*target) for target in report(grid, limited)]))  # noqa: C419


if __name__ == "__main__":
    main()
