from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from cutline import _studies
from cutline.cli import flags, show
from cutline.models.options import Loading, Preparing
from shared.options import Connection, Goal, Placement, WhatIf


@flags.with_options(
    WhatIf, Placement, Goal, Loading, Preparing, Connection, only=("slowdown", "cut", *_studies.STUDY_OPTIONS)
)
def plan(
    options: dict[str, Any],
    studied: flags.Studied = None,
    link: flags.Links = None,
    bandwidth_mbps: flags.Bandwidth = None,
    rtt_ms: flags.Rtt = None,
    downlink_mbps: flags.Downlink = None,
    server: flags.OptionalServer = None,
    model: flags.OptionalModel = None,
    source: flags.SourceSpec = None,
    trust_code: flags.TrustCode = False,
    dag: Annotated[Path | None, typer.Option(help="Plan from this DAG file and cost tables.")] = None,
    costs: Annotated[Path | None, typer.Option(help="pytorchtool's cost table.")] = None,
    device_costs: Annotated[Path | None, typer.Option(help="The device's cutline profile --csv.")] = None,
    server_costs: Annotated[Path | None, typer.Option(help="The server's cutline profile --csv.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Predict the best cut and codec for each link.

    Example:
        cutline plan timm:resnet18.a1_in1k --link 3g,wifi --slowdown 5
        cutline plan --server http://gpu-box:8000 --model resnet18 --bandwidth-mbps 8 --rtt-ms 30
    """
    options |= {"source": source, "trust_code": trust_code}
    options |= {"dag": dag, "costs": costs, "device_costs": device_costs, "server_costs": server_costs}
    options |= {"bandwidth_mbps": bandwidth_mbps, "rtt_ms": rtt_ms, "downlink_mbps": downlink_mbps}
    found = _studies.plan(flags.studied_model(studied, model, server), server=server, link=link, **options)
    if not as_json:
        return show.verdict_first(found)
    plans = [
        report.model_dump() | {"verdict": asdict(verdict)}
        for report, verdict in zip(found.reports, found.verdicts, strict=True)
    ]
    return show.print_json(plans[0] if len(plans) == 1 else plans)
