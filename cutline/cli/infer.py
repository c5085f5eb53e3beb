from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cutline.cli import flags, show
from shared.errors import (
    BadInput,
    BadOption,
    CutlineError,
    LayerFailed,
    MissingExtra,
    ReplayDiverged,
    TooLarge,
    require,
)
from shared.options import ClientOptions, Connection, Goal, Placement

if TYPE_CHECKING:
    from dag.bundle.calls import Arguments
    from edge_client.call import Result

_OWN_FAULTS = (
    BadInput,
    LayerFailed,
    TooLarge,
    ReplayDiverged,
    MissingExtra,
)  # they spoil one file, not the run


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
    as_json: flags.AsJson = False,
) -> None:
    """Run files through a served model. Several files overlap on the device, the link and the server."""
    from cutline.files.inputs import expand, read_input
    from cutline.files.outputs import save_output
    from dag.values import map_leaves, to_tensor
    from edge_client.api import open_client

    paths = expand(files)
    targets = _targets(paths, out)
    show.refuse_overwrite(out, weights)
    if saves_tensors := bool(out and out.suffix.lower() == ".pt"):
        require("torch", "torch")
    own = flags.own_model(source, weights, num_classes, random_weights)
    failures = 0
    with closing(
        open_client(server, model, own.model if own else None, ClientOptions.of(**options))
    ) as client:
        described = client.bundle.manifest if client.bundle else own
        assert described is not None

        def frames() -> Iterator[Arguments | CutlineError]:
            for path in paths:
                try:
                    arguments = client.as_taken(read_input(path, described.preprocess))
                    yield map_leaves(to_tensor, arguments) if saves_tensors else arguments
                except BadInput as error:
                    yield error

        def run(frame: Arguments | CutlineError, *slot: Any) -> Result | CutlineError:
            try:
                return frame if isinstance(frame, CutlineError) else client.run(frame, *slot)
            except _OWN_FAULTS as error:
                return error

        results = client.stream(frames(), run) if len(paths) > 1 else map(run, frames())
        for path, result in zip(paths, results, strict=True):
            if isinstance(result, CutlineError):
                failures += 1
                show.err.print(
                    show.plain(
                        f"error: {result}" if str(path) in str(result) else f"error: {path}: {result}"
                    ),
                    style="red",
                )
                continue
            if targets:
                save_output(result.output, targets[path])
            _report(path, result, described.labels, top, targets.get(path), as_json)
    if failures:
        raise typer.Exit(1)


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
    targets: dict[Path, Path] = {}
    inputs, taken = {path.resolve() for path in paths}, set()
    for number, path in enumerate(paths):
        stem = path.stem if path.stem.lower() not in taken else f"{path.stem}-{number}"
        taken.add(stem.lower())
        targets[path] = out / f"{stem}.npz"
        if targets[path].resolve() in inputs:
            raise BadOption(f"{targets[path]} is an input, so it is not overwritten. Choose another --out.")
    return targets


def _report(
    path: Path, result: Result, labels: list[str] | None, count: int, saved: Path | None, as_json: bool
) -> None:
    from dag.answers import describe_answer
    from dag.graph.structure import tensors_in

    described = describe_answer(result.output, labels, count)
    if as_json:
        line = {
            "file": str(path),
            **described,
            "cut": result.cut,
            "codec": result.codec,
            "bytes_sent": result.bytes_sent,
        }
        line |= {"ran_locally": result.ran_locally, "latency_ms": round(result.timings["total"], 3)}
        line |= {"redone": result.redone, "version": result.version}
        show.print_json(
            line
            | ({"out": str(saved)} if saved else {})
            | ({"fallback": result.fallback} if result.fallback else {})
        )
        return
    if best := described["top"]:
        answer = f"{best[0]['label']} ({best[0]['score']:.1%})"
    else:
        shapes = ", ".join(
            str(tuple(tensor.shape)) for tensor in list(tensors_in(result.output, arrays=True))[:4]
        )
        answer = f"output {shapes}, " + (f"saved as {saved}" if saved else "not saved (use --out)")
    route = (
        "on the device"
        if result.ran_locally
        else f"cut {result.cut}, {result.codec}, {result.bytes_sent / 1000:.1f} kB"
    )
    why = " as the server gave no answer" if result.fallback else ""
    why += ", redone" * result.redone
    show.out.print(show.plain(f"{path}: {answer}  [{route}{why}, {result.timings['total']:.0f} ms]"))
