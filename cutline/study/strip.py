"""Makes the report's strip of pictures, which shows a photo as it is rebuilt from the end of each block."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cutline.files.inputs import PHOTO
from dag.bundle.manifest import Manifest
from dag.bundle.reader import Bundle
from dag.graph.cuts import block_cuts, resolve_cut
from dag.graph.nodes import Value
from dag.planning.costs import Costs
from edge_client.api import open_served
from shared.errors import CutlineError, require
from shared.options import Connection, Goal, build

if TYPE_CHECKING:
    from PIL.Image import Image

    from dag.privacy.runs import Run

_BUNDLED = "The photo is Cutline's own."
_METHOD = (
    "A linear decoder, which learnt from made-up pictures, rebuilt it from what crosses each cut. The score is the share of "
    "such pictures' variance in brightness that the decoder gets back from that cut or a later one, as prepare measured it. "
    "keep_input allows only cuts with a low score. That stops a casual look, and a trained attacker gets far more back."
)


class Frame(NamedTuple):
    """One picture of the strip: the photo as it is rebuilt from a cut, and that cut's score."""

    cut: str
    picture: Image | None  # None where the features have too few places, or match none in the photo
    score: float
    is_allowed: bool  # by keep_input


class Strip(NamedTuple):
    text: str  # whose photo it is and how to read the frames, or else why there are none
    frames: Sequence[Frame] = ()


def deferred_strip(
    bundle: Bundle, costs: Costs, options: Mapping[str, Any], leaves: Sequence[Any], is_users: bool
) -> Callable[[], Strip]:
    """Returns a function that makes the strip. That takes seconds, so it waits until a report is asked for.

    It rebuilds the picture in `leaves` if that `is_users`, and otherwise Cutline's own photo at the same size.
    """
    manifest, may_send = bundle.manifest, build(Goal, **options).may_send or ()
    reasons = {
        "The model takes no picture, so there is none to rebuild.": all(leaf.ndim < 3 for leaf in leaves),
        "The model is split by replay, and a report does not run its code to rebuild a photo.": manifest.replay,
        "What this bundle's cuts hide was not measured. Run cutline prepare again.": not manifest.is_measured,
    }
    if reason := next(filter(reasons.get, reasons), None):
        return partial(Strip, reason)
    hiding = (costs.letting_go(may_send) if may_send else costs).hiding(may_send)
    return partial(_strip, manifest, hiding, _model_loader(bundle, options), leaves, is_users)


def _model_loader(bundle: Bundle, options: Mapping[str, Any]) -> Callable[[], Run]:
    """Returns a function that loads the model, even after the study's own server and folders have gone."""
    model, server = options["model"], options["server"]
    connection = build(Connection, **options).model_copy(update={"version": bundle.fingerprint})

    def load(source: Bundle) -> Run:
        return require("dag.privacy.runs", "torch").captured_run(source)

    def fetch() -> Run:
        with open_served(server, model, connection) as served:
            return load(served)

    if server or Path(model).is_dir():
        return fetch if server else partial(load, Bundle(Path(model)))
    run = load(bundle)  # a source's bundle is about to be deleted
    return lambda: run


def _strip(
    manifest: Manifest, hiding: Costs, load: Callable[[], Run], leaves: Sequence[Any], is_users: bool
) -> Strip:
    cuts = [resolve_cut(hiding.graph, name) for name in block_cuts(hiding.graph)[:-1]]
    try:
        rebuild = require("dag.privacy.rebuilding", "torch").rebuilt_pictures
        photo = None if is_users else PHOTO
        pictures = rebuild(manifest, load(), leaves, {one for cut in cuts for one in cut.crossing}, photo)
    except CutlineError as error:
        return Strip(f"No photo could be rebuilt. {error}")

    def score(value: Value) -> float:
        return max((manifest.nodes[value[0]].outputs[value[1]].leaks or {}).values(), default=0)

    frames = []
    for cut in cuts:
        worst = max(pictures.keys() & cut.crossing, key=score, default=None)
        is_allowed = not any(map(hiding.exposes, cut.crossing))
        frames.append(
            Frame(cut.name, pictures.get(worst), max(map(score, cut.crossing), default=0), is_allowed)
        )
    warning = "This report holds one of your own inputs, so take care who gets it."
    return Strip(f"{warning if is_users else _BUNDLED} {_METHOD}", frames)
