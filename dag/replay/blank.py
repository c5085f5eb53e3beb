"""A tensor with a shape but no values, which reports any attempt to depend on them.

Replay runs the model's own code on blanks where the device sent nothing. If the answer could be affected,
a `Leak` says which blanks were needed, so a wrong answer is never given.
"""

from __future__ import annotations

from typing import Any

import torch

from dag.bundle.manifest import ModuleCall
from dag.pytorch import private
from dag.pytorch.private import tree_leaves, tree_map_only

_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Leak(BaseException):
    """Raised when a blank's values are needed. It is no Exception, so that the model's own handlers cannot hide it."""

    def __init__(self, origins: set[ModuleCall]) -> None:
        self.origins = origins


class Blank(torch.Tensor):
    outline: torch.Tensor  # on the meta device
    origins: set[ModuleCall]

    @staticmethod
    def __new__(cls, outline: torch.Tensor, origins: set[ModuleCall], device: torch.device) -> Blank:
        blank = private.hollow_tensor(cls, outline, device)
        blank.outline, blank.origins = outline, origins
        return blank

    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        blanks = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Blank)]
        origins = set().union(*(blank.origins for blank in blanks))
        writes = private.schema_of(func).is_mutable
        # Writing a blank into a real tensor would spoil that one unnoticed.
        spoils = writes and not (isinstance(args[0], Blank) and "out" not in kwargs)
        if spoils or _VALUE_DEPENDENT & set(func.tags):
            raise Leak(origins)
        outlines = tree_map_only(
            torch.Tensor, lambda t: t.outline if isinstance(t, Blank) else t.to("meta"), (args, kwargs)
        )
        outlines[1].pop("device", None)
        try:
            result = func(*outlines[0], **outlines[1])
        except RuntimeError:
            raise Leak(origins) from None
        if writes:
            args[0].origins |= origins
            return args[0]
        return tree_map_only(torch.Tensor, lambda outline: Blank(outline, origins, blanks[0].device), result)

    def tolist(self) -> Any:
        raise Leak(self.origins)

    def numpy(self, *, force: bool = False) -> Any:
        raise Leak(self.origins)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Blank({tuple(self.shape)})"


def check_real(leaves: list[Any]) -> None:
    """Raises Leak if any of the leaves is a blank."""
    if origins := set().union(*(leaf.origins for leaf in leaves if isinstance(leaf, Blank))):
        raise Leak(origins)
