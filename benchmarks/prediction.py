"""On the speed grid: how far predictions are from measurements, and the chosen plan from the best measured."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.agreement import LEVEL, held_out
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
from cutline.study.rig import Bench
from cutline.study.rows import Row
from dag.graph.cuts import block_cuts
from dag.planning.planner import Planner
from shared.options import Goal

PHOTOS, _UNSEEN = 7, 40
_CONTENDER = 1.5  # a cut predicted beyond this factor of the best cannot win, and is timed once


def medians_ms(bench: Bench, cases: Sequence[Row], count: int) -> list[float]:
    """The cases take turns on each photo. Loading is not what is timed, so it runs at full speed."""
    with ExitStack() as stack:
        callers = [stack.enter_context(bench.caller(case)) for case in cases]
        with slowed():
            times = [[run(call).timings["total"] for run in callers] for call in bench.calls[:count]]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def chosen() -> list[bool]:
    """Each link's plan, exact and at 0.99, straight after the profiles that it was made from."""
    table, errors = [], []
    for title, spec in GRID_MODELS.items():
        bundle = bundle_for(spec)
        unseen = held_out(Path(sys.argv[1]), bundle, _UNSEEN)
        with one_core_server(bundle) as server, slowed_bench(server.url, bundle.name, unseen) as bench:
            for scenario in GRID_LINKS:
                now, row = bench.conditions(scenario.link), []
                for goal, step in ((Goal(), 4), (Goal(min_agreement=LEVEL), 1)):
                    plan = Planner(bench.costs, goal).best(now)
                    case = bench.predict(bench.bundle.cut(plan.first.cut), scenario, plan)
                    with bench.caller(case) as run, slowed():
                        mean_ms = statistics.fmean(run(call).timings["total"] for call in bench.calls[::step])
                    errors.append(case.predicted_ms / mean_ms - 1)
                    row.append(f"{case.predicted_ms:.0f} / {mean_ms:.0f}")
                table.append([title, scenario.name, *row])
                print(*table[-1], file=sys.stderr, flush=True)
    print_table(["Model", "Link", "Exact: predicted / measured ms", f"At {LEVEL}"], table)
    error, worst = statistics.median(map(abs, errors)), max(map(abs, errors))
    return [
        verdict("the chosen plans' median error at most 5%", f"{error:.1%}", error <= 0.05),
        verdict("every chosen plan within 20%", f"{worst:.1%}", worst <= 0.2),
    ]


def cuts() -> list[bool]:
    """Every block boundary, with its best lossless codec."""
    table, errors, regrets = [], [], []
    for title, spec in GRID_MODELS.items():
        bundle = bundle_for(spec)
        with (
            one_core_server(bundle) as server,
            slowed_bench(server.url, bundle.name, photos(Path(sys.argv[1]), bundle, PHOTOS)) as bench,
        ):
            cases = bench.rows(GRID_LINKS, block_cuts(bench.costs.graph))
            predicted = [case.predicted_ms for case in cases]
            best = {
                case.scenario.name: total for case, total in zip(cases, predicted, strict=True) if case.chosen
            }
            measured = [
                medians_ms(bench, [case], 3 if total < _CONTENDER * best[case.scenario.name] else 1)[0]
                for case, total in zip(cases, predicted, strict=True)
            ]
            for scenario in GRID_LINKS:
                cell = [index for index, case in enumerate(cases) if case.scenario is scenario]
                misses = [abs(predicted[index] / measured[index] - 1) for index in cell]
                # The chosen plan meets the fastest of the others again, side by side.
                ours, rival, *_ = (
                    cases[i] for i in sorted(cell, key=lambda i: (not cases[i].chosen, measured[i]))
                )
                chosen_ms, rival_ms = medians_ms(bench, [ours, rival], PHOTOS)
                errors += misses
                regrets.append(max(chosen_ms / rival_ms - 1, 0))
                plans = f"{chosen_ms:.0f} ({ours.cut})", f"{rival_ms:.0f} ({rival.cut})"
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
    return [
        verdict(
            "chosen plan within 5% of the best measured", f"at most {max(regrets):.1%}", max(regrets) <= 0.05
        ),
        verdict("median prediction error at most 10%", f"{error:.1%} over {len(errors)} rows", error <= 0.1),
    ]


def main() -> None:
    """Arguments: the photos' folder, then optionally `chosen` or `cuts`. The first needs `agreement`'s calibrations."""
    become_device()
    parts = {part.__name__: part for part in (chosen, cuts)}
    sys.exit(not all([met for name in sys.argv[2:] or parts for met in parts[name]()]))  # noqa: C419


if __name__ == "__main__":
    main()
