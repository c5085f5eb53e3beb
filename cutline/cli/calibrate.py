from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from cutline.cli import flags, show
from shared.errors import BadOption
from shared.messages import Calibration
from shared.options import Placement, build

if TYPE_CHECKING:
    from dag.bundle.reader import Bundle

_USUAL_BUDGET = 0.99


@flags.with_options(Placement, only=("engine", "device"))
def calibrate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The bundle. The result is stored in it.")],
    samples: Annotated[Path, typer.Argument(help="A folder of typical inputs. No labels are needed.")],
    options: dict[str, Any],
    cuts: flags.Cuts = None,
    metric: Annotated[
        Literal["top1", "pixels", "l2"] | None, typer.Option(help="By default, from the output's shape.")
    ] = None,
    max_samples: Annotated[int, typer.Option(min=1, help="They are held in memory.")] = 1000,
    as_json: flags.AsJson = False,
) -> None:
    """Measure the size and the agreement of lossy codecs, so that min_agreement can use them."""
    from cutline.calibration.trials import Calibrator, promising_cuts
    from cutline.files.inputs import read_samples
    from dag.bundle.calls import bind
    from dag.bundle.manifest import CALIBRATION
    from dag.bundle.reader import Bundle
    from dag.engines.select import Engine
    from dag.pytorch.calls import as_example_takes
    from dag.pytorch.devices import pick_device

    placement, bundle = build(Placement, **options), Bundle(folder)
    manifest = bundle.manifest
    if not bundle.kind.has_layers:
        return show.out.print(
            f"{bundle.name} is split by replay, as detectors are, so it stays lossless. Nothing was stored."
        )
    names = flags.cut_names(cuts, bundle.cuts[:-1]) or promising_cuts(bundle)
    chosen = list({cut.key: cut for cut in map(bundle.cut, names)}.values())
    if any(cut.local for cut in chosen):
        raise BadOption("A cut that runs everything on the device sends nothing, so it cannot be calibrated.")
    engine = Engine(bundle, placement.engine, pick_device(placement.device))
    inputs = [
        bind(manifest, *as_example_takes(manifest, *sample))
        for sample in read_samples(samples, manifest.preprocess, max_samples)
    ]
    with show.progress() as bar:
        task = bar.add_task(f"Calibrating {len(chosen)} cuts", total=len(inputs) * (len(chosen) + 1))
        calibration = Calibrator(engine, inputs, metric, lambda steps: bar.advance(task, steps)).run(chosen)
    show.save(bundle.folder / CALIBRATION, calibration.model_dump_json(indent=1))
    if as_json:
        show.print_json(calibration.model_dump())
    else:
        _print_trials(bundle, calibration)
    return _warn_of_too_few(calibration)


def _print_trials(bundle: Bundle, calibration: Calibration) -> None:
    if calibration.metric == "none":
        return show.out.print(f"{bundle.name} is a detector, so it stays lossless.")
    blocks = {
        layer: name for name, layer in sorted(bundle.graph.aliases.items(), key=lambda pair: -len(pair[0]))
    }
    rows = (
        (
            t.cut,
            blocks.get(t.cut, ""),
            t.codec,
            f"{t.sent_bytes / 1e3:.1f}",
            f"{t.observed:.2%}",
            f"{t.agreement:.2%}",
            f"{t.low:.2%} to {t.high:.2%}",
        )
        for t in calibration.trials
    )
    show.out.print(
        show.table(("cut", "end of", "codec", "kB", "counted", "expected", "90% interval"), rows, left=3)
    )
    return show.out.print(
        f"Agreement ({calibration.metric}) with the unsplit model on {calibration.samples} samples. "
        "A codec is used only where the interval's lower end meets min_agreement."
    )


def _warn_of_too_few(calibration: Calibration) -> None:
    from cutline.calibration.agreement import most_certifiable

    ceiling = most_certifiable(calibration.samples)
    if calibration.metric != "none" and ceiling < _USUAL_BUDGET:
        limit = (
            f"show more than {ceiling:.1%} agreement"
            if calibration.metric == "top1"
            else "be sure of the intervals"
        )
        needed = math.ceil(1 / (1 - _USUAL_BUDGET))
        show.err.print(
            f"{calibration.samples} samples are too few to {limit}. "
            f"For {_USUAL_BUDGET:.0%}, give at least {needed}, and better several hundred."
        )
