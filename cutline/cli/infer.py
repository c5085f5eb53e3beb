from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cutline.cli import flags, show
from dag.scores import MIN_SCORE
from shared.errors import (
    BadOption,
    CutlineError,
    require,
)
from shared.options import ClientOptions, Connection, Goal, Placement

if TYPE_CHECKING:
    from dag.bundle.manifest import Meaning


@flags.with_options(Placement, Goal, Connection)
def infer(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Photos, .npy or .npz files, or folders of them.")
    ],
    server: flags.Server,
    model: flags.Model,
    options: dict[str, Any],
    source: flags.SourceSpec = None,
    weights: flags.Weights = None,
    num_classes: flags.NumClasses = None,
    random_weights: flags.RandomWeights = False,
    top: Annotated[int, typer.Option(min=1, help="How many classes to list with --json.")] = 5,
    out: Annotated[
        Path | None, typer.Option(help="Save the output: a .npy, .npz or .pt file, or a folder.")
    ] = None,
    min_score: Annotated[
        float, typer.Option(min=0, max=1, help="Leave out boxes, and further labels, below this.")
    ] = MIN_SCORE,
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save each photo here, with its boxes or masks.")
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Run files through a served model. Several files overlap on the device, the link and the server."""
    from cutline.cli.answers import Answers
    from cutline.cli.batch import OWN_FAULTS, FileSplit
    from cutline.files.inputs import expand
    from cutline.files.outputs import save_output
    from edge_client.api import open_split

    paths = expand(files)
    targets = _targets(paths, out)
    if draw and any(path.resolve().parent == draw.resolve() for path in paths):
        raise BadOption(f"{draw} holds the photos themselves. Choose another folder for --draw.")
    pictures = _files_in(draw, paths, ".jpg", "--draw") if draw else {}
    show.refuse_overwrite(out, weights)
    if saves_tensors := bool(out and out.suffix.lower() == ".pt"):
        require("torch", "torch")
    own = flags.own_model(source, weights, num_classes, random_weights)
    failures = 0
    with open_split(
        FileSplit, server, model, own.model if own else None, ClientOptions.of(**options)
    ) as split:
        described = split.bundle.manifest if split.bundle else own
        assert described is not None
        meaning = split.bundle.manifest.meaning if split.bundle else _own_meaning(own, paths[0])
        answers = Answers(described.preprocess, meaning, top, min_score, as_json)

        results = split.run_files(paths, described.preprocess, saves_tensors)
        for path, result in zip(paths, results, strict=True):
            try:
                if isinstance(result, CutlineError):
                    raise result
                saved = {key: files[path] for key, files in (("out", targets), ("drawn", pictures)) if files}
                if targets:
                    save_output(result.output, targets[path])
                if pictures:
                    answers.draw(path, result.output, pictures[path])
                answers.print(path, result, saved)
            except OWN_FAULTS as error:
                failures += 1
                message = f"error: {error}" if str(path) in str(error) else f"error: {path}: {error}"
                show.err.print(show.plain(message), style="red")
    if failures:
        raise typer.Exit(1)


def _own_meaning(source: Any, sample: Path) -> Meaning:
    """For as long as the server, which has the bundle, has never been reached."""
    from cutline.models.example import example_for
    from dag.pytorch.meaning import meaning_of

    args, kwargs = example_for(source, source.preprocess, None if source.preprocess else sample, None)
    shape = (*args, *kwargs.values())[0].shape
    return meaning_of(source.model, lambda: source.model(*args, **kwargs), shape, source.task, source.labels)


def _targets(paths: list[Path], out: Path | None) -> dict[Path, Path]:
    from cutline.files.outputs import SUFFIXES

    if out is None:
        return {}
    if out.suffix.lower() in SUFFIXES:
        if len(paths) > 1:
            raise BadOption(f"There are {len(paths)} inputs, so --out must be a folder, not {out}.")
        show.refuse_overwrite(out, *paths)
        return {paths[0]: out}
    if out.is_file() or (out.suffix and not out.is_dir()):
        raise BadOption(
            f"--out takes a folder, or a file that ends in {', '.join(SUFFIXES)}; {out} is neither."
        )
    return _files_in(out, paths, ".npz", "--out")


def _files_in(folder: Path, paths: list[Path], suffix: str, flag: str) -> dict[Path, Path]:
    targets: dict[Path, Path] = {}
    inputs, taken = {path.resolve() for path in paths}, set()
    for number, path in enumerate(paths):
        stem = path.stem if path.stem.lower() not in taken else f"{path.stem}-{number}"
        taken.add(stem.lower())
        targets[path] = folder / f"{stem}{suffix}"
        if targets[path].resolve() in inputs:
            raise BadOption(f"{targets[path]} is an input, so it is not overwritten. Choose another {flag}.")
    return targets
