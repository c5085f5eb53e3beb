"""Calibrates a bundle, and reports which drafts are then worth using."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from cutline.calibration.agreement import Metric, most_certifiable
from cutline.calibration.cuts import promising_cuts
from cutline.calibration.fits import remove_unused
from cutline.calibration.samples import samples_from
from cutline.calibration.trials import Calibrator
from cutline.files.outputs import save
from cutline.study.result import Progress, Record, Study, Table, figure
from dag.bundle.manifest import CALIBRATION
from dag.bundle.reader import Bundle
from dag.engines.backend import Backend
from dag.engines.choice import server_backend, tensor_device
from dag.graph.cuts import block_names
from dag.planning.costs import bundle_costs
from dag.planning.planner import Planner
from dag.planning.report import in_words
from dag.planning.timing import Conditions, plan_times, redo_shares
from dag.profiling.layers import layer_costs
from dag.pytorch.devices import at_precision, torch_device
from edge_client.api import open_folder
from shared.calibration import Calibration, Trial, sure_agreement
from shared.codecs import codec_named
from shared.errors import BadOption, suggest
from shared.options import LINKS, ClientOptions, Goal, Placement, Precision, build, names_in

_LEVEL = 0.99  # the min_agreement that the summary is for
_MOST_SAMPLES, _MOST_SAMPLE_BYTES = 1000, 1.5e9
_SLOWDOWNS, _LINKS = (1, 5), ("3g", "4g", "wifi")


@dataclass(frozen=True)
class Draft:
    """The plan that min_agreement=0.99 is predicted to choose, with this machine as the server."""

    link: str
    slowdown: float  # of the device, against this machine
    plan: str
    redo_share: float
    time_ms: float
    exact_ms: float  # of the best exact plan
    gain: float


@dataclass(repr=False)
class Calibrated(Study):
    """What `cutline.calibrate` returns: a row for each trial, and in `verdicts` the drafts that will be used."""

    verdicts: list[Draft] = field(default_factory=list)
    trials: list[str | Table] = field(default_factory=list)  # the full table
    calibration: Calibration | None = None


def calibrate(folder: Path, samples: Any, options: Mapping[str, Any], on_progress: Progress) -> Calibrated:
    """Calibrates the bundle in `folder`, and stores the result there. `options` are those of `cutline.calibrate`."""
    placement, bundle = build(Placement, **options), Bundle(folder)
    metric, precision, at_most = options["metric"], options["precision"], options["max_samples"]
    for name, value, known in (
        ("metric", metric or "l2", get_args(Metric)),
        ("precision", precision, get_args(Precision)),
    ):
        if value not in known:
            raise BadOption(f"Unknown {name} {value!r}. {suggest(str(value), known)}")
    if at_most is not None and at_most < 1:
        raise BadOption(f"max_samples must be 1 or more, not {at_most}.")
    also = list(filter(None, map(codec_named, names_in(options["codecs"]))))
    if not bundle.kind.has_layers:
        return Calibrated(
            [], [f"{bundle.name} is split by replay, so it stays lossless. Nothing was stored."], []
        )
    named = names_in(options["cuts"])
    names = bundle.cuts if named == ["all"] else named or promising_cuts(bundle)
    cuts = list({cut.key: cut for cut in map(bundle.cut, names) if not cut.local}.values())
    device = torch_device(tensor_device(placement.engine, placement.device))
    backend = server_backend(bundle, placement.engine, placement.device, device)
    if precision != "float32" and not backend.device.startswith("cuda"):
        raise BadOption(f"The precision {precision} needs a CUDA device. Calibrate on the server's machine.")
    example_bytes = sum(bundle.info(value).size_bytes for value in bundle.inputs)
    inputs = samples_from(
        bundle, samples, at_most or min(_MOST_SAMPLES, math.ceil(_MOST_SAMPLE_BYTES / max(example_bytes, 1)))
    )
    done = 0

    def tick(steps: int) -> None:
        nonlocal done
        done += steps
        on_progress(done, len(inputs) * (len(cuts) + 2))

    with at_precision("float32", device):
        calibrator = Calibrator(backend, inputs, metric, tick, precision, also)
        found = calibrator.run(cuts)
    save(bundle.folder / CALIBRATION, found.model_dump_json())
    remove_unused(bundle, found)
    if found.metric == "none":
        summary = f"{bundle.name} gives boxes in a form that Cutline cannot read, so it stays lossless."
        return Calibrated([], [summary], [], calibration=found)
    unfitted = f"The codec fitted was left out, and the others were tried. {calibrator.fitter.obstacle}"
    rows, drafts = _rows(bundle, found), _drafts(backend, found, placement, precision)
    details: list[str | Table] = [_drafts_table(drafts)] if drafts else []
    return Calibrated(
        rows,
        _summary(bundle, found, drafts),
        details,
        [unfitted] * (not found.fits) + _too_few(found),
        drafts,
        _trials_table(found, rows),
        found,
    )


def _drafts(backend: Backend, found: Calibration, placement: Placement, served_at: str) -> list[Draft]:
    """Profiles this machine, and returns the draft that the planner picks for each usual link and slowdown."""
    bundle, level = Bundle(backend.bundle.folder), Goal(min_agreement=_LEVEL)
    if not any(trial.low >= _LEVEL or _redone(trial, found) is not None for trial in found.trials):
        return []
    device = open_folder(
        bundle.folder, None, ClientOptions.of(**dict(placement), min_agreement=_LEVEL, edge="local")
    )
    device.check_precisions()
    profile, names, drafts = device.measure(), block_names(bundle.graph), []
    server = profile.model_copy(deep=True)
    if served_at not in (profile.precision, *profile.precisions):
        layers = layer_costs(backend, bundle.cut("output"), precision=served_at)
        server.precisions[served_at] = {layer.name: layer.time_ms for layer in layers}
    costs = bundle_costs(bundle, profile, server, found)
    exact, drafting = Planner(costs, Goal()), Planner(costs, level)
    for slowdown in _SLOWDOWNS:
        for link in _LINKS:
            now = Conditions(LINKS[link], 0, slowdown)
            plan = drafting.best(now)
            time_ms, exact_ms = (plan_times(one, now).total_ms for one in (plan, exact.best(now)))
            if plan.first.trial:
                words, redone = in_words(plan.first.summary(), names), redo_shares(plan, now)[1]
                drafts.append(Draft(link, slowdown, words, redone, time_ms, exact_ms, exact_ms / time_ms))
    return drafts


def _summary(bundle: Bundle, found: Calibration, drafts: list[Draft]) -> list[str]:
    start = f"Calibrated {bundle.name} on {found.samples:,} samples. At min_agreement={_LEVEL},"
    if not drafts:
        return [
            f"{start} no draft beats the exact plans on {', '.join(_LINKS)}, so answers there stay exact."
        ]
    gains = sorted(draft.gain for draft in drafts)
    span = " to ".join(dict.fromkeys(f"{gain:.1f}\u00d7" for gain in (gains[0], gains[-1])))
    return [
        f"{start} drafts are predicted to be {span} as fast as exact answers, with this machine as the server."
    ]


def _drafts_table(drafts: list[Draft]) -> Table:
    lines = [
        [
            "this machine" if draft.slowdown == 1 else f"{draft.slowdown:g}\u00d7 slower",
            draft.link,
            draft.plan,
            f"{draft.redo_share:.0%}",
            figure(draft.time_ms),
            figure(draft.exact_ms),
            f"{draft.gain:.2f}\u00d7",
        ]
        for draft in drafts
    ]
    return Table(("device", "link", "draft", "redone", "ms", "exact ms", "gain"), lines, left=3)


def _redone(trial: Trial, found: Calibration) -> float | None:
    """Returns the share of calls that are redone at the summary's level, or None if the trial cannot reach it."""
    enough = (check.redo_share for check in trial.checks if sure_agreement([check], found.rows) >= _LEVEL)
    return 0 if trial.low >= _LEVEL else next(enough, None)


