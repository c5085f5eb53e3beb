from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from cutline.cli import flags, show
from cutline.models.options import Loading
from shared.errors import BadInput, BadOption
from shared.options import Connection, Goal, Placement, build, names_in


@flags.with_options(
    Placement,
    Goal,
    Connection,
    Loading,
    only=(*Loading.model_fields, "min_agreement", "engine", "device", "edge", "token", "ca_file"),
)
def evaluate(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="[DIR] DATA",
            help="A bundle, unless --server is given; then class folders, a labels CSV, or CIFAR-10.",
        ),
    ],
    options: dict[str, Any],
    server: flags.OptionalServer = None,
    model: flags.OptionalModel = None,
    cuts: flags.Cuts = None,
    codec: Annotated[
        list[str] | None,
        typer.Option(help=f"{Placement.model_fields['codec'].description} Repeat it for several."),
    ] = None,
    source: flags.SourceSpec = None,
    as_json: flags.AsJson = False,
) -> None:
    """Measure error and agreement on labelled data: the unsplit model beside each cut and codec.

    Example:
        cutline evaluate bundles/resnet18 photos/labels.csv --cuts input --codec jpeg90
    """
    *folders, data = paths
    if len(folders) != (0 if server else 1) or bool(server) != bool(model):
        raise BadOption("Name a bundle folder and the data, or the data with both --server and --model.")
    from cutline.files.inputs import refuse_address

    refuse_address(data)
    if not data.exists():
        raise BadInput(f"There is no dataset {data}. Check the path.")
    codecs = [
        build(Placement, codec=name.strip()).codec for entry in codec or ["auto"] for name in entry.split(",")
    ]
    level = build(Goal, **options).min_agreement

    from cutline.accuracy.evaluation import Evaluation
    from cutline.study.pair import paired
    from dag.bundle.reader import Bundle

    name = model or str(Bundle(folders[0]).folder)
    with paired(name, server, options | {"source": source}) as device:
        evaluation = Evaluation(device, data)
        routes = evaluation.routes(
            evaluation.cuts if names_in(cuts) == ["all"] else names_in(cuts), codecs, level
        )
        count = len(evaluation.samples)
        with show.progress() as bar:
            task = bar.add_task("Evaluating", total=len(routes) * count)
            rows = list(evaluation.rows(routes, lambda: bar.advance(task)))
    if as_json:
        return show.print_json({"samples": count, "rows": rows})
    lines = (
        [
            row["cut"],
            row["codec"]
            + "".join(f", int8 {end}" for end, name in row["engines"].items() if name == "onnx-int8"),
        ]
        + [f"{row[key]:.2%}" for key in ("top1_error", "top5_error", "agreement")]
        + [f"{row['bytes_sent'] / 1e3:.1f}", f"{row['mean_ms' if level else 'p50_ms']:.1f}"]
        + [f"{row['redo_share']:.0%}"] * bool(level)
        for row in rows
    )
    headers = (
        "cut",
        "codec",
        "top-1 error",
        "top-5 error",
        "agreement",
        "kB",
        "ms",
        *["redone"] * bool(level),
    )
    show.out.print(show.table(headers, lines, left=2))
    return show.out.print(
        f"{count:,} samples. The first row is the unsplit model. "
        f"Bytes and times are {'means' if level else 'medians'} per sample."
    )
