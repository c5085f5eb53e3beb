"""The public functions that find out where to cut a model. Each imports what it needs only when it is called."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cutline._api import StrPath, refuse_unknown
from cutline.models.options import Loading, Preparing
from shared.errors import BadOption, require
from shared.options import Goal, Precision

if TYPE_CHECKING:
    from cutline.calibration.calibrate import Calibrated
    from cutline.study.bench import Measurements
    from cutline.study.plan import Plans

STUDY_OPTIONS = (
    *Goal.model_fields,
    *Loading.model_fields,
    *(name for name in Preparing.model_fields if name not in ("labels", "task")),
    *("codec", "engine", "device", "edge", "token", "ca_file", "source", "trust_code"),
)


def _named(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        raise BadOption(
            f"The model must be a bundle or a source such as 'timm:resnet18.a1_in1k', not a {type(model).__name__}. "
            "For a module of your own, pass what cutline.prepare returns."
        )
    return os.fspath(model)


def plan(
    model: StrPath | None = None,
    *,
    server: str | None = None,
    link: str | Iterable[str] | None = None,
    bandwidth_mbps: float | None = None,
    rtt_ms: float | None = None,
    downlink_mbps: float | None = None,
    slowdown: float = 1,
    **options: Any,
) -> Plans:
    """The best plan for each link, as it is predicted from profiles.

    `model` is a bundle or a source, and both ends are then this machine. With `server` it is a served model's name.
    The options are the other flags of `cutline plan`.
    """
    from cutline.study import links
    from cutline.study import plan as study

    refuse_unknown(options, [*STUDY_OPTIONS, "cut", *study.TABLES])
    scenarios = links.scenarios_for(link, bandwidth_mbps, rtt_ms, downlink_mbps)
    return study.plan(
        None if model is None else _named(model), server, scenarios, options | {"slowdown": slowdown}
    )


def bench(
    model: StrPath,
    *,
    server: str | None = None,
    link: str | Iterable[str] | None = None,
    bandwidth_mbps: float | None = None,
    rtt_ms: float | None = None,
    downlink_mbps: float | None = None,
    trace: StrPath | None = None,
    slowdown: float = 1,
    cuts: str | Iterable[str] | None = None,
    inputs: StrPath | Iterable[Any] | None = None,
    repeats: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    **options: Any,
) -> Measurements:
    """The same, but measured: the cuts that could win are run over each emulated link.

    `inputs` is a file or a folder, or the inputs themselves. The options are the other flags of `cutline bench`.
    """
    from cutline.study import bench as study
    from cutline.study import links

    refuse_unknown(options, STUDY_OPTIONS)
    scenarios = links.scenarios_for(
        link, bandwidth_mbps, rtt_ms, downlink_mbps, Path(trace) if trace else None, is_extra=True
    )
    options |= {"slowdown": slowdown, "cuts": cuts, "inputs": inputs, "repeats": repeats}
    return study.bench(_named(model), server, scenarios, options, on_progress)


def calibrate(
    bundle: StrPath,
    samples: StrPath | Iterable[Any],
    *,
    cuts: str | Iterable[str] | None = None,
    codecs: str | Iterable[str] | None = None,
    metric: Literal["top1", "labels", "pixels", "boxes", "l2"] | None = None,
    max_samples: int | None = None,
    precision: Precision = "float32",
    engine: str = "auto",
    device: str = "auto",
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Calibrated:
    """Measure the drafts on typical inputs, and store the result in the bundle, so that `min_agreement` can use them.

    `samples` is a folder, files, tensors, a stacked array or a DataLoader. Each row of a batch is one sample.
    `codecs` are tried besides the usual ones.
    """
    options = {
        key: value for key, value in locals().items() if key not in ("bundle", "samples", "on_progress")
    }
    study = require("cutline.calibration.calibrate", "torch")
    return study.calibrate(Path(_named(bundle)), samples, options | {"device": str(device)}, on_progress)
