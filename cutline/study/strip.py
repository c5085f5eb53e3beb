"""Makes the report's strip of pictures, which shows a photo as it is rebuilt from the end of each block."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cutline.files.inputs import PHOTO
from cutline.study.result import as_html, image_html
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


def strip_html(text: str, figures: Sequence[str] = ()) -> str:
    """Returns the strip's HTML. The `text` says whose photo it is and how to read it, or else why there is none."""
    return f'{as_html([text])}\n<div class="grid" id="strip">{"".join(figures)}</div>'


def deferred_strip(
    bundle: Bundle, costs: Costs, options: Mapping[str, Any], leaves: Sequence[Any], is_users: bool
) -> Callable[[], str]:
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
        return partial(strip_html, reason)
    return partial(_strip, manifest, costs.hiding(may_send), _model_loader(bundle, options), leaves, is_users)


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
) -> str:
    cuts = [resolve_cut(hiding.graph, name) for name in block_cuts(hiding.graph)[:-1]]
    try:
        rebuild = require("dag.privacy.rebuilding", "torch").rebuilt_pictures
        photo = None if is_users else PHOTO
        pictures = rebuild(manifest, load(), leaves, {one for cut in cuts for one in cut.crossing}, photo)
    except CutlineError as error:
        return strip_html(f"No photo could be rebuilt. {error}")

    def score(value: Value) -> float:
        return max((manifest.nodes[value[0]].outputs[value[1]].leaks or {}).values(), default=0)

    figures = []
    for cut in cuts:
        worst = max(pictures.keys() & cut.crossing, key=score, default=None)
        highest = max(map(score, cut.crossing), default=0)
        is_allowed = not any(map(hiding.exposes, cut.crossing))
        figures.append(_figure(cut.name, pictures.get(worst), highest, is_allowed))
    warning = "This report holds one of your own inputs, so take care who gets it."
    return strip_html(f"{warning if is_users else _BUNDLED} {_METHOD}", figures)


def _figure(cut: str, picture: Image | None, score: float, is_allowed: bool) -> str:
    """Returns one cut's figure. It has no picture where the features have too few places, or match none in the photo."""
    shown = "<div>No decoder could be fitted at this cut</div>"
    if picture:
        picture.save(data := io.BytesIO(), "JPEG", quality=90)
        shown = image_html(data.getvalue(), "jpeg", f"The photo as it is rebuilt from {cut}")
    kind, ruling = ("allowed", "allows it") if is_allowed else ("barred", "rules it out")
    caption = f"<b>{escape(cut)}</b><br>score {score:.2f}<br>keep_input {ruling}"
    return f'<figure class="{kind}">{shown}<figcaption>{caption}</figcaption></figure>'
