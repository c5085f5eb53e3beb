"""The command `infer`, which runs files and cameras through a served model."""

from __future__ import annotations

import signal
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from cutline.cli import flags, show
from cutline.models.options import Loading
from dag.bundle.manifest import Meaning
from dag.tasks.scores import MIN_SCORE
from shared.errors import require
from shared.options import ClientOptions, Connection, Goal, Placement


@flags.with_options(Placement, Goal, Connection, Loading)
def infer(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            envvar="CUTLINE_INPUT",
            help="Photos, videos, .npy or .npz files, or folders of them. Cameras run side by side, after those.",
        ),
    ],
    server: Annotated[
        list[str], typer.Option(metavar="URL", help="The server's address. Repeat it for several.")
    ],
    model: flags.Model,
    options: dict[str, Any],
    source: flags.SourceSpec = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to list with --json.")] = 5,
    fps: Annotated[
        float | None, typer.Option(help="Run at most this many of a video's frames a second.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="Save the output: a .npy, .npz or .pt file, or a folder. Embeddings go into one .npz."
        ),
    ] = None,
    min_score: Annotated[
        float, typer.Option(min=0, max=1, help="Leave out boxes, and further labels, below this.")
    ] = MIN_SCORE,
    classes: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="List only these classes, by name or index, such as person,car."),
    ] = None,
    draw: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save each photo or video here, with its boxes or masks."),
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Run photos, arrays, videos or cameras through a served model.

    Example:
        cutline infer cat.jpg --server http://127.0.0.1:8000 --model resnet18
        cutline infer clip.mp4 --server http://127.0.0.1:8000 --model detr --fps 5 --draw drawn/
        cutline infer rtsp://door/live rtsp://till/live --server http://127.0.0.1:8000 --model detr --classes person
    """
    from cutline.cli.batch import FileSplit, run_inputs
    from cutline.cli.report import LISTED, Report, output_files, picture_files
    from cutline.files.inputs import expand, is_video
    from cutline.study.pair import load_source
    from edge_client.api import open_split
    from edge_client.media.wanted import Wanted

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped service says goodbye
    names = [
        str(one)
        for given in files
        for one in ([given] if is_video(given) else expand([Path(given)], videos=True))
    ]
    is_many = names != [str(Path(files[0]))] or is_video(files[0])
    matrix = out if is_many and out and out.suffix.lower() == ".npz" else None
    outputs = output_files(names, out) if out and not matrix else {}
    pictures = picture_files(names, draw) if draw else {}
    show.refuse_overwrite(out, options["weights"], *map(Path, names))
    if out and out.suffix.lower() == ".pt":
        require("torch", "torch")
    own = load_source(source, options)
    with open_split(
        FileSplit, server, model, own.model if own else None, ClientOptions.of(**options)
    ) as split:
        meaning = split.meaning(own, Path(names[0]))
        wanted = Wanted.of(top if as_json else LISTED + 1, min_score, _listed(classes, meaning))
        wanted.indices(meaning)
        if matrix and meaning.task != "embedding":  # only vectors share one file
            outputs, matrix = output_files(names, matrix), None
        with closing(Report(meaning, min_score, as_json, outputs, pictures, matrix)) as report:
            failures = run_inputs(split, names, wanted, fps, report)
    audited = split.audited()
    if audited and (audited.audits or not audited.why_no_drafts):
        show.err.print(f"Audited agreement: {audited.summary}.")
    if failures:
        raise typer.Exit(1)


def _listed(classes: list[str] | None, meaning: Meaning) -> list[str] | None:
    """Splits each value of --classes at its commas, unless the whole is a label, as ImageNet's "tabby, tabby cat" is."""
    parts = ([one] if one in (meaning.labels or ()) else one.split(",") for one in classes or ())
    return [name.strip() for part in parts for name in part] or None
