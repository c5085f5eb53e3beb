"""The command `cutline evaluate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from cutline.cli import flags, show
from cutline.models.options import Loading
from shared.errors import BadInput, BadOption
from shared.options import Connection, Goal, Placement, build, names_in

_MEASURES = {
    "top1": "the share of samples with the same top class",
    "labels": "the share of samples with the same set of labels",
    "pixels": "the share of pixels with the same class",
    "boxes": "the share of sure boxes that both answers have, or a dash if there are none",
    "l2": "1 minus the relative L2 error of the output that agrees least",
}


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
            help="A bundle, unless --server is given; then a folder of inputs, class folders, a labels CSV, or CIFAR-10.",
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
    """Measure each cut's and codec's agreement with the unsplit model, and a classifier's error if there are labels.

    Example:
        cutline evaluate bundles/resnet18 photos/ --cuts input --codec jpeg90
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
        routes = evaluation.routes(names_in(cuts), codecs, level)
        count = len(evaluation.samples)
        with show.progress() as bar:
            task = bar.add_task("Evaluating", total=len(routes) * count)
            rows = list(evaluation.rows(routes, lambda: bar.advance(task)))
    if as_json:
        return show.print_json({"samples": count, "metric": evaluation.metric, "rows": rows})
    cells = [_cells(row, bool(level)) for row in rows]
    show.out.print(show.table(list(cells[0]), ([*one.values()] for one in cells), left=2))
    return show.out.print(
        f"{count:,} samples. The first row is the unsplit model. Agreement is {_MEASURES[evaluation.metric]}. "
        f"Bytes and times are {'means' if level else 'medians'} per sample."
    )


def _cells(row: dict[str, Any], has_drafts: bool) -> dict[str, str]:
    precisions = {end: (engine or "").partition("-")[2] for end, engine in row["engines"].items()}
    return {
        "cut": row["cut"],
        "codec": row["codec"] + "".join(f", {lower} {end}" for end, lower in precisions.items() if lower),
        **{f"top-{k} error": f"{row[f'top{k}_error']:.2%}" for k in (1, 5) if "top1_error" in row},
        "agreement": "-" if row["agreement"] is None else f"{row['agreement']:.2%}",
        "kB": f"{row['bytes_sent'] / 1e3:.1f}",
        "ms": f"{row['mean_ms' if has_drafts else 'p50_ms']:.1f}",
        **({"redone": f"{row['redo_share']:.0%}"} if has_drafts else {}),
    }
