"""Keeps a request's indices in range on a GPU, where one stray token id would break every later request."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from dag.pytorch.private import TorchDispatchMode
from shared.errors import LayerFailed


class CheckedLookups(TorchDispatchMode):
    """Clamps each operand that a kernel would assert on, and notes in `strays` whether that changed it.

    It sees the operators that reach kernels, so `one_hot` comes as a scatter and `take_along_dim` as a gather.
    The notes are tensors, so nothing waits for the GPU and a CUDA graph can hold the check.
    """

    def __init__(self) -> None:
        super().__init__()
        self.strays: list[torch.Tensor] = []

    def verdict(self) -> list[torch.Tensor]:
        """Returns one tensor for each device, which says whether an index strayed there. `refuse_strays` reads them."""
        devices = dict.fromkeys(stray.device for stray in self.strays)
        return [torch.stack([one for one in self.strays if one.device == device]).any() for device in devices]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), kwargs or {}
        if torch.is_inference_mode_enabled():  # which leaves composite operators whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func.namespace == "aten" and not types:  # a subclass, such as a blank, has no values to check
            self._clamp(func.overloadpacket.__name__.strip("_"), args)
        return func(*args, **kwargs)

    def _clamp(self, name: str, args: list[Any]) -> None:
        match name:
            case "embedding" | "embedding_renorm":
                args[1] = self._within(args[1], 0, len(args[0]))
            case "embedding_bag" | "embedding_bag_forward_only":
                args[1] = self._within(args[1], 0, len(args[0]))
                offsets = args[2].clamp(0, len(args[1]))
                offsets[:1].zero_()
                args[2] = self._noted(args[2], offsets.cummax(0).values)
            case "gather" | "scatter" | "scatter_add" | "scatter_reduce":
                args[2] = self._within(args[2], 0, _size(*args[:2]))
            case "index_select" | "index_add" | "index_copy" | "index_reduce":
                args[2] = self._within(args[2], 0, _size(*args[:2]))
            case "index_fill":
                args[2] = self._within(args[2], -_size(*args[:2]), _size(*args[:2]))
            case "index" | "unsafe_index" | "index_put" | "index_put_impl" | "unsafe_index_put":
                args[1] = self._subscripts(*args[:2])
            case "take" | "put":
                args[1] = self._within(args[1], -args[0].numel(), args[0].numel())
            case "max_unpool2d" | "max_unpool3d":
                args[1] = self._within(args[1], 0, math.prod(args[2]))
            case "nll_loss_forward" | "nll_loss2d_forward":
                ignored, classes = args[1] == args[4], args[0].shape[min(args[0].ndim - 1, 1)]
                args[1] = self._noted(args[1], torch.where(ignored, args[1], args[1].clamp(0, classes - 1)))
            case "multi_margin_loss":
                args[1] = self._within(args[1], 0, _size(args[0], -1))
            case "multilabel_margin_loss_forward":
                args[1] = self._within(args[1], -1, _size(args[0], -1))
            case "binary_cross_entropy":
                args[:2] = [self._noted(one, one.nan_to_num().clamp(0, 1)) for one in args[:2]]
            case "repeat_interleave":
                args[0] = self._noted(args[0], args[0].clamp(min=0))
            case "masked_scatter":
                mask = torch.broadcast_tensors(*args[:2])[1]
                has_value = (mask.flatten().cumsum(0) <= args[2].numel()).view(mask.shape)
                args[1] = self._noted(mask, mask & has_value)
            case "assert_async":
                args[0] = self._noted(args[0].bool(), torch.ones_like(args[0], dtype=torch.bool))

    def _subscripts(self, table: torch.Tensor, indices: list[Any]) -> list[Any]:
        checked, axis = [], 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            size = table.shape[axis]
            checked.append(index if index is None or is_mask else self._within(index, -size, size))
            axis += index.ndim if is_mask else 1
        return checked

    def _within(self, index: torch.Tensor, lowest: int, size: int) -> torch.Tensor:
        if not size and index.numel():
            raise IndexError("an index points into an empty tensor")
        return self._noted(index, index.clamp(lowest, size - 1))

    def _noted(self, given: torch.Tensor, safe: torch.Tensor) -> torch.Tensor:
        self.strays.append((safe != given).any())
        return safe


def _size(table: torch.Tensor, axis: int) -> int:
    return table.shape[axis] if table.ndim else 1


def refuse_strays(verdict: Sequence[torch.Tensor]) -> None:
    if any(verdict):
        raise LayerFailed("A layer failed: an index, such as a token id, is out of range. Check the input.")
