"""Measuring the cuts that could win, on each link."""

from __future__ import annotations

import csv
import io
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from cutline.files.inputs import read_samples
from cutline.files.outputs import save
from cutline.study.links import Scenario
from cutline.study.pair import ONE_MACHINE, paired
from cutline.study.plot import draw, plot_format
from cutline.study.report import machines, report_page
from cutline.study.result import Progress, Row, Study, Table, figure
from cutline.study.rig import Bench, Case, label_of, time_of
from cutline.study.verdict import Verdict, verdict_for
from dag.bundle.calls import Arguments
from dag.graph.cuts import block_names
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.report import make_plan
from dag.planning.timing import Conditions, plan_times
from dag.tables.sheet import as_cell
from edge_client.device import Device
from edge_client.stream import as_arguments
from shared.errors import BadOption
from shared.options import ClientOptions, Link, WhatIf, build, names_in

_REPEATS, _TRACE_REPEATS = 7, 50
# A cut is run if its prediction is within this factor of the best. The verdict compares with the ends, so they get more.
_CONTENDER, _END, _MOST_CONTENDERS = 1.3, 4, 4
_CLEAR_WIN = 0.96  # of the time of the planner's choice; anything closer is noise
_TIMED_MS = 5  # less says nothing about a machine's speed
_COLUMNS = {
    "device_ms": "device",
    "encode_ms": "encode",
    "upload_ms": "upload",
    "round_trip_ms": "RTT",
    "server_ms": "server",
}


@dataclass(repr=False)
class Measurements(Study):
    """A row that was not run has `measured` false, predicted stages, and no mean or percentiles."""

    verdicts: list[Verdict] = field(default_factory=list)
    model: str = ""
    machines: list[str] = field(default_factory=list)
    _draw: Callable[[str], bytes] = field(kw_only=True)

    def save(self, path: str | os.PathLike[str], kind: str | None = None) -> None:
        """As a report (html), the measured rows (csv) or a picture (png, svg or pdf). By default the suffix says which."""
        path = Path(path)
        kind = kind or path.suffix.lower().removeprefix(".")
        if kind in ("html", "htm"):
            save(path, report_page(self, self.model, self.machines, self._draw("svg")))
        elif kind == "csv":
            text, rows = io.StringIO(), [row for row in self.rows if row["measured"]]
            writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(row | {"cut": as_cell(row["cut"]), "link": as_cell(row["link"])} for row in rows)
            save(path, text.getvalue())
        else:
            save(path, self._draw(plot_format(path)))


def bench(
    model: str,
    server: str | None,
    scenarios: Sequence[Scenario],
    options: Mapping[str, Any],
    on_progress: Progress,
) -> Measurements:
    settings, slowdown = ClientOptions.of(**options), build(WhatIf, **options).slowdown
    repeats = options.get("repeats")
    if repeats is not None and not (isinstance(repeats, int) and repeats > 0):
        raise BadOption(f"repeats must be 1 or more, not {repeats!r}.")
    repeats = repeats or (_TRACE_REPEATS if any(one.trace_ms for one in scenarios) else _REPEATS)
    with paired(model, server, options) as device:
        rig, named = (
            Bench(device, settings, _calls(device, options.get("inputs"), repeats), slowdown),
            names_in(options.get("cuts")),
        )
        cases = rig.cases(scenarios, device.runner.cuts if named == ["all"] else named or rig.default_cuts())
        run = cases if named else [case for one in scenarios for case in _contenders(rig, cases, one)]
        run = [case for case in cases if case in run]
        # An adaptive client would plan for the device's real speed.
        traced = [scenario for scenario in scenarios if scenario.trace_ms and slowdown == 1]
        steps = itertools.count()

        def tick() -> None:
            on_progress(next(steps), len(run) + len(traced))

        tick()
        measured = rig.measure(run, repeats, tick)
        found = [(case, next(measured) if case in run else rig.predict(case)) for case in cases]
        adaptive = []
        for scenario in traced:
            adaptive.append(rig.measure_adaptive(scenario, repeats))
            tick()
        notes = [ONE_MACHINE] * (server is None) + list(device.bundle.manifest.notes)
        described = machines(device, is_local=server is None)
    factors = _speeds(rig, [(case, row) for case, row in found if case in run])

    def as_measured(link: Link) -> Conditions:
        return replace(rig.conditions(link), **factors)

    verdicts = [
        _verdict(rig, as_measured, one, [pair for pair in found if pair[0].scenario is one])
        for one in scenarios
    ]
    rows = [*(row for _, row in found), *adaptive]
    rows = [
        row | {"measured": row["p50_ms"] is not None}
        for one in scenarios
        for row in rows
        if row["link"] == one.name
    ]
    return Measurements(
        rows,
        [verdict.text for verdict in verdicts],
        [_table(one, rows) for one in scenarios],
        [*_method(rows, repeats, slowdown), *notes],
        verdicts,
        rig.bundle.name,
        described,
        _draw=partial(draw, rows, scenarios, rig.planner, as_measured, slowdown),
    )


