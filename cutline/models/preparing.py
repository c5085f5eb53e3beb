"""Makes the bundle of a loaded source, as the user's flags say."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from cutline.models.example import example_for, with_flags
from cutline.models.options import Preparing
from cutline.models.request import Source
from shared.errors import BadOption, require
from shared.options import names_in

if TYPE_CHECKING:
    from dag.capture.build import Prepared

log = logging.getLogger("cutline")


def prepare_source(source: Source, how: Preparing, out: Path) -> Prepared:
    capture = require("dag.capture.build", "prepare")
    if source.no_embedding and how.task == "embedding":
        raise BadOption(f"{source.no_embedding} Prepare it without --task.")
    for note in source.notes:
        log.warning("%s", note)
    source = with_flags(source, how)
    preprocess = source.preprocess
    if source.advice and not (how.size or how.mean or how.std):
        log.warning("%s", source.advice)
    args, kwargs = example_for(source, preprocess, how.example, how.input_shape)
    keeps_tokens = not how.outputs or "last_hidden_state" in names_in(how.outputs)
    recipe = capture.Recipe(
        how.depth,
        source.closed,
        preprocess,
        source.labels or (() if source.is_random else None),
        source.code,
        source.notes,
        lambda step: log.info("%s ...", step),
        names_in(how.outputs) or source.outputs,
        how.task or (None if how.outputs else source.task),
        public_example=how.example is None,
        embedding=source.embedding if keeps_tokens else None,
    )
    bundle = capture.build_bundle(source.model, args, kwargs, out, recipe)
    if preprocess and preprocess.aspect and (kept := bundle.manifest.preprocess) and not kept.aspect:
        log.warning("The model takes only some sizes, so photos are stretched to %dx%d.", *kept.size[::-1])
    return bundle
