from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from cutline import _studies
from cutline.cli import flags, show
from cutline.models.options import Loading, Preparing, model_path
from shared.errors import BadOption, require
from shared.options import Connection, Goal, Placement, WhatIf


@flags.with_options(
    WhatIf, Placement, Goal, Loading, Preparing, Connection, only=("slowdown", *_studies.STUDY_OPTIONS)
)
def bench(
    options: dict[str, Any],
    studied: flags.Studied = None,
    link: flags.Links = None,
    bandwidth_mbps: flags.Bandwidth = None,
    rtt_ms: flags.Rtt = None,
    downlink_mbps: flags.Downlink = None,
    trace: Annotated[
        Path | None, typer.Option(help="Replay a recorded uplink, in Mahimahi's format.")
    ] = None,
    cuts: flags.Cuts = None,
    inputs: Annotated[Path | None, typer.Option(help="Inputs to run. By default, the example.")] = None,
    repeats: flags.Repeats = None,
    server: flags.OptionalServer = None,
    model: flags.OptionalModel = None,
    source: flags.SourceSpec = None,
    trust_code: flags.TrustCode = False,
    report: Annotated[Path | None, typer.Option(help="Write the results as one .html page.")] = None,
    csv: flags.Csv = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this .png, .svg or .pdf.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Find where to cut a model, by measuring the cuts that could win over each emulated link.

    Example:
        cutline bench timm:resnet18.a1_in1k --link 3g,4g,wifi --slowdown 5 --report resnet18.html
        cutline bench --server http://gpu-box:8000 --model resnet18 --link 4g
    """
    from cutline.study.plot import plot_format

    if not (name := flags.studied_model(studied, model, server)):
        raise BadOption(
            "Name a bundle or a source, as in cutline bench timm:resnet18.a1_in1k. Or give --server and --model."
        )
    saved = {"html": report, "csv": csv, (plot_format(plot) if plot else ""): plot}
    if report:
        require("matplotlib", "plot")
    given = [trace, options["weights"], options["example"], model_path(source), model_path(name)]
    given += [inputs, *(inputs.rglob("*") if inputs else ()), *(() if server else Path(name).rglob("*"))]
    for output in saved.values():
        show.refuse_overwrite(output, *given)
    options |= {
        "bandwidth_mbps": bandwidth_mbps,
        "rtt_ms": rtt_ms,
        "downlink_mbps": downlink_mbps,
        "trace": trace,
    }
    options |= {
        "cuts": cuts,
        "inputs": inputs,
        "repeats": repeats,
        "source": source,
        "trust_code": trust_code,
    }
    with show.progress_of("Measuring") as on_progress:
        found = _studies.bench(name, server=server, link=link, on_progress=on_progress, **options)
    if as_json:
        show.print_json(
            {
                "verdicts": list(map(asdict, found.verdicts)),
                "chosen": [row for row in found if row["chosen"]],
                "rows": [row for row in found if row["measured"]],
                "not_run": [row for row in found if not row["measured"]],
                "notes": found.notes,
            }
        )
    else:
        show.verdict_first(found)
    for kind, path in saved.items():
        if path:
            found.save(path, kind)
            show.err.print(show.plain(f"Wrote {path}."))