def _calls(
    device: Device, inputs: str | os.PathLike[str] | Iterable[Any] | None, at_most: int
) -> list[Arguments]:
    if isinstance(inputs, str | os.PathLike):
        return list(
            map(
                device.runner.as_taken, read_samples(Path(inputs), device.bundle.manifest.preprocess, at_most)
            )
        )
    given = (
        []
        if inputs is None
        else [inputs]
        if hasattr(inputs, "shape") or isinstance(inputs, Mapping)
        else inputs
    )
    return list(map(as_arguments, itertools.islice(given, at_most)))


def _contenders(rig: Bench, cases: Sequence[Case], scenario: Scenario) -> list[Case]:
    def score(case: Case) -> float:
        return rig.planner.score(case.plan, rig.conditions(scenario.link))

    ranked = sorted((case for case in cases if case.scenario is scenario), key=score)
    return [
        case
        for place, case in enumerate(ranked)
        if case.chosen
        or (place < _MOST_CONTENDERS and score(case) <= _CONTENDER * score(ranked[0]))
        or (case.cut.key in (INPUT, OUTPUT) and score(case) <= _END * score(ranked[0]))
        or case.cut.key == OUTPUT
    ]


def _verdict(
    rig: Bench,
    conditions: Callable[[Link], Conditions],
    scenario: Scenario,
    found: Sequence[tuple[Case, Row]],
) -> Verdict:
    """The planner's choice stands, unless another was clearly quicker. That row is then marked as chosen."""
    run = [(case, row) for case, row in found if row["p50_ms"] is not None]
    winner, row = min(run, key=lambda pair: time_of(pair[1]) * (_CLEAR_WIN if pair[0].chosen else 1))
    if rig.planner.goal.objective != "latency":
        winner, row = next(pair for pair in run if pair[0].chosen)
    for _, other in found:
        other["chosen"] = other is row
    ask = cache(lambda link: make_plan(rig.planner, conditions(link), runners_up=0))
    names = block_names(rig.bundle.graph) | {
        case.cut.key: case.cut.name for case, _ in found if case.cut.key != case.cut.name
    }
    return verdict_for(
        scenario, ask, names, winner.plan.first.summary(), {case.cut.key: time_of(row) for case, row in run}
    )


def _speeds(rig: Bench, run: Sequence[tuple[Case, Row]]) -> dict[str, Any]:
    """Each machine's speed as the calls found it, so that what is predicted for other bandwidths agrees with them."""
    now = rig.conditions(run[0][0].scenario.link)
    predicted, factors = [plan_times(case.plan, now) for case, _ in run], {}
    for end, given in (("device", now.device_factor), ("server", now.server_factor)):
        if (expected_ms := sum(getattr(times, f"{end}_ms") for times in predicted)) > _TIMED_MS:
            factors[f"{end}_factor"] = given * sum(row[f"{end}_ms"] for _, row in run) / expected_ms
    return factors


def _table(scenario: Scenario, rows: Sequence[Row]) -> Table:
    drafts = any(row["redo_share"] is not None for row in rows)
    columns = _COLUMNS | ({"queue_ms": "queue"} if any(row["queue_ms"] >= 1 for row in rows) else {})
    columns |= {
        "download_ms": "down",
        "p50_ms": "p50",
        "p95_ms": "p95",
        **({"mean_ms": "mean"} if drafts else {}),
    }
    lines = [
        [
            row["cut"] + " *" * row["chosen"],
            "" if (row["cut"], label_of(row)) == (OUTPUT, "raw") else label_of(row),
            f"{row['bytes_sent'] / 1e3:.1f}",
            *(figure(row[key]) if row["measured"] else "not run" * (key == "p50_ms") for key in columns),
            figure(row["predicted_ms"]),
            *["" if row["redo_share"] is None else f"{row['redo_share']:.0%}"] * drafts,
        ]
        for row in rows
        if row["link"] == scenario.name
    ]
    return Table(
        ["cut", "codec", "kB", *columns.values(), "predicted", *["redone"] * drafts],
        lines,
        str(scenario),
        left=2,
    )


def _method(rows: Sequence[Row], repeats: int, slowdown: float) -> list[str]:
    basis = f"median milliseconds of {repeats} calls" if repeats > 1 else "milliseconds of one call"
    notes = [f"Times are the {basis} over an emulated link. * marks the best plan."]
    if not all(row["measured"] for row in rows):
        notes.append(
            "Cuts that are predicted to be far behind were not run. To run them, name them in --cuts."
        )
    if any(row["redo_share"] is not None for row in rows):
        notes.append("A draft's bytes and stages are means, redos included. Those depend on the --inputs.")
    if slowdown != 1:
        notes.append(f"The device is emulated too: its measured stages are multiplied by {slowdown:g}.")
    return notes
