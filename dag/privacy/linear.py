"""Finds the tensors that have only lookups, linear layers and normalisations between them and an input."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dag.graph.structure import tensors_in

# A value counts as the input until one of these has mixed it, so an unknown operator errs on the safe side.
MIXING = re.compile(
    r".*conv.*|_?(tri|bi)?linear|.*matmul|.*mm|einsum|tensordot|embedding.*|lstm|gru|rnn_.*|.*attention.*"
)
# Likewise, an operator that is not listed here counts as linear.
_ACTIVATION = re.compile(r".*elu6?|silu|glu|mish|hardswish|.*sigmoid|.*tanh|erf|softplus|softsign|.*softmax")
_MIXING_AND_ACTIVATION = re.compile(r"lstm.*|gru.*|rnn_.*|.*attention.*|transformer_.*")
_RAW, _MIXED, _ACTIVATED = range(3)


class Stages(torch.overrides.TorchFunctionMode):
    """Records, while it is active, how far each input has come in each tensor: through weights, and then an activation."""

    def __init__(self) -> None:
        super().__init__()
        self._of = WeakIdKeyDictionary()  # for each tensor, the stage of each input that it is made from

    def follow(self, inputs: Sequence[torch.Tensor]) -> None:
        for index, leaf in enumerate(inputs):
            self._of[leaf] = {index: _RAW}

    def activated(self, tensors: Iterable[Any]) -> set[int]:
        """Returns the inputs that have passed an activation in all of these tensors that are made from them."""
        return {index for index, stages in self._stages(tensors).items() if min(stages) == _ACTIVATED}

    def _stages(self, tensors: Iterable[Any]) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for tensor in tensors_in(tensors):
            for index, stage in self._of.get(tensor, {}).items():
                found.setdefault(index, []).append(stage)
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        # A concatenation keeps each of its parts as it is.
        joined = min if name in ("cat", "concat", "concatenate", "stack") else max
        after = {index: _next(joined(stages), name) for index, stages in self._stages((args, kwargs)).items()}
        for tensor in tensors_in(args[0] if name == "setitem" else result):
            self._of[tensor] = after
        return result


def _next(stage: int, operator: str) -> int:
    if _MIXING_AND_ACTIVATION.fullmatch(operator) or (stage == _MIXED and _ACTIVATION.fullmatch(operator)):
        return _ACTIVATED
    return max(stage, _MIXED) if MIXING.fullmatch(operator) else stage
