"""Telling a client that asked for `min_agreement` why it can send no draft, and what to calibrate."""

from __future__ import annotations

import logging
import shlex

from dag.bundle.reader import Bundle
from dag.graph.cuts import block_names
from dag.graph.nodes import OUTPUT
from dag.planning.planner import Planner
from dag.planning.timing import Conditions
from shared.options import LINKS


def warn_if_undrafted(planner: Planner, bundle: Bundle) -> None:
    if why := _why_undrafted(planner, bundle):
        level = planner.goal.min_agreement
        logging.getLogger("cutline").warning(
            "%s sends no drafts at min_agreement=%s. %s", bundle.name, level, why
        )


def _why_undrafted(planner: Planner, bundle: Bundle) -> str | None:
    """Says why no draft through the server keeps every limit, or returns None if one does."""
    now, calibration = Conditions(LINKS["4g"]), planner.costs.calibration
    if not bundle.kind.has_layers or (calibration and calibration.metric == "none"):
        return "It cannot be calibrated."
    usable = [one for one in planner.candidates if planner.breaks(one) in (None, "min_agreement")]
    remote = [one for one in usable if not one.first.local]
    cuts, command = {one.first.cut for one in remote}, "On the server, run: cutline calibrate BUNDLE SAMPLES"
    if calibration is None and len(cuts) != 1:
        return f"It is not calibrated. {command}"
    if not remote or any(one.first.trial and not one.first.local for one in planner.plans(now)):
        return None
    tried = [one.cut for one in calibration.trials if one.cut != OUTPUT] if calibration else []
    if cuts.intersection(tried):
        return (
            "No calibrated draft reaches that level within this client's cut, codec and limits. "
            f"Relax one of those, or calibrate on more samples. {command} --all"
        )
    # A new calibration replaces the old, whose cuts other devices may be using.
    wanted = dict.fromkeys([*tried, min(remote, key=lambda one: planner.score(one, now)).first.cut])
    names = block_names(bundle.graph)
    listed = shlex.quote(",".join(names.get(cut, cut) for cut in wanted))
    return f"No cut that this client may use is calibrated. {command} --cuts {listed}"
