"""The planner's answer for several links. No call is run."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from cutline.study.links import Scenario
from cutline.study.result import Row, Study, Table, figure
from cutline.study.verdict import Ask, Verdict, verdict_for
from dag.graph.cuts import block_names, resolve_cut
from dag.graph.nodes import OUTPUT
from dag.planning.costs import Costs
from dag.planning.planner import Planner
from dag.planning.report import make_plan
from dag.planning.timing import Conditions
from edge_client.api import asking_plans
from shared.codecs import codec_named
from shared.errors import BadOption
from shared.messages import PlanReport
from shared.options import ClientOptions, WhatIf, build

TABLES = ("dag", "costs", "device_costs", "server_costs")
_FIELDS = (
    "codec",
    "device_precision",
    "server_precision",
    "bytes_sent",
    "redo_share",
    "frames_per_s",
    "estimated_energy_j",
    "breaks",
)
_EXTRAS = {"throughput": ("frames/s", "frames_per_s"), "energy": ("est. J", "estimated_energy_j")}


@dataclass(repr=False)
class Plans(Study):
    verdicts: list[Verdict] = field(default_factory=list)
    reports: list[PlanReport] = field(default_factory=list)  # for each link, as /partition/best gives it


def plan(
    model: str | None, server: str | None, scenarios: Sequence[Scenario], options: Mapping[str, Any]
) -> Plans:
    (placement, goal, connection), slowdown = ClientOptions.of(**options), build(WhatIf, **options).slowdown
    dag, *tables = (Path(options[name]) if options.get(name) else None for name in TABLES)
    if not (dag and not server and not model if dag or any(tables) else model):
        raise BadOption(
            "Name a bundle or a source, as in cutline plan timm:resnet18.a1_in1k. "
            "Or give --server and --model, or --dag with its cost tables."
        )
    if server and model:
        cut_name = placement.cut if isinstance(placement.cut, str) else json.dumps(placement.cut)
        query = dict(goal) | {"cut": cut_name, "codec": placement.codec, "engine": placement.engine}
        query |= {"edge": connection.edge, "slowdown": slowdown}
        with asking_plans(server, model, connection) as remote:
            return _plans(scenarios, cache(lambda link: remote(dict(link) | query)), {}, [])
    if dag:
        from dag.tables.costs import read_costs

        costs, notes = read_costs(dag, *tables), list[str]()
    else:
        costs, notes = _measured_here(model or "", options)
    cut = None if placement.cut == "auto" else resolve_cut(costs.graph, placement.cut)
    answer = partial(make_plan, Planner(costs, goal, cut, codec_named(placement.codec)))
    return _plans(
        scenarios, cache(lambda link: answer(Conditions(link, 0, slowdown))), block_names(costs.graph), notes
    )


def _measured_here(model: str, options: Mapping[str, Any]) -> tuple[Costs, list[str]]:
    from cutline.study.pair import ONE_MACHINE, paired

    with paired(model, None, options) as device:
        if options.get("min_agreement"):
            device.check_precisions()
        costs = replace(device.costs(device.measure()), takes_photos=False, edge="")
        return costs, [ONE_MACHINE, *device.bundle.manifest.notes]


def _plans(scenarios: Sequence[Scenario], ask: Ask, names: Mapping[str, str], notes: list[str]) -> Plans:
    reports, verdicts = (
        [ask(one.link) for one in scenarios],
        [verdict_for(one, ask, names) for one in scenarios],
    )
    rows, details = [], list[str | Table]()
    for scenario, report in zip(scenarios, reports, strict=True):
        rows += (own := _rows(scenario, report, names))
        details += [_table(scenario, report, own), report.reason]
    whose = f" of the device {reports[0].edge}" * bool(reports[0].edge)
    notes = [
        f"Times are predicted from the profiles{whose}, in milliseconds. cutline bench measures them.",
        *notes,
    ]
    return Plans(rows, [verdict.text for verdict in verdicts], details, notes, verdicts, reports)


def _rows(scenario: Scenario, report: PlanReport, names: Mapping[str, str]) -> list[Row]:
    return [
        {
            "link": scenario.name,
            "cut": names.get(choice.cut, choice.cut),
            "chosen": choice is report,
            **{key: value for key, value in choice if key in _FIELDS},
            **{f"{stage}_ms": ms for stage, ms in choice.predicted_ms},
        }
        for choice in (report, *report.runners_up)
    ]


def _table(scenario: Scenario, report: PlanReport, rows: Sequence[Row]) -> Table:
    extra, drafts = _EXTRAS.get(report.objective), any(row["redo_share"] for row in rows)
    lines = []
    for choice, row in zip((report, *report.runners_up), rows, strict=True):
        ms = choice.predicted_ms
        times = (ms.device, ms.encode, ms.upload, ms.round_trip, ms.queue + ms.server, ms.download, ms.total)
        lines.append(
            [
                f"({row['cut']})" if choice.breaks else row["cut"],
                "" if (choice.cut, choice.label) == (OUTPUT, "raw") else choice.label,
                f"{choice.bytes_sent / 1e3:.1f}",
                *map(figure, times),
                *([f"{row[extra[1]]:.3g}"] if extra else []),
                *[f"{choice.redo_share:.0%}" if choice.redo else ""] * drafts,
            ]
        )
    headers = ["cut", "codec", "kB", "device", "encode", "upload", "RTT", "server", "down", "total"]
    return Table([*headers, *(extra or ())[:1], *["redone"] * drafts], lines, str(scenario), left=2)
