"""Checks whether a new version of a model can take over an application's calls from an old one."""

from __future__ import annotations

import numpy as np

from dag.bundle.calls import check_shapes, unbind
from dag.bundle.manifest import Meaning
from dag.bundle.reader import Bundle
from dag.graph.sizes import Shapes
from dag.graph.structure import leaf_names
from shared.errors import BadInput


def check_successor(old: Bundle, new: Bundle, shapes: Shapes, takes_photos: bool) -> None:
    """Raises BadInput with the reason if `new` cannot replace `old`. `shapes` are those of a recent call, if any."""
    before, after = old.manifest, new.manifest
    leaves = new.kind.leaves_of(unbind(before.signature, old.example_inputs()))
    if len(shapes) == len(leaves) and new.kind.has_layers:
        check_shapes(after, shapes)
    kept = leaf_names(after.signature.result).values()
    for name in (name for name in leaf_names(before.signature.result).values() if name not in kept):
        raise BadInput(f"It lacks the output {name!r}.")
    _check_meaning(before.meaning, after.meaning)
    if takes_photos and before.preprocess and not after.preprocess:
        raise BadInput("It has no preprocessing for photos.")
    # The application may normalise by itself, or have frames in hand that were normalised already.
    scales = [np.array([one.mean, one.std]) for one in (before.preprocess, after.preprocess) if one]
    if scales and not np.allclose(scales[0], scales[-1], atol=1e-4):
        raise BadInput("Its photos are normalised with another mean or std.")


def _check_meaning(before: Meaning, after: Meaning) -> None:
    """Checks that indices and scores keep their meaning. Classes may be added at the end, and may gain names."""
    if before.task and str(before) != str(after):
        raise BadInput(f"Its task is {after}, and not {before}.")
    if before.classes and after.classes and after.classes < before.classes:
        raise BadInput(f"It has {after.classes} classes, and not {before.classes}.")
    for index, label in enumerate(before.labels or ()):
        if label not in (str(index), after.label(index)):
            raise BadInput(f"Its class {index} is {after.label(index)!r}, and not {label!r}.")
