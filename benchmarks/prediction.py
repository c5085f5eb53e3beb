"""On the speed grid: how far predictions are from measurements, and the chosen plan from the best measured."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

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
from cutline.measure.bench import Bench
from dag.planning.timing import predict

PHOTOS = 7
_CONTENDER = 1.5  # a cut predicted beyond this factor of the best cannot win, and is timed once


def medians_ms(bench: Bench, jobs: Sequence[Any], count: int) -> list[float]:
    """The jobs take turns on each photo. Loading is not what is timed, so it runs at full speed."""
    with ExitStack() as stack:
        callers = [stack.enter_context(bench.caller(*job[:3])) for job in jobs]
        with slowed():
            times = [[run(call).timings["total"] for run in callers] for call in bench.calls[:count]]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main() -> None:
    become_device()
    table, errors, regrets = [], [], []
    for title, spec in GRID_MODELS.items():
        bundle = bundle_for(spec)
        with (
            one_core_server(bundle) as server,
            slowed_bench(server.url, bundle.name, photos(Path(sys.argv[1]), bundle, PHOTOS)) as bench,
        ):
            jobs = bench.jobs(GRID_LINKS, bench.default_cuts())
            predicted = [predict(job[2], bench.conditions(job[1].link)).total for job in jobs]
            best = {job[1].name: total for job, total in zip(jobs, predicted, strict=True) if job[3]}
            measured = [
                medians_ms(bench, [job], 3 if total < _CONTENDER * best[job[1].name] else 1)[0]
                for job, total in zip(jobs, predicted, strict=True)
            ]
            for scenario in GRID_LINKS:
                cell = [index for index, job in enumerate(jobs) if job[1] is scenario]
                misses = [abs(predicted[index] / measured[index] - 1) for index in cell]
                # The chosen plan meets the fastest of the others again, side by side.
                chosen, rival, *_ = (
                    jobs[i] for i in sorted(cell, key=lambda i: (not jobs[i][3], measured[i]))
                )
                chosen_ms, rival_ms = medians_ms(bench, [chosen, rival], PHOTOS)
                errors += misses
                regrets.append(max(chosen_ms / rival_ms - 1, 0))
                plans = f"{chosen_ms:.0f} ({chosen[0].name})", f"{rival_ms:.0f} ({rival[0].name})"
                table.append(
                    [
                        title,
                        scenario.name,
                        f"{best[scenario.name]:.0f}",
                        *plans,
                        f"{statistics.median(misses):.1%}",
                    ]
                )
                print(*table[-1], file=sys.stderr, flush=True)
    print_table(["Model", "Link", "Predicted ms", "Chosen ms", "Fastest other ms", "Median error"], table)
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
