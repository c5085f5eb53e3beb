"""Describes a call of a torch model: the signature of its forward method, and its autocast."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from dag.bundle.calls import by_parameter
from dag.bundle.manifest import Signature
from dag.devices import current_autocast
from dag.graph.structure import flatten
from dag.pytorch.tensors import DTYPES


def sign(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Signature, list[Any]]:
    """Returns the signature of one example call, and that call's tensors."""
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    signature = Signature(names=[], positional=positional, arguments=None, by_position=len(args))
    named = by_parameter(signature, args, kwargs)
    leaves, signature.arguments = flatten(named)
    for name, value in named.items():
        parts = [f"{name}[{index}]" for index in range(len(flatten(value)[0]))]
        signature.names += [name] if isinstance(value, torch.Tensor) else parts
    signature.autocast = current_autocast()
    return signature, leaves


def autocast(dtype: str | None, device_type: str = "cpu") -> AbstractContextManager[Any]:
    """Returns a context that casts to `dtype`, or that turns autocast off if that is None."""
    return torch.autocast(device_type, DTYPES[dtype] if dtype else None, enabled=dtype is not None)
