"""The command `cutline calibrate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from cutline import _studies
from cutline.cli import flags, show
from shared.options import Placement, Precision


@flags.with_options(Placement, only=("engine", "device"))
def calibrate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The bundle. The result is stored in it.")],
    samples: Annotated[
        Path,
        typer.Argument(help="A folder of typical inputs, or a .npy of stacked ones. No labels are needed."),
    ],
    options: dict[str, Any],
    cuts: flags.Cuts = None,
    codecs: Annotated[
        list[str] | None, typer.Option(help="Also try these, such as q4,jpeg90, for clients that name them.")
    ] = None,
    metric: Annotated[
        Literal["top1", "labels", "pixels", "boxes", "l2"] | None,
        typer.Option(help="By default, from the bundle's task."),
    ] = None,
    max_samples: Annotated[
        int | None,
        typer.Option(min=1, help="They are held in memory. By default 1,000, or as many as take 1.5 GB."),
    ] = None,
    precision: Annotated[
        Precision,
        typer.Option(
            help="Also measure this --precision of a CUDA server. On a GPU, float16 is measured anyway."
        ),
    ] = "float32",
    every: Annotated[bool, typer.Option("--all", help="Also list every draft that was tried.")] = False,
    as_json: flags.AsJson = False,
) -> None:
    """Measure int8, bfloat16 and the lossy codecs on typical inputs, so that min_agreement can use them.

    Example:
        cutline calibrate bundles/resnet18 photos/
    """
    options |= {"metric": metric, "max_samples": max_samples, "precision": precision}
    with show.progress_of("Calibrating") as on_progress:
        found = _studies.calibrate(
            folder, samples, cuts=cuts, codecs=codecs, on_progress=on_progress, **options
        )
    if as_json and found.calibration:
        show.print_json(found.calibration.model_dump())
    else:
        show.blocks(*found.trials * every)
        show.blocks(*found.summary, style="bold")
        show.blocks(*found.details)
    for note in found.notes:
        show.err.print(note)
