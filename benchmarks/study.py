"""`cutline bench` from a model's name to its verdict: how long it takes, and how its plans compare with a full sweep."""

from __future__ import annotations

import json
import sys
import time

from benchmarks.rig import GRID_MODELS, bundle_for, command, print_table, verdict

_ASKED = "--link", "3g,4g,wifi", "--slowdown", 5, "--json"
_SWEPT = "input,maxpool,layer1,layer2,layer3,layer4,global_pool,output"


def main() -> None:
    spec, started = GRID_MODELS["ResNet-18"], time.perf_counter()
    chosen = json.loads(command("bench", spec, *_ASKED))["chosen"]
    seconds = time.perf_counter() - started
    swept = json.loads(command("bench", bundle_for(spec), *_ASKED, "--cuts", _SWEPT, "--repeats", 3))["rows"]
    rows = []
    for plan in chosen:
        times = {row["cut"]: row["p50_ms"] for row in swept if row["link"] == plan["link"]}
        rows.append(
            [
                plan["link"],
                plan["cut"],
                min(times, key=times.__getitem__),
                times[plan["cut"]] / min(times.values()),
            ]
        )
    print(f"It took {seconds:.0f} s.\n")
    print_table(
        ["Link", "Chosen", "The sweep's best", "Ratio in the sweep"],
        [[*row[:3], f"{row[3]:.2f}"] for row in rows],
    )
    worst = max(row[3] for row in rows)
    sys.exit(not verdict("the chosen plans are within 5% of the best", f"{worst - 1:.1%}", worst <= 1.05))


if __name__ == "__main__":
    main()
