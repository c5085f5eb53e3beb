"""Measuring what the cuts of an older bundle hide. The figures are kept under CUTLINE_HOME, not in its folder."""

from __future__ import annotations

import hashlib
import logging
from contextlib import suppress

import torch
from pydantic import TypeAdapter

from dag.bundle.reader import Bundle
from dag.privacy.leaks import record_leaks
from dag.privacy.runs import captured_run, replayed_run
from dag.pytorch.tensors import to_tensors
from dag.replay.trace import Replayer
from shared.errors import CutlineError
from shared.machine import home, if_possible, write_atomically

log = logging.getLogger("cutline")

_STORED = TypeAdapter(list[dict[str, float] | None])  # each value's `leaks`, in the manifest's order


def add_leaks(bundle: Bundle) -> None:
    """Adds what each cut hides to the open manifest. For a replayed model this runs its code, so it needs --trust-code."""
    manifest = bundle.manifest
    infos = [info for node in manifest.nodes.values() for info in node.outputs]
    path = home() / "leaks" / f"{hashlib.sha256(bundle.manifest_bytes).hexdigest()}.json"
    with suppress(OSError, ValueError):
        for info, leaks in list(zip(infos, _STORED.validate_json(path.read_bytes()), strict=True)):
            info.leaks = leaks
    if manifest.is_measured:
        return
    log.info("%s: measuring what each cut hides, once, as an earlier Cutline prepared it", bundle.name)
    try:
        if manifest.replay:
            model = Replayer.load(bundle, manifest.replay, torch.device("cpu")).model
            run = replayed_run(model, manifest, bundle.graph)
        else:
            run = captured_run(bundle)
        record_leaks(manifest, bundle.graph, run, to_tensors(bundle.example_inputs()))
    except CutlineError as error:
        log.warning(
            "%s: keep_input will choose no inner cut, as none could be measured. %s", bundle.name, error
        )
        return
    with if_possible(f"what the cuts of {bundle.name} hide"):
        write_atomically(path, _STORED.dump_json([info.leaks for info in infos]))