def _rows(bundle: Bundle, found: Calibration) -> list[Record]:
    blocks = block_names(bundle.graph)
    return [
        {
            "cut": trial.cut,
            "end_of": blocks.get(trial.cut, trial.cut),
            "codec": trial.codec,
            "device_precision": trial.precisions.device,
            "server_precision": trial.precisions.server,
            "bytes_sent": None if trial.codec == "raw" else trial.sent_bytes,
            **trial.model_dump(include={"observed", "agreement", "low", "high"}),
            "redo_share": _redone(trial, found),
        }
        for trial in sorted(found.trials, key=lambda trial: len(bundle.cut(trial.cut).device))
    ]


def _trials_table(found: Calibration, rows: list[Record]) -> list[str | Table]:
    lines = [
        [
            row["end_of"],
            "lossless" if row["codec"] == "raw" else row["codec"],
            row["device_precision"],
            row["server_precision"],
            figure(row["bytes_sent"] and row["bytes_sent"] / 1e3),
            f"{row['observed']:.2%}",
            f"{row['agreement']:.2%}",
            f"{row['low']:.2%} to {row['high']:.2%}",
            "-" if row["redo_share"] is None else f"{row['redo_share']:.0%}",
        ]
        for row in rows
    ]
    headers = ("cut", "codec", "device", "server", "kB", "counted", "expected", "95% interval", "redone")
    return [
        Table(headers, lines, left=4),
        f"Agreement ({found.metric}) with the unsplit model, with no redo. The last column is the share of calls that "
        f"are redone at min_agreement={_LEVEL}; a dash means that the row cannot reach it.",
    ]


def _too_few(found: Calibration) -> list[str]:
    ceiling = most_certifiable(found.samples)
    is_counted = found.metric in ("top1", "labels", "boxes")
    limit = f"show more than {ceiling:.1%} agreement" if is_counted else "be sure of the intervals"
    advice = f"For {_LEVEL:.0%}, give at least {math.ceil(1 / (1 - _LEVEL))}, and better several hundred."
    return [f"{found.samples} samples are too few to {limit}. {advice}"] * (ceiling < _LEVEL)
