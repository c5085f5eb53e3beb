"""The command `infer`, which runs files and cameras through a served model."""

from __future__ import annotations

import itertools
import signal
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cutline.cli import flags, show
from cutline.models.options import Loading
from dag.tasks.scores import MIN_SCORE
from shared.errors import CutlineError, require
from shared.options import ClientOptions, Connection, Goal, Placement

if TYPE_CHECKING:
    from cutline.cli.batch import FileSplit
    from cutline.cli.report import Report
    from dag.bundle.manifest import Meaning
    from edge_client.media.wanted import Wanted
    from shared.media.preprocess import Preprocess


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
    from cutline.cli.answers import LISTED, Answers, print_audits
    from cutline.cli.batch import FileSplit
    from cutline.cli.report import Report
    from cutline.cli.targets import output_files, picture_files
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
    may_be_matrix = out is not None and out.suffix.lower() == ".npz" and is_many
    outputs = output_files(names, out) if out and not may_be_matrix else {}
    pictures = picture_files(names, draw) if draw else {}
    show.refuse_overwrite(out, options["weights"], *map(Path, names))
    if out and out.suffix.lower() == ".pt":
        require("torch", "torch")
    own = load_source(source, options)
    with open_split(
        FileSplit, server, model, own.model if own else None, ClientOptions.of(**options)
    ) as split:
        meaning = split.meaning(lambda: _own_meaning(own, Path(names[0])))
        wanted = Wanted.of(top if as_json else LISTED + 1, min_score, _listed(classes, meaning))
        wanted.indices(meaning)
        matrix = out if may_be_matrix and meaning.task == "embedding" else None
        if out and may_be_matrix and not matrix:
            outputs = output_files(names, out)
        with closing(Report(Answers(meaning, min_score, as_json), outputs, pictures, matrix)) as report:
            failures = _run(split, names, wanted, fps, report)
    print_audits(split.audited())
    if failures:
        raise typer.Exit(1)


def _listed(classes: list[str] | None, meaning: Meaning) -> list[str] | None:
    """Splits each value of --classes at its commas, unless the whole is a label, as ImageNet's "tabby, tabby cat" is."""
    parts = ([one] if one in (meaning.labels or ()) else one.split(",") for one in classes or ())
    return [name.strip() for part in parts for name in part] or None


def _run(split: FileSplit, names: list[str], wanted: Wanted, fps: float | None, report: Report) -> int:
    """Runs the files in order, and then the cameras together, since those never end. Returns how many files failed."""
    from cutline.cli.batch import OWN_FAULTS
    from cutline.files.inputs import is_video
    from edge_client.media.container import may_be_camera
    from shared.media.addresses import distinct_names, name_of

    def watch(inputs: list[str]) -> None:
        sources = dict(zip(distinct_names(list(map(_as_video, inputs))), inputs, strict=True))
        videos = {source: _as_video(name) for source, name in sources.items()}
        with closing(split.watch(videos, fps, **wanted._asdict())) as frames:
            first = [] if inputs is cameras else list(itertools.islice(frames, 1))
            if first and first[0].captured_at:  # its address looked like a file's
                cameras.extend(inputs)
            else:
                report.videos(sources, itertools.chain(first, frames))

    failures, saved_as = 0, next((file.suffix.lower() for file in report.outputs.values()), None)
    cameras = [name for name in dict.fromkeys(names) if may_be_camera(_as_video(name)) and is_video(name)]
    for are_videos, group in itertools.groupby([name for name in names if name not in cameras], is_video):
        alike = list(group)
        predictions = split.predict_files([] if are_videos else list(map(Path, alike)), wanted, saved_as)
        for name in alike:
            try:
                if are_videos:
                    watch([name])
                elif isinstance(prediction := next(predictions), CutlineError):
                    raise prediction
                else:
                    report.file(name, prediction)
            except OWN_FAULTS as error:
                failures, shown = failures + 1, name_of(name)
                place = "" if shown in str(error) else f"{shown}: "
                show.err.print(show.plain(f"error: {place}{error}"), style="red")
    if cameras:
        watch(cameras)
    return failures


def _as_video(name: str) -> str | int:
    return int(name) if name.isdecimal() else name


def _own_meaning(source: Any, sample: Path) -> tuple[Preprocess | None, Meaning]:
    """Finds the preprocessing and the task from the user's own model, for when the server has never been reached."""
    from cutline.models.preparing import example_for
    from dag.pytorch.meaning import meaning_of

    args, kwargs = example_for(source, source.preprocess, None if source.preprocess else sample, None)
    shape = (*args, *kwargs.values())[0].shape
    meaning = meaning_of(
        source.model, lambda: source.model(*args, **kwargs), shape, source.task, source.labels
    )
    return source.preprocess, meaning.model_copy(update=source.embedding)
