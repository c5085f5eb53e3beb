"""The public functions. Each imports what it needs only when it is called."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shared.errors import BadOption, require, suggest
from shared.options import ClientOptions, Serving, as_list, build

if TYPE_CHECKING:
    from fastapi import FastAPI
    from torch import nn

    from dag.bundle.reader import Bundle
    from edge_client.split import Split

StrPath = str | os.PathLike[str]


def refuse_unknown(options: Mapping[str, Any], known: Collection[str]) -> None:
    """Raises for a keyword that is no option, and suggests the nearest one."""
    for name in options.keys() - set(known):
        raise BadOption(f"Unknown option {name!r}. {suggest(name, known)}")


def _check_model(model: object) -> None:
    if not isinstance(model, require("torch", "torch").nn.Module):
        raise BadOption(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")


def prepare(
    model: nn.Module,
    args: Sequence[Any],
    out: StrPath,
    kwargs: Mapping[str, Any] | None = None,
    depth: int = -1,
    preprocess: Any = None,
    labels: Sequence[str] | Mapping[Any, Any] | None = None,
    outputs: Sequence[str | int] | None = None,
    task: str | None = None,
) -> Bundle:
    """Writes `model` as a bundle in the folder `out`, and checks it against the original, which is left as it was.

    `args` and `kwargs` are one example call, whose values are not stored. `depth` limits how many
    levels of modules are opened into layers. `preprocess` says how photos become inputs: a torchvision,
    timm or Hugging Face transform, or a dict with `size`, `resize`, `mean`, `std` and `interpolation`.
    `outputs` names the only fields of the result that are wanted; the others are not computed or sent.
    `labels` names the classes: a list, `{index: name}` or `{name: index}`. `task` says what the answer
    means where the model does not: classification, multi-label, detection, segmentation, embedding or regression.
    """
    from cutline.models.transforms import describe

    _check_model(model)
    capture = require("dag.capture.build", "prepare")
    recipe = capture.Recipe(
        depth=depth,
        preprocess=None if preprocess is None else describe(preprocess),
        labels=labels,
        outputs=None if outputs is None else list(map(str, as_list(outputs))),
        task=task,
    )
    bundle = capture.build_bundle(
        model, args if isinstance(args, tuple | list) else (args,), kwargs or {}, Path(out), recipe
    )
    if notice := bundle.kind.notice(bundle.name):
        logging.getLogger("cutline").warning("%s", notice)
    return bundle


def connect(
    url: str | Iterable[str],
    name: str,
    model: nn.Module | None = None,
    *,
    cut: str | Mapping[str, int] = "auto",
    codec: str = "auto",
    engine: str = "auto",
    device: str = "auto",
    objective: str = "latency",
    min_agreement: float | None = None,
    keep_input: bool = False,
    earliest_cut: str | None = None,
    max_memory_mb: float | None = None,
    power_w: float | None = None,
    edge: str | None = None,
    token: str | None = None,
    ca_file: StrPath | None = None,
    deadline_ms: float | None = None,
    fallback: bool = True,
    version: str | None = None,
    may_send: Sequence[str] | None = None,
) -> Split:
    """Returns the model that the server at `url` serves as `name`, split and ready to run at full speed.

    Given several addresses, it uses the fastest of those that answer.
    With `model`, the head runs on that object through hooks; without, its layers are fetched and cached.
    docs/reference/client.md describes the options.
    """
    options = {key: value for key, value in locals().items() if key not in ("url", "name", "model")}
    from edge_client.api import open_split
    from edge_client.split import Split

    if model is not None:
        _check_model(model)
    return open_split(
        Split, url, name, model, ClientOptions.of(**options | {"device": str(device)}), follow=True
    )


def create_app(*bundles: StrPath | Iterable[StrPath], **options: Any) -> FastAPI:
    """Returns the ASGI app that serves these bundle folders, loaded and warmed up.

    The options are those of `cutline serve`, such as `device` and `trust_code`, and `token`, which
    defaults to CUTLINE_TOKEN.
    """
    refuse_unknown(options, Serving.model_fields)
    if not (given := [one for entry in bundles for one in as_list(entry)]):
        raise BadOption("Name at least one bundle folder to serve.")
    settings = build(Serving, **{**options, "token": options.get("token") or os.environ.get("CUTLINE_TOKEN")})
    return require("cloud_server.app", "server").create_app([Path(one) for one in given], settings)
