from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from cutline.cli import flags, show
from shared.calibration import Calibration, Trial, sure_agreement
from shared.errors import BadOption, require
from shared.options import Placement, Precision, build

if TYPE_CHECKING:
    from dag.bundle.reader import Bundle

_USUAL_BUDGET = 0.99
_MOST_SAMPLES, _MOST_SAMPLE_BYTES = 1000, 1.5e9


@flags.with_options(Placement, only=("engine", "device"))
def calibrate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The bundle. The result is stored in it.")],
    samples: Annotated[Path, typer.Argument(help="A folder of typical inputs. No labels are needed.")],
    options: dict[str, Any],
    cuts: flags.Cuts = None,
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
        typer.Option(help="Also measure the --precision of a CUDA server. Run this on such a machine."),
    ] = "float32",
    as_json: flags.AsJson = False,
) -> None:
    """Make int8 engines, and measure them and the lossy codecs, so that min_agreement can use them."""
    require("torch", "torch")
    from cutline.calibration.cuts import promising_cuts
    from cutline.calibration.trials import Calibrator
    from cutline.files.inputs import read_samples
    from dag.bundle.calls import as_example_takes, bind
    from dag.bundle.manifest import CALIBRATION
    from dag.bundle.reader import Bundle
    from dag.engines.backend import open_backend
    from dag.pytorch.devices import at_precision, torch_device
    from dag.values import to_tensor

    placement, bundle = build(Placement, **options), Bundle(folder)
    manifest = bundle.manifest
    if not bundle.kind.has_layers:
        return show.out.print(f"{bundle.name} is split by replay, so it stays lossless. Nothing was stored.")
    names = flags.cut_names(cuts, bundle.cuts[:-1]) or promising_cuts(bundle)
    chosen = list({cut.key: cut for cut in map(bundle.cut, names) if not cut.local}.values())
    backend = open_backend(bundle, placement.engine, torch_device(placement.device))
    if precision != "float32" and not backend.device.startswith("cuda"):
        raise BadOption(f"The precision {precision} needs a CUDA device. Calibrate on the server's machine.")
    example_bytes = sum(bundle.info(value).size_bytes for value in bundle.inputs)
    max_samples = max_samples or min(_MOST_SAMPLES, math.ceil(_MOST_SAMPLE_BYTES / max(example_bytes, 1)))
    inputs = [
        list(map(to_tensor, bind(manifest, *as_example_takes(manifest, *sample))))
        for sample in read_samples(samples, manifest.preprocess, max_samples)
    ]
    with show.progress() as bar, at_precision("float32", backend.device):
        task = bar.add_task(f"Calibrating {len(chosen)} cuts", total=len(inputs) * (len(chosen) + 2))
        calibration = Calibrator(backend, inputs, metric, partial(bar.advance, task), precision).run(chosen)
    show.save(bundle.folder / CALIBRATION, calibration.model_dump_json())
    if as_json:
        show.print_json(calibration.model_dump())
    else:
        _print_trials(bundle, calibration)
    return _warn_of_too_few(calibration)


def _print_trials(bundle: Bundle, calibration: Calibration) -> None:
    if calibration.metric == "none":
        return show.out.print(
            f"{bundle.name} gives boxes in a form that Cutline cannot read, so it stays lossless."
        )
    blocks = {
        layer: name for name, layer in sorted(bundle.graph.aliases.items(), key=lambda pair: -len(pair[0]))
    }

    def with_redo(trial: Trial) -> str:
        if trial.low >= _USUAL_BUDGET:
            return "none"
        enough = (c for c in trial.checks if sure_agreement([c], calibration.rows) >= _USUAL_BUDGET)
        return next((f"{check.redo_share:.0%}" for check in enough), "-")

    rows = (
        (
            t.cut,
            blocks.get(t.cut, ""),
            "lossless" if t.codec == "raw" else t.codec,
            *t.precisions,
            "" if t.codec == "raw" else f"{t.sent_bytes / 1e3:.1f}",
            f"{t.observed:.2%}",
            f"{t.agreement:.2%}",
            f"{t.low:.2%} to {t.high:.2%}",
            with_redo(t),
        )
        for t in sorted(calibration.trials, key=lambda trial: len(bundle.cut(trial.cut).device))
    )
    headers = (
        "cut",
        "end of",
        "codec",
        "device",
        "server",
        "kB",
        "counted",
        "expected",
        "95% interval",
        "redone",
    )
    show.out.print(show.table(headers, rows, left=5))
    return show.out.print(
        f"Agreement ({calibration.metric}) with the unsplit model on {calibration.samples} samples, with no redo. "
        f"The last column is the share of calls that are redone at min_agreement={_USUAL_BUDGET}; "
        "a dash means that the row cannot reach it."
    )


def _warn_of_too_few(calibration: Calibration) -> None:
    from cutline.calibration.agreement import most_certifiable

    ceiling = most_certifiable(calibration.samples)
    if calibration.metric != "none" and ceiling < _USUAL_BUDGET:
        limit = (
            f"show more than {ceiling:.1%} agreement"
            if calibration.metric in ("top1", "labels", "boxes")
            else "be sure of the intervals"
        )
        needed = math.ceil(1 / (1 - _USUAL_BUDGET))
        show.err.print(
            f"{calibration.samples} samples are too few to {limit}. "
            f"For {_USUAL_BUDGET:.0%}, give at least {needed}, and better several hundred."
        )
