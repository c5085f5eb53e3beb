"""The plans that a study lists, and what is predicted for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from cutline.study.links import Scenario
from cutline.study.rows import Row
from dag.graph.cuts import Cut, block_cuts, block_names, resolve_cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.costs import Costs
from dag.planning.energy import power_on
from dag.planning.plan import Plan
from dag.planning.planner import Planner
from dag.planning.report import plans_by_cut
from dag.planning.timing import Conditions, plan_times, redo_shares, sent_bytes
from shared.codecs import codec_named
from shared.options import ClientOptions, Link, WhatIf

ALL = ["all"]
BEST_CUTS = 4  # this many are listed whether or not they end a block


class Predictor:
    """Plans for any link from two machines' costs. `fixed` holds the fields of `Conditions` that no link changes."""

    def __init__(self, costs: Costs, options: ClientOptions, what_if: WhatIf, **fixed: float) -> None:
        self.costs, self.goal, self.what_if, self._fixed = costs, options.goal, what_if, fixed
        self.cut = cache(partial(resolve_cut, costs.graph))
        self._codec, pinned = codec_named(options.placement.codec), options.placement.cut
        cut = None if pinned == "auto" else resolve_cut(costs.graph, pinned)
        self.planner = Planner(costs, self.goal, cut, self._codec)

    def conditions(self, link: Link) -> Conditions:
        now = Conditions(link, 0, self.what_if.slowdown, 1 / self.what_if.server_speedup)
        return replace(now, **self._fixed)  # type: ignore[arg-type]

    def rows(self, scenarios: Sequence[Scenario], names: Sequence[str] = ()) -> list[Row]:
        """Returns, in the model's order, the planner's choice for each link, both ends and the cuts in `names`.

        With no names those are the blocks' ends and the best few cuts, and with `ALL` every cut that the planner knows.
        """
        named = {cut.key: cut for cut in map(self.cut, () if names == ALL else names)}
        pinned = {key: Planner(self.costs, self.goal, cut, self._codec) for key, cut in named.items()}
        blocks, rows = {} if names == ALL else block_names(self.costs.graph), []
        for scenario in scenarios:
            now = self.conditions(scenario.link)
            plans = plans_by_cut(self.planner, now)
            best, *_ = ranked = list(plans)  # the best may redo at another cut, which a pinned plan may not
            plans |= {key: planner.best(now) for key, planner in pinned.items() if key != best}
            usual = [*ranked[:BEST_CUTS], *(self.cut(name).key for name in block_cuts(self.costs.graph))]
            listed = {best, INPUT, OUTPUT, *(plans if names == ALL else named or usual)}
            for key in listed & plans.keys():
                cut = named.get(key) or self.cut(blocks.get(key, key))
                rows.append(self.predict(cut, scenario, plans[key], key == best))
        return sorted(rows, key=lambda row: (len(self.cut(row.cut).device), row.first.cut))

    def predict(self, cut: Cut, scenario: Scenario, plan: Plan, chosen: bool = False) -> Row:
        now, goal = self.conditions(scenario.link), self.goal
        times = plan_times(plan, now)
        # A cut that is named may be run even if it shows the input, but it must not win.
        leaks = goal.keep_input and any(map(self.planner.costs.exposes, cut.crossing))
        return Row(
            scenario=scenario,
            plan=plan,
            cut=cut.name,
            first=plan.first.summary(),
            objective=goal.objective,
            what_if=self.what_if,
            power=power_on(now.link, goal.power_w) if goal.power_w else None,
            times=times,
            bytes_sent=round(sent_bytes(plan, now)),
            redo_share=redo_shares(plan, now)[1] if plan.redo else None,
            predicted_ms=times.total_ms,
            memory_mb=plan.memory_bytes / 1e6,
            agreement=plan.agreement,
            breaks="keep_input" if leaks else self.planner.breaks(plan),
            planned=chosen,
            chosen=chosen,
        )
