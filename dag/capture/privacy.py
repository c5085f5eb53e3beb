"""Which values are still the input in another arrangement, and so may not be sent under `keep_input`."""

from __future__ import annotations

import re

import torch
from torch import fx

from dag.capture.grouping import Grouping, op_name

# These move, pick, repeat, resize or rescale values without mixing them through learned weights.
_REARRANGING = re.compile(
    r"getitem|.*cat|.*stack|.*pad.*|.*index.*|gather|take.*|roll|flip.*|rot90|repeat.*|tile|.*copy|.*scatter|to|type_as"
    r"|im2col|col2im|.*shuffle|.*view.*|reshape|flatten|.*upsample.*|.*pool\dd.*|grid_sampler.*|.*_norm.*|masked_.*|one_hot"
)


def exposing_nodes(grouping: Grouping) -> set[fx.Node]:
    exposing = set(grouping.traced.inputs)
    for node in grouping.group_of:
        flags = [operand in exposing for operand in grouping.operands(node) if operand in grouping.varying]
        if torch.Tag.pointwise in getattr(node.target, "tags", ()):
            # Subtracting a mean leaves the picture; adding a feature map of its size does not.
            full = [o for o in grouping.operands(node) if o in grouping.varying and _shape(o) == _shape(node)]
            exposed = any(flags) and all(operand in exposing for operand in full)
        else:
            exposed = any(flags) and (
                getattr(node.target, "is_view", False) or bool(_REARRANGING.fullmatch(op_name(node)))
            )
        if exposed:
            exposing.add(node)
    return exposing


def _shape(node: fx.Node) -> str:
    """As text, because comparing symbolic sizes would add guards."""
    return str(getattr(node.meta["val"], "shape", None))
