"""The commands `plan` and `bench`, which take the same question and save the same files."""

from __future__ import annotations

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cutline import _studies
from cutline.cli import flags, show
from cutline.models.options import Loading, Preparing, model_path
from shared.errors import BadOption, require
from shared.options import Connection, Goal, Placement, WhatIf

if TYPE_CHECKING:
    from cutline.study.answer import Answer

_GROUPS = WhatIf, Placement, Goal, Loading, Preparing, Connection
_OPTIONS = *WhatIf.model_fields, *_studies.STUDY_OPTIONS
_SCREEN_ROWS = 100  # after more rows than this, the verdict is printed again


@flags.with_options(*_GROUPS, only=("cut", *_OPTIONS))
def plan(
    options: dict[str, Any],
    studied: flags.Studied = None,
    link: flags.Links = None,
    bandwidth_mbps: flags.Bandwidth = None,
    rtt_ms: flags.Rtt = None,
    downlink_mbps: flags.Downlink = None,
    cuts: flags.Cuts = None,
    server: flags.OptionalServer = None,
    model: flags.OptionalModel = None,
    source: flags.SourceSpec = None,
    trust_code: flags.TrustCode = False,
    dag: Annotated[Path | None, typer.Option(help="Plan from this DAG file and cost tables.")] = None,
    costs: Annotated[Path | None, typer.Option(help="pytorchtool's cost table.")] = None,
    device_costs: Annotated[Path | None, typer.Option(help="The device's cutline profile --csv.")] = None,
    server_costs: Annotated[Path | None, typer.Option(help="The server's cutline profile --csv.")] = None,
    report: flags.Report = None,
    csv: flags.Csv = None,
    plot: flags.Plot = None,
    as_json: flags.AsJson = False,
) -> None:
    """Predict the best cut and codec for each link.

    Example:
        cutline plan timm:resnet18.a1_in1k --link 3g,wifi --slowdown 5 --server-speedup 10 --cuts all --csv cuts.csv
        cutline plan --server http://gpu-box:8000 --model resnet18 --bandwidth-mbps 8 --rtt-ms 30
    """
    asked, files = _parsed(locals())
    found = _studies.plan(**asked)
    plans = [
        reply.model_dump() | {"verdict": asdict(verdict)}
        for reply, verdict in zip(found.reports, found.verdicts, strict=True)
    ]
    _finish(found, files, as_json and (plans[0] if len(plans) == 1 else plans))


@flags.with_options(*_GROUPS, only=_OPTIONS)
def bench(
    options: dict[str, Any],
    studied: flags.Studied = None,
    link: flags.Links = None,
    bandwidth_mbps: flags.Bandwidth = None,
    rtt_ms: flags.Rtt = None,
    downlink_mbps: flags.Downlink = None,
    trace: Annotated[
        Path | None, typer.Option(help="Replay an uplink's trace, in Mahimahi's format.")
    ] = None,
    cuts: flags.Cuts = None,
    inputs: Annotated[Path | None, typer.Option(help="Inputs to run. By default, the example.")] = None,
    repeats: flags.Repeats = None,
    server: flags.OptionalServer = None,
    model: flags.OptionalModel = None,
    source: flags.SourceSpec = None,
    trust_code: flags.TrustCode = False,
    report: flags.Report = None,
    csv: flags.Csv = None,
    plot: flags.Plot = None,
    as_json: flags.AsJson = False,
) -> None:
    """Find where to cut a model, by measuring the cuts that could win over each emulated link.

    Example:
        cutline bench timm:resnet18.a1_in1k --link 3g,4g,wifi --slowdown 5 --report resnet18.html
        cutline bench --server http://gpu-box:8000 --model resnet18 --link 4g
    """
    asked, files = _parsed(locals())
    if not asked["model"]:
        raise BadOption(
            "Name a bundle or a source, as in cutline bench timm:resnet18.a1_in1k. Or give --server and --model."
        )
    with show.progress_of("Measuring") as on_progress:
        found = _studies.bench(**asked, on_progress=on_progress)
    printed = {
        "verdicts": list(map(asdict, found.verdicts)),
        "chosen": [row for row in found if row["chosen"]],
        "rows": [row for row in found if row["measured"]],
        "not_run": [row for row in found if not row["measured"]],
        "notes": found.notes,
    }
    _finish(found, files, as_json and printed)


def _parsed(arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Path]]:
    """Returns a command's arguments as the study's keywords, and its files by kind, once they are known to be writable."""
    from cutline.study.plot import plot_format

    asked = arguments | arguments["options"]
    del asked["options"], asked["as_json"]
    name = asked["model"] = flags.studied_model(asked.pop("studied"), asked["model"], asked["server"])
    files = {"html": asked.pop("report"), "csv": asked.pop("csv")}
    if plot := asked.pop("plot"):
        files[plot_format(plot)] = plot
    if files["html"]:
        require("matplotlib", "plot")
    folder = Path(name) if name and not asked["server"] else None
    given = (*asked.values(), folder, model_path(asked["source"]), model_path(name))
    paths = [path for path in files.values() if path]
    for path in paths:
        for read in (one for one in given if isinstance(one, Path)):
            show.refuse_overwrite(path, read, *read.rglob("*"))
        _refuse_unwritable(path)
        if sum(other.resolve() == path.resolve() for other in paths) > 1:
            raise BadOption(f"{path} is named for two outputs. Give each its own file.")
    return asked, {kind: path for kind, path in files.items() if path}


def _refuse_unwritable(path: Path) -> None:
    """Raises now for a file that could not be written after the run. A pipe is taken as it is."""
    if path.is_dir():
        raise BadOption(f"{path} is a folder. Name a file in it.")
    above = next(one for one in path.resolve().parents if one.exists())
    if (path.is_file() or not path.exists()) and not (above.is_dir() and os.access(above, os.W_OK)):
        raise BadOption(f"{above} is no folder that you may write in. Choose another place for {path.name}.")


def _finish(found: Answer, files: dict[str, Path], as_json: object) -> None:
    """Prints the JSON if there is any, or else the verdict and the tables. It writes the files even if printing fails."""
    try:
        if as_json:
            show.print_json(as_json)
        else:
            show.verdict_first(found)
            show.blocks(*["", *found.summary] * (len(found) > _SCREEN_ROWS), style="bold")
    finally:
        for kind, path in files.items():
            found.save(path, kind)
            show.err.print(show.plain(f"Wrote {path}."))
