"""The public functions that find out where to cut a model. Each imports what it needs only when it is called."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cutline._api import StrPath, refuse_unknown
from cutline.models.options import Loading, Preparing
from shared.errors import BadOption, require
from shared.options import Goal, Precision, names_in

if TYPE_CHECKING:
    from cutline.calibration.calibrate import Calibrated
    from cutline.study.answer import Answer
    from cutline.study.links import Scenario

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


def _asked(arguments: dict[str, Any], others: list[str]) -> tuple[list[Scenario], dict[str, Any]]:
    """Returns a study's links, and all of its arguments as one dict. `others` are the options that only it takes."""
    from cutline.study.links import scenarios_for

    refuse_unknown(arguments["options"], [*STUDY_OPTIONS, *others])
    asked = {name: value for name, value in arguments.items() if name != "options"} | arguments["options"]
    asked |= {name: names_in(asked[name]) for name in ("link", "cuts")}
    asked["model"] = None if asked["model"] is None else _named(asked["model"])
    link, trace, rates = asked["link"], asked.get("trace"), (asked["bandwidth_mbps"], asked["rtt_ms"])
    return scenarios_for(link, *rates, asked["downlink_mbps"], trace, is_extra="trace" in asked), asked


def plan(
    model: StrPath | None = None,
    *,
    server: str | None = None,
    link: str | Iterable[str] | None = None,
    bandwidth_mbps: float | None = None,
    rtt_ms: float | None = None,
    downlink_mbps: float | None = None,
    slowdown: float = 1,
    server_speedup: float = 1,
    cuts: str | Iterable[str] | None = None,
    **options: Any,
) -> Answer:
    """Predicts the best plan for each link from profiles, and runs no call.

    `model` is a bundle or a source, and both ends are then this machine. With `server` it is a served model's name.
    `slowdown` and `server_speedup` ask about other machines. `cuts` names the cuts to list, or is "all".
    The options are the other flags of `cutline plan`.
    """
    scenarios, options = _asked(locals(), ["cut", "dag", "costs", "device_costs", "server_costs"])
    from cutline.study import run

    return run.plan(scenarios, options)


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
    server_speedup: float = 1,
    cuts: str | Iterable[str] | None = None,
    inputs: StrPath | Iterable[Any] | None = None,
    repeats: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    **options: Any,
) -> Answer:
    """Finds the best plan as `plan` does, and measures the cuts that could win over each emulated link.

    `cuts` names the ones to run instead, or is "all". `inputs` is a file or a folder, or the inputs themselves.
    The options are the other flags of `cutline bench`.
    """
    scenarios, options = _asked(locals() | {"model": _named(model), "on_progress": None}, [])
    from cutline.study import run

    return run.bench(scenarios, options, on_progress)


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
    """Measures drafts on typical inputs, and stores the result in the bundle, so that `min_agreement` can use them.

    `samples` is a folder, files, tensors, a stacked array or a DataLoader. Each row of a batch is one sample.
    `codecs` are tried besides the usual ones.
    """
    options = {
        key: value for key, value in locals().items() if key not in ("bundle", "samples", "on_progress")
    }
    study = require("cutline.calibration.calibrate", "torch")
    return study.calibrate(Path(_named(bundle)), samples, options | {"device": str(device)}, on_progress)
