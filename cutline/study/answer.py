"""What `plan` and `bench` return, and how it is saved."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cutline.files.outputs import save
from cutline.study.links import Scenario
from cutline.study.plot import Panel, link_panel, picture, plot_format
from cutline.study.predictor import ALL, Case, Predictor
from cutline.study.regions import map_panel
from cutline.study.report import report_page
from cutline.study.result import Study, Table
from cutline.study.rows import AUTO, Row, table
from cutline.study.setup import Setup
from cutline.study.verdict import other_machines, verdict_for
from dag.graph.cuts import block_names
from dag.planning.report import caveats, make_plan
from dag.tables.sheet import as_cell
from shared.messages import PlanReport

_AIMS = {
    "latency": "the lowest latency",
    "throughput": "the highest throughput",
    "energy": "the least energy",
}


class Answer(Study):
    """The best plan for each link, and its rivals. It is a sequence of dicts, with one for each link and cut.

    `verdicts` has each link's answer, and `notes` the caveats, of which `warnings` are the first.
    """

    def __init__(
        self,
        predictor: Predictor,
        scenarios: Sequence[Scenario],
        cases: Sequence[Case],
        setup: Setup,
        measured: Sequence[Row] = (),
    ) -> None:
        self.model = predictor.costs.model
        self._predictor, self._scenarios, self._setup = predictor, scenarios, setup
        self._names = block_names(predictor.costs.graph) | {case.cut.key: case.cut.name for case in cases}
        listed = {one.name: _listed(predictor, one, cases, measured) for one in scenarios}
        # Where the run overturned the planner, its thresholds for that round trip would contradict a verdict.
        doubted = {
            one.link.rtt_ms
            for one in scenarios
            for case, row in listed[one.name]
            if case.chosen != row.chosen
        }
        self.verdicts = [
            verdict_for(predictor, listed[one.name], self._names, one.link.rtt_ms not in doubted)
            for one in scenarios
        ]
        self._rows = {name: [row for _, row in own] for name, own in listed.items()}
        for row in (row for row in measured if row.first.cut == AUTO):
            self._rows[row.link].append(row)
        self.warnings = setup.warnings = list(dict.fromkeys([*setup.warnings, *caveats(predictor.planner)]))
        super().__init__(
            [row.as_dict() for own in self._rows.values() for row in own],
            [verdict.text for verdict in self.verdicts],
            [table(str(one), self._rows[one.name]) for one in scenarios],
            [*self.warnings, *setup.notes],
        )

    @cached_property
    def reports(self) -> list[PlanReport]:
        """The planner's prediction for each link, as /partition/best gives it."""
        predictor = self._predictor
        return [make_plan(predictor.planner, predictor.conditions(one.link)) for one in self._scenarios]

    def save(self, path: str | os.PathLike[str], kind: str | None = None) -> None:
        """Writes the report (html), the rows (csv) or the charts (png, svg or pdf). By default the suffix says which.

        The CSV of a bench has only the rows that were run.
        """
        path = Path(path)
        kind = kind or path.suffix.lower().removeprefix(".")
        if kind in ("html", "htm"):
            save(path, self._report())
        elif kind == "csv":
            text, rows = io.StringIO(), [row for row in self if row["measured"]] or self.rows
            writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(row | {"cut": as_cell(row["cut"]), "link": as_cell(row["link"])} for row in rows)
            save(path, text.getvalue())
        else:
            kind = plot_format(path)
            save(path, picture(self._panels(), kind, self._question()))

    def _question(self) -> str:
        goal = self._predictor.goal
        limits = ", ".join(f"{name}={value}" for name, value in goal if value and name != "objective")
        return (
            f"Where should {self.model} be cut for {_AIMS[goal.objective]} on "
            f"{', '.join(one.name for one in self._scenarios)}{other_machines(self._predictor.what_if)}"
            f"{f', given {limits}' * bool(limits)}?"
        )

    def _panels(self) -> list[Panel]:
        chosen = [row for own in self._rows.values() for row in own if row.chosen]
        links = (link_panel(str(one), self._rows[one.name]) for one in self._scenarios)
        return [map_panel(self._predictor, self._scenarios, chosen, self._names), *links]

    def _every_cut(self, scenario: Scenario) -> Table:
        """Returns the table of every cut that the planner knows, with the study's own rows in their places."""
        cases = self._predictor.cases([scenario], ALL)
        rows = {case.cut.key: self._predictor.predict(case) for case in cases}
        rows |= {row.first.cut: row for row in self._rows[scenario.name]}
        return table(str(scenario), list(rows.values()))

    def _report(self) -> str:
        every_cut = list(map(self._every_cut, self._scenarios))
        return report_page(self, self.model, self._question(), self._setup, self._panels(), every_cut)


def _listed(
    predictor: Predictor, scenario: Scenario, cases: Sequence[Case], measured: Sequence[Row]
) -> list[tuple[Case, Row]]:
    """Pairs one link's cases with their rows. If any were run, the best of those is chosen, whatever the planner said."""
    cases = [case for case in cases if case.scenario is scenario]
    run = {row.first.cut: row for row in measured if row.link == scenario.name}
    rows = [run.get(case.cut.key) or predictor.predict(case) for case in cases]
    if allowed := [row for row in rows if row.measured and not row.breaks]:
        best = min(allowed, key=lambda row: row.cost)
        rows = [replace(row, chosen=row is best) for row in rows]
    return list(zip(cases, rows, strict=True))
