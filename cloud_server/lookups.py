"""Keeping a request's indices in range on a GPU, where one stray token id would break every later request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_aten = torch.ops.aten


class CheckedLookups(TorchFunctionMode):
    """Clamps each index, and notes in `strays` whether that changed it.

    The notes are tensors, so nothing waits for the GPU and a CUDA graph can hold the check.
    """

    def __init__(self) -> None:
        super().__init__()
        self.strays: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.embedding:
            args = (self._within(args[0], len(args[1])), *args[1:])
        elif func is _aten.embedding.default:
            args = (args[0], self._within(args[1], len(args[0])), *args[2:])
        elif func in (_aten.index_select.default, _aten.gather.default) and args[0].ndim:
            args = (*args[:2], self._within(args[2], args[0].shape[args[1]]), *args[3:])
        elif func is _aten.index.Tensor:
            args = (args[0], self._subscripts(*args))
        return func(*args, **(kwargs or {}))

    def _subscripts(self, table: torch.Tensor, indices: list[Any]) -> list[Any]:
        checked, axis = [], 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            size = table.shape[axis]
            checked.append(index if index is None or is_mask else self._within(index, size, -size))
            axis += index.ndim if is_mask else 1
        return checked

    def _within(self, index: torch.Tensor, size: int, lowest: int = 0) -> torch.Tensor:
        clamped = index.clamp(lowest, size - 1)
        self.strays.append((clamped != index).any())
        return clamped
