"""The speed grid: Cutline against the classic method, lossless and within two agreement budgets.

Run `benchmarks.agreement` first for the lossy columns. They are timed on photos that the calibration
in the bundle did not see.
"""

from __future__ import annotations

import statistics
import sys
from pathlib import Path

from benchmarks.agreement import BUDGETS, EARLIEST, held_out
from benchmarks.cells import GRID_LINKS, ROUNDS, slowed_bench, time_cell
from benchmarks.rig import GRID_MODELS, become_device, bundle_for, one_core_server, print_table, verdict
from cutline.models.sources import load_model
from dag.bundle.reader import Bundle
from shared.options import Goal


def main() -> None:
    become_device()
    wifi = GRID_LINKS[-1]
    rows, limited_rows, met = [], [], []
    gains: dict[float | None, list[float]] = {}
    for title, spec in GRID_MODELS.items():
        bundle, earliest = bundle_for(spec), EARLIEST[title]
        photos = held_out(Path(sys.argv[1]), bundle, 2 * ROUNDS)
        budgets = [None, *BUDGETS] if Bundle(bundle).calibration() else [None]
        with (
            one_core_server(bundle, "--engine", "walker") as eager,
            slowed_bench(eager.url, bundle.name, photos, load_model(spec).model, "raw") as classic,
            one_core_server(bundle) as server,
        ):
            with slowed_bench(server.url, bundle.name, photos):
                pass
            for scenario in GRID_LINKS:
                options = {budget: {"min_agreement": budget} for budget in budgets}
                baseline, ours = time_cell(classic, server.url, scenario, photos, options, Goal())
                for budget, timing in ours.items():
                    gains.setdefault(budget, []).append(baseline.ms / timing.ms)
                rows.append([title, scenario.name, baseline, *ours.values()])
                print(*rows[-1], file=sys.stderr, flush=True)
            if len(budgets) > 1:
                options = {
                    "limited": {"min_agreement": BUDGETS[0], "earliest_cut": earliest},
                    "local": {"cut": "output"},
                }
                classic_limited, ours = time_cell(
                    classic, server.url, wifi, photos, options, Goal(earliest_cut=earliest)
                )
                limited, local = ours.values()
                gain = classic_limited.ms / limited.ms
                limited_rows.append(
                    [title, earliest, classic_limited, f"{local.ms:.0f}", limited, f"{gain:.2f}"]
                )
                met.append((f"{title} with earliest_cut, 2x the baseline", f"{gain:.2f}x", gain >= 2))
                if title != "ResNet-18":
                    met.append(
                        (
                            f"{title} with earliest_cut beats all-local",
                            f"{limited.ms:.0f} against {local.ms:.0f} ms",
                            limited.ms < local.ms,
                        )
                    )

    means = {budget: statistics.geometric_mean(values) for budget, values in gains.items()}
    rows.append(["Speed-up, geometric mean", "", "", *(f"**{mean:.2f}**" for mean in means.values())])
    print_table(
        ["Model", "Link", "Baseline ms", *(f"At {b} ms" if b else "Lossless ms" for b in means)], rows
    )
    met.append(("lossless, 2.3x the baseline", f"{means[None]:.2f}x", means[None] >= 2.3))
    met.append(("lossless, slower in no cell", f"at least {min(gains[None]):.2f}x", min(gains[None]) >= 1))
    if limited_rows:
        print_table(
            ["Model", "earliest_cut", "Baseline ms", "All local ms", f"At {BUDGETS[0]} ms", "Speed-up"],
            limited_rows,
        )
        met.append(
            (f"at {BUDGETS[0]}, 2.7x the baseline", f"{means[BUDGETS[0]]:.2f}x", means[BUDGETS[0]] >= 2.7)
        )
    sys.exit(not all([verdict(*target) for target in met]))  # noqa: C419


if __name__ == "__main__":
    main()
