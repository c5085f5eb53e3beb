"""Chooses the cuts that are worth calibrating."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from dag.bundle.reader import Bundle
from dag.graph.cuts import block_cuts
from dag.graph.nodes import INPUT
from dag.graph.structure import leaf_names
from dag.planning.costs import bundle_costs
from dag.planning.passes import prefix_passes
from dag.planning.plan import Pass
from shared import codecs

_MAX_CUTS = 14
_FEW_WEIGHTS = 0.005  # of them all, between two cuts that are as good as one
_SMALL_BYTES = 4096  # nothing is gained by rounding less than this


def promising_cuts(bundle: Bundle) -> list[str]:
    """Returns the block boundaries and the first cut after each drop in size.

    A cut gives way to the next if that sends less for almost no work. The first that `keep_input` allows is always kept.
    """
    if "pred_boxes" in leaf_names(bundle.manifest.signature.result).values():
        return _detector_cuts(bundle)
    prefixes = list(prefix_passes(bundle_costs(bundle), [codecs.RAW], frozenset()))
    blocks = {bundle.cut(name).key for name in block_cuts(bundle.graph)}
    single = [c for c in prefixes if c.cut in blocks or len(bundle.cut(c.cut).crossing) == 1]
    weights = np.cumsum([bundle.manifest.nodes[one.cut].weight_bytes for one in prefixes])
    weight_at = {one.cut: total for one, total in zip(prefixes, weights, strict=True)}

    def costs_nothing(earlier: Pass, later: Pass) -> bool:
        free = weight_at[later.cut] - weight_at[earlier.cut] < 1e-3 * weights[-1]
        return free and later.up.size_bytes <= earlier.up.size_bytes

    chosen, wanted = [INPUT], False
    for before, here, after in zip(single, single[1:], [*single[2:], None], strict=False):
        wanted |= here.cut in blocks or here.up.size_bytes < 0.75 * before.up.size_bytes
        # Moving on past an activation or a pooling layer leaves fewer or sparser values for almost no time.
        if wanted and not (
            after and costs_nothing(here, after) and (here.cut not in blocks or after.cut in blocks)
        ):
            wanted = False
            if here.up.size_bytes > _SMALL_BYTES:
                chosen.append(here.cut)
    by_cut = {one.cut: one for one in prefixes}
    private = bundle_costs(bundle).hiding(()).private
    first_hiding = [cut for cut in chosen[1:] if set(bundle.cut(cut).crossing).isdisjoint(private)][:1]
    chosen = _without_repeats(
        [by_cut[cut] for cut in chosen if cut in by_cut],
        lambda one, after: weight_at[after.cut] - weight_at[one.cut] < _FEW_WEIGHTS * weights[-1],
    )
    half = _MAX_CUTS // 2  # early cuts are the ones that limits ask for, so the later ones are thinned
    chosen = chosen[:half] + chosen[half :: -(-len(chosen[half:]) // half) or 1]
    return [cut for cut in by_cut if cut in chosen or cut in first_hiding]


def _without_repeats(passes: list[Pass], is_next_door: Callable[[Pass, Pass], bool]) -> list[str]:
    """Keeps only a few of the consecutive cuts that send equally much, since a later one wins only under a limit.

    It keeps a run's first, third, seventh and so on, and also its last, which ends a stage that people may name.
    """
    runs = [passes[:1]]
    for before, one in itertools.pairwise(passes):
        if before.cut == INPUT or not math.isclose(one.up.size_bytes, before.up.size_bytes, rel_tol=0.02):
            runs.append([])
        elif is_next_door(before, one):
            runs[-1].pop()
        runs[-1].append(one)
    stage_ends = {run[-1].cut for run in runs[:-1]}
    return [
        one.cut
        for run in runs
        for place, one in enumerate(run, 2)
        if place.bit_count() == 1 or one.cut in stage_ends
    ]


def _detector_cuts(bundle: Bundle) -> list[str]:
    """Returns the ends of modules that send at most twice the photo, since a detector's trial takes seconds a photo."""

    def sent_bytes(name: str) -> int:
        infos = map(bundle.info, bundle.cut(name).crossing)
        return sum(min([info.size_bytes, *info.packed_bytes.values()]) for info in infos)

    ends = (
        name
        for name in block_cuts(bundle.graph)[1:-1]
        if name in bundle.graph.aliases or bundle.manifest.nodes[name].weight_bytes
    )
    return [INPUT, *(name for name in ends if _SMALL_BYTES < sent_bytes(name) <= 2 * sent_bytes(INPUT))]
