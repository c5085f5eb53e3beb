"""The device and the server of a study. Unless a server is named, both are this machine."""

from __future__ import annotations

import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cutline.models.options import Loading, Preparing
from cutline.server_process import ServerProcess
from dag.bundle.reader import Bundle
from edge_client.api import open_device
from shared.errors import BadOption, require
from shared.machine import home, using_home
from shared.options import ClientOptions, build
from shared.scratch import scratch_folder

if TYPE_CHECKING:
    from cutline.models.request import Source
    from edge_client.device import Device


def load_source(spec: str | None, options: Mapping[str, Any]) -> Source | None:
    """Loads the model that `spec` names with the weights that the options name, or returns None if there is no spec."""
    loading = build(Loading, **options)
    if spec is not None:
        return require("cutline.models.sources", "models").load_model(spec, **dict(loading))
    if loading != Loading():
        raise BadOption(
            "--weights, --num-classes and --random-weights describe the model of --source, which is not given. "
            "Add --source, or leave them out."
        )
    return None


@contextmanager
def paired(model: str, server: str | None, options: Mapping[str, Any]) -> Iterator[Device]:
    """Yields this machine as a device of the model, and starts a server of its own unless `server` names one.

    `model` is a served name, or without a `server` a bundle or a source. `options` may name the device's own `source`.
    """
    preparing, is_source = build(Preparing, **options), not server and not Path(model).is_dir()
    if not is_source and (given := preparing.model_dump(exclude_defaults=True)):
        raise BadOption(
            f"{model} is prepared already, so --{next(iter(given)).replace('_', '-')} does not apply. Leave it out."
        )
    if is_source and ":" not in model and not model.endswith(".py"):
        raise BadOption(
            f"There is no bundle {model}. Name a bundle's folder, a source such as timm:resnet18.a1_in1k, "
            "or a served model with --server URL."
        )
    if is_source and options.get("min_agreement"):
        raise BadOption(
            f"Drafts need a calibrated bundle. Run cutline prepare {model} --out DIR and cutline calibrate DIR PHOTOS, "
            "and then name DIR here."
        )
    own = None if is_source else load_source(options.get("source"), options)
    with ExitStack() as stack:
        if server is None:
            require("fastapi", "server")
            scratch = stack.enter_context(scratch_folder(home() / "studies", "study"))
            if is_source:
                bundle, own = _prepared(model, options, scratch)
            else:
                bundle = Bundle(Path(model))
            token, model = secrets.token_hex(16), bundle.name
            flags = ["--device", options.get("device") or "auto"]
            if is_source or options.get("trust_code"):
                flags.append("--trust-code")
            logging.getLogger("cutline").info("Starting a server on this machine ...")
            env = {**os.environ, "CUTLINE_HOME": str(scratch / "server"), "CUTLINE_TOKEN": token}
            server = stack.enter_context(ServerProcess(bundle.folder.absolute(), *flags, env=env)).url
            options = {**options, "token": token}
            stack.enter_context(using_home(scratch / "device"))
        yield stack.enter_context(
            open_device(server, model, own.model if own else None, ClientOptions.of(**options))
        )


def _prepared(spec: str, options: Mapping[str, Any], scratch: Path) -> tuple[Bundle, Source | None]:
    """Prepares a source in `scratch`. Returns its bundle, and the source too if the device needs that to run it."""
    require("onnxscript", "prepare")
    from cutline.models.preparing import prepare_source

    source = load_source(spec, options)
    assert source is not None
    name = Path(spec.rpartition(":")[2].replace("\\", "/")).name.strip(".") or "model"
    bundle = prepare_source(source, build(Preparing, **options), scratch / "bundle" / name)
    return bundle, source if options.get("source") or not bundle.kind.has_layers else None
