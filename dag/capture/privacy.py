"""Which values are still the input in another form, and so may not be sent under `keep_input`."""

from __future__ import annotations

from torch import fx

from dag.capture.grouping import Grouping, op_name
from dag.privacy.linear import MIXING

_COMBINING = ("add", "sub", "mul", "div")


def exposing_nodes(grouping: Grouping) -> set[fx.Node]:
    exposing = set(grouping.traced.inputs)
    for node in grouping.group_of:
        operands, name = list(grouping.operands(node)), op_name(node)
        others = [operand for operand in operands if operand not in exposing]
        if len(others) == len(operands):
            continue
        mixed = others and MIXING.fullmatch(name)
        # Subtracting a mean leaves the picture; adding a feature map of its size does not.
        covered = name in _COMBINING and any(
            o in grouping.varying and _shape(o) == _shape(node) for o in others
        )
        if not mixed and not covered:
            exposing.add(node)
    return exposing


def _shape(node: fx.Node) -> str:
    """As text, because comparing symbolic sizes would add guards."""
    return str(getattr(node.meta["val"], "shape", None))
