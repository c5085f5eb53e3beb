"""For which devices and links an inner cut is predicted to beat both ends, and a timed run of its best case.

Arguments: the photos' folder, and optionally some of the models' titles. Run `benchmarks.agreement` first. The server is
one core, and the device is another, whose measured stages are stretched to make it slower.
"""

from __future__ import annotations

import itertools
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.agreement import LEVEL, held_out, label
from benchmarks.rig import GRID_MODELS, become_device, bundle_for, one_core_server, print_table, verdict
from cutline.study.links import Scenario
from cutline.study.rig import Bench
from dag.bundle.reader import Bundle
from dag.graph.cuts import block_names
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.plan import Plan
from dag.planning.planner import Planner
from dag.planning.timing import Conditions, plan_times
from edge_client.api import open_device
from shared.options import ClientOptions, Goal, Link, WhatIf

SLOWDOWNS, MBPS, RTT_MS = (1, 2, 3, 5, 10, 20, 50), (0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 100), 20
TIMED_CALLS = 40


class Contest(NamedTuple):
    """The quickest plan that starts at an inner cut, and those that start at each end."""

    now: Conditions
    plans: list[Plan]

    @classmethod
    def under(cls, planner: Planner, now: Conditions) -> Contest:
        ranked = sorted(planner.plans(now), key=lambda plan: plan_times(plan, now).total_ms)
        inner = next(plan for plan in ranked if plan.first.cut not in (INPUT, OUTPUT))
        return cls(
            now, [inner, *(next(one for one in ranked if one.first.cut == end) for end in (INPUT, OUTPUT))]
        )

    @property
    def gain(self) -> float:
        inner, *ends = (plan_times(plan, self.now).total_ms for plan in self.plans)
        return min(ends) / inner


def search(title: str, planner: Planner) -> Contest:
    """Prints what an inner cut gains on the better end, and returns the case where that is most."""
    names, contests = block_names(planner.costs.graph), {}
    for slowdown, mbps in itertools.product(SLOWDOWNS, MBPS):
        now = Conditions(Link(bandwidth_mbps=mbps, rtt_ms=RTT_MS), device_factor=slowdown)
        contests[slowdown, mbps] = Contest.under(planner, now)

    def cell(one: Contest) -> str:
        cut = one.plans[0].first.cut
        return f"{one.gain:.2f}x" + f" at {names.get(cut, cut)}" * (one.gain >= 1)

    rows = [
        [f"{slowdown}x slower", *(cell(contests[slowdown, mbps]) for mbps in MBPS)] for slowdown in SLOWDOWNS
    ]
    print_table([title, *(f"{mbps} Mbit/s" for mbps in MBPS)], rows)
    return max(contests.values(), key=lambda one: one.gain)


def confirm(title: str, bench: Bench, contest: Contest) -> bool:
    now, scenario = contest.now, Scenario("searched", contest.now.link)
    predicted = [bench.predict(bench.bundle.cut(plan.first.cut), scenario, plan) for plan in contest.plans]
    rows = list(bench.measure(predicted, TIMED_CALLS))
    about = f"{title}, {now.device_factor}x slower, {now.link.bandwidth_mbps} Mbit/s"
    lines = [
        [
            row.cut,
            "; then ".join(map(label, row.plan.passes)),
            *(f"{figure:.1f}" for figure in (row.bytes_sent / 1e3, row.predicted_ms, row.mean_ms)),
        ]
        for row in rows
    ]
    print_table([about, "Draft and redo", "kB", "Predicted ms", "Measured ms"], lines)
    gain = min(row.mean_ms for row in rows[1:]) / rows[0].mean_ms
    return verdict(
        f"{about}: the inner cut wins or loses as its predicted {contest.gain:.2f}x says",
        f"{gain:.2f}x",
        (gain > 1) == (contest.gain > 1),
    )


def main() -> None:
    become_device()
    met, options = [], ClientOptions.of(min_agreement=LEVEL)
    for title in sys.argv[2:] or GRID_MODELS:
        folder = Bundle(bundle_for(GRID_MODELS[title])).folder
        calls = [((x,), {}) for x in held_out(Path(sys.argv[1]), folder, TIMED_CALLS)]
        with one_core_server(folder) as server, open_device(server.url, folder.name, None, options) as device:
            bench = Bench(device, options, calls, WhatIf())
            search(f"{title}, exact", Planner(bench.costs, Goal()))
            best = search(f"{title} at {LEVEL}", bench.planner)
            met.append(
                confirm(title, Bench(device, options, calls, WhatIf(slowdown=best.now.device_factor)), best)
            )
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
