"""Keeps recurrent layers whole during export, which would otherwise unroll them and fix their length."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dag.pytorch import private

_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
ATEN_NAMES = {f"cutline.{kind}.default": f"aten.{kind}.input" for kind in _KINDS}


def _shapes_only(kind: str, sequence: torch.Tensor, state: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    states = state if kind == "lstm" else [state]
    width = states[0].shape[-1] * (2 if options[-2] else 1)  # options end with bidirectional, batch_first
    return sequence.new_empty(*sequence.shape[:2], width), *(part.new_empty(part.shape) for part in states)


for _kind in _KINDS:
    _name, _operator = f"cutline::{_kind}", getattr(torch.ops.aten, _kind).input
    torch.library.define(_name, "(" + str(private.schema_of(_operator)).partition("(")[2])
    torch.library.impl(_name, "cpu", _operator)
    torch.library.register_fake(_name, partial(_shapes_only, _kind))

_STAND_INS = {getattr(torch, kind): getattr(torch.ops.cutline, kind) for kind in _KINDS}


class WholeRecurrence(TorchFunctionMode):
    """Swaps torch's recurrent functions for operators that export does not look inside."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The overload for packed sequences has its list of weights one place later.
        if func in _STAND_INS and isinstance(args[3], bool):
            func = _STAND_INS[func]
        return func(*args, **(kwargs or {}))
