"""Finds the layers that a model keeps in float32 on purpose, so that a lower precision leaves them alone.

A trace in float32 does not show them: `.float()` changes nothing there, and neither does turning autocast off.
So the model runs once more, and is told that autocast is on.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dag.bundle.manifest import ModuleCall, When
from dag.capture.example import Example, Leaves
from dag.capture.lowering import Lowered
from dag.devices import current_autocast
from dag.pytorch.modules import autocast, submodules, watching
from dag.pytorch.private import tree_leaves

_KINDS = ("cpu", "cuda")
_HALF = torch.finfo(torch.float16)


class _Watch(TorchFunctionMode):
    """Notes the modules that compute with autocast off, cast to float32, or use a number that float16 lacks."""

    def __init__(self, captured_at: str | None) -> None:
        super().__init__()
        self.own: set[str] = set()  # the modules whose own code does so
        self.around: set[str] = set()  # the same, and the modules that called them
        self._paths, self._casts, self._captured_at = [""], WeakIdKeyDictionary(), captured_at

    def follow(self, call: ModuleCall, when: When, _: Any) -> None:
        if when == "in":
            self._paths.append(call[0])
        else:
            del self._paths[self._paths.index(call[0]) :]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        halved = all(current_autocast(kind) in ("float16", "bfloat16") for kind in _KINDS)
        with autocast(self._captured_at):
            result = func(*args, **(kwargs or {}))
        if not any(isinstance(one, torch.Tensor) and one.is_floating_point() for one in tree_leaves(result)):
            return result
        operands = tree_leaves((args, kwargs))
        is_to = func in (torch.Tensor.to, torch.Tensor.type) and any(one is torch.float32 for one in operands)
        casts = (func is torch.Tensor.float or is_to) and args[0].is_floating_point()
        if casts or not halved or any(map(self._needs_float32, operands)):
            self.own.add(self._paths[-1])
            self.around.update(self._paths)
        if casts:  # a tensor of its own, so that other readers of the original do not count
            result = result.view_as(result)
            self._casts[result] = True
        return result

    def _needs_float32(self, operand: Any) -> bool:
        if isinstance(operand, float):
            return _HALF.max < abs(operand) < math.inf or 0 < abs(operand) < _HALF.tiny * _HALF.eps
        return isinstance(operand, torch.Tensor) and operand in self._casts


def mark_float32(layers: Mapping[str, Any], example: Example, lowered: Lowered, leaves: Leaves) -> None:
    """Sets each layer's `float32_inputs`, which the walker reads."""
    watch, failed = _Watch(example.signature.autocast), False
    args, kwargs = example.arguments(leaves)
    with ExitStack() as stack:
        for kind in _KINDS:
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, True)
        try:
            with torch.no_grad(), watching(submodules(example.model).items(), watch.follow), watch:
                example.model(*args, **kwargs)
        except Exception:  # the model's own code may do anything under autocast, so none of it is rounded
            failed = True
    for group in lowered.groups:
        kept = failed or group.call[0] in (watch.around if group.closed else watch.own)
        dtypes = [lowered.nodes[node].outputs[index].dtype for node, index in lowered.graph.args[group.name]]
        wide = [index for index, dtype in enumerate(dtypes) if dtype == "float32"]
        layers[group.name].float32_inputs = wide if kept else None
