"""A photo as it is rebuilt from the end of each block, which shows what a cut gives away."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dag.bundle.manifest import Manifest
from dag.graph.cuts import block_cuts, resolve_cut
from dag.graph.nodes import INPUT
from dag.planning.costs import Costs
from shared.errors import CutlineError, require

if TYPE_CHECKING:
    from PIL.Image import Image

    from dag.privacy.runs import Run

_METHOD = (
    "A linear decoder, which learnt from made-up pictures, rebuilt it from what crosses each cut. The score is the share of "
    "such pictures' variance in brightness that the decoder gets back from that cut or a later one, as prepare measured it. "
    "keep_input allows only cuts with a low score. That stops a casual look, and a trained attacker gets far more back."
)


class Frame(NamedTuple):
    cut: str
    picture: Image | None  # None where the features cannot be matched to places in the photo
    score: float
    is_allowed: bool  # by keep_input


class Strip(NamedTuple):
    text: str  # whose photo it is and how to read the frames, or else why there are none
    frames: Sequence[Frame] = ()


def why_no_strip(manifest: Manifest) -> str | None:
    """Returns the reason that no photo can be rebuilt for this model, as far as its manifest shows one."""
    if all(len(info.shape) < 3 for info in manifest.nodes[INPUT].outputs):
        return "The model takes no picture, so there is none to rebuild."
    if manifest.replay:
        return "The model is split by replay, and a report does not run its code to rebuild a photo."
    return (
        None if manifest.is_measured else "What this bundle's cuts hide was not measured. Prepare it again."
    )


def rebuild_strip(
    manifest: Manifest, hiding: Costs, load: Callable[[], Run], leaves: Sequence[Any], is_users: bool
) -> Strip:
    """Rebuilds the picture in `leaves` if it `is_users`, and otherwise Cutline's own photo at their size.

    `hiding` knows which values keep_input forbids, and `load` gives the model.
    """
    if reason := why_no_strip(manifest):
        return Strip(reason)
    cuts = [resolve_cut(hiding.graph, name) for name in block_cuts(hiding.graph)[:-1]]
    try:
        rebuilding, photo = (
            require("dag.privacy.rebuilding", "torch"),
            require("cutline.models.example", "torch").PHOTO,
        )
        values = {value for cut in cuts for value in cut.crossing}
        pictures = rebuilding.rebuilt_pictures(manifest, load(), leaves, values, None if is_users else photo)
    except CutlineError as error:
        return Strip(f"No photo could be rebuilt. {error}")

    def score(value: tuple[str, int]) -> float:
        return max((manifest.nodes[value[0]].outputs[value[1]].leaks or {}).values(), default=0)

    frames = [
        Frame(
            cut.name,
            next(
                (pictures[one] for one in sorted(cut.crossing, key=score, reverse=True) if one in pictures),
                None,
            ),
            max(map(score, cut.crossing), default=0),
            not any(map(hiding.exposes, cut.crossing)),
        )
        for cut in cuts
    ]
    whose = (
        "This report holds one of your own inputs, so take care who gets it."
        if is_users
        else "The photo is Cutline's own."
    )
    return Strip(f"{whose} {_METHOD}", frames)
