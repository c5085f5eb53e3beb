"""What `plan` and `bench` return, and how it is saved."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cutline.files.outputs import save
from cutline.study.links import Scenario
from cutline.study.plot import Panel, link_panel, picture, plot_format
from cutline.study.predictor import ALL, Predictor
from cutline.study.regions import map_panel
from cutline.study.report import report_page
from cutline.study.result import Study, Table
from cutline.study.rows import AUTO, Row, table
from cutline.study.setup import Setup
from cutline.study.verdict import other_machines, verdict_for
from dag.graph.cuts import block_names
from dag.planning.report import caveats, make_plan
from dag.tables.sheet import as_cell, as_csv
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
        self, predictor: Predictor, scenarios: Sequence[Scenario], rows: Sequence[Row], setup: Setup
    ) -> None:
        """A row replaces any earlier one for its link and cut, so those that were run follow the predicted ones."""
        self.model = predictor.costs.model
        self._predictor, self._scenarios, self._setup = predictor, scenarios, setup
        self._names = block_names(predictor.costs.graph) | {row.first.cut: row.cut for row in rows}
        self._rows = {one.name: _on_link(one, rows) for one in scenarios}
        rows = [row for own in self._rows.values() for row in own]
        # Where the run overturned the planner, its thresholds for that round trip would contradict a verdict.
        doubted = {row.scenario.link.rtt_ms for row in rows if row.chosen != row.planned}
        self.verdicts = [
            verdict_for(predictor, self._rows[one.name], self._names, one.link.rtt_ms not in doubted)
            for one in scenarios
        ]
        self.warnings = setup.warnings = list(dict.fromkeys([*setup.warnings, *caveats(predictor.planner)]))
        super().__init__(
            [row.as_dict() for row in rows],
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
            rows = [row for row in self if row["measured"]] or self.rows
            save(path, as_csv([row | {name: as_cell(row[name]) for name in ("cut", "link")} for row in rows]))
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
        return [map_panel(self._predictor, chosen, self._names), *links]

    def _every_cut(self, scenario: Scenario) -> Table:
        """Returns the table of every cut that the planner knows, with the study's own rows in their places."""
        every = [*self._predictor.rows([scenario], ALL), *self._rows[scenario.name]]
        rows = {row.first.cut: row for row in every}
        return table(str(scenario), list(rows.values()))

    def _report(self) -> str:
        every_cut = list(map(self._every_cut, self._scenarios))
        return report_page(self, self.model, self._question(), self._setup, self._panels(), every_cut)


def _on_link(scenario: Scenario, rows: Sequence[Row]) -> list[Row]:
    """Returns a link's last row for each cut. If any were run, the best of those is chosen, whatever the planner said."""
    rows = list({row.first.cut: row for row in rows if row.scenario is scenario}.values())
    allowed = [row for row in rows if row.measured and not row.breaks and row.first.cut != AUTO]
    best = min(allowed, key=lambda row: row.cost, default=None)
    return [replace(row, chosen=row is best) for row in rows] if best else rows
