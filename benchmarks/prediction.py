"""On the speed grid: how far predictions are from measurements, and the chosen plan from the best measured."""

from __future__ import annotations

import statistics
import sys
from itertools import groupby
from pathlib import Path

from benchmarks.cells import GRID_LINKS, slowed_bench
from benchmarks.rig import (
    GRID_MODELS,
    become_device,
    bundle_for,
    one_core_server,
    photos,
    print_table,
    slowed,
    verdict,
)
from dag.planning.planner import predict

PHOTOS = 9
_CONTENDER = 1.5  # a cut predicted beyond this factor of the best cannot win, and is timed once


def main() -> None:
    become_device()
    table, errors, regrets = [], [], []
    for title, spec in GRID_MODELS.items():
        bundle, rows = bundle_for(spec), []
        with (
            one_core_server(bundle) as server,
            slowed_bench(server.url, bundle.name, photos(Path(sys.argv[1]), bundle, PHOTOS)) as bench,
        ):
            jobs = bench.jobs(GRID_LINKS, bench.default_cuts())
            predicted = [predict(job[2], bench.conditions(job[1].link)).total for job in jobs]
            best = {job[1].name: total for job, total in zip(jobs, predicted, strict=True) if job[3]}
            for cut, group in groupby(zip(jobs, predicted, strict=True), key=lambda pair: pair[0][0]):
                bench.runner.load(cut, with_tail=False)  # at full speed, since loading is not what is timed
                with slowed():
                    for job, total in group:
                        rows += bench.measure([job], PHOTOS if total < _CONTENDER * best[job[1].name] else 1)
        for scenario in GRID_LINKS:
            cell = [row for row in rows if row["link"] == scenario.name]
            chosen, fastest = (
                next(row for row in cell if row["chosen"]),
                min(cell, key=lambda row: row["p50_ms"]),
            )
            misses = [abs(row["predicted_ms"] / row["p50_ms"] - 1) for row in cell]
            errors += misses
            regrets.append(chosen["p50_ms"] / fastest["p50_ms"] - 1)
            figures = (
                f"{chosen['predicted_ms']:.0f}",
                f"{chosen['p50_ms']:.0f}",
                f"{regrets[-1]:.1%}",
                f"{statistics.median(misses):.1%}",
            )
            table.append([title, scenario.name, chosen["cut"], *figures])
            print(*table[-1], file=sys.stderr, flush=True)
    print_table(
        ["Model", "Link", "Chosen", "Predicted ms", "Measured ms", "Over the best", "Median error"], table
    )
    error = statistics.median(errors)
    met = [
        verdict(
            "chosen plan within 5% of the best measured", f"at most {max(regrets):.1%}", max(regrets) <= 0.05
        ),
        verdict("median prediction error at most 10%", f"{error:.1%} over {len(errors)} rows", error <= 0.1),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
