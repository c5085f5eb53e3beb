"""What torch adds to a call: the signature of a forward method, autocast, and casts."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from dag.bundle.calls import Arguments, by_parameter, unbind
from dag.bundle.manifest import Manifest, Signature
from dag.graph.nodes import INPUT
from dag.graph.structure import flatten
from dag.pytorch.tensors import DTYPES
from shared.arrays import dtype_name


def sign(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Signature, list[Any]]:
    """The signature of one example call, and that call's tensors."""
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    signature = Signature(names=[], positional=positional, arguments=None, by_position=len(args))
    named = by_parameter(signature, args, kwargs)
    leaves, signature.arguments = flatten(named)
    for name, value in named.items():
        count = len(flatten(value)[0])
        signature.names += (
            [name] if isinstance(value, torch.Tensor) else [f"{name}[{i}]" for i in range(count)]
        )
    signature.autocast = current_autocast()
    return signature, leaves


def current_autocast(device_type: str = "cpu") -> str | None:
    enabled = torch.is_autocast_enabled(device_type)
    return dtype_name(torch.get_autocast_dtype(device_type)) if enabled else None


def autocast(dtype: str | None, device_type: str = "cpu") -> AbstractContextManager[Any]:
    return torch.autocast(device_type, DTYPES[dtype] if dtype else None, enabled=dtype is not None)


def as_example_takes(
    manifest: Manifest, args: Sequence[torch.Tensor], kwargs: Mapping[str, torch.Tensor]
) -> Arguments:
    """A file's tensors, nested and typed as the example's were. A file can say neither "a list" nor "bfloat16"."""
    signature, infos = manifest.signature, manifest.nodes[INPUT].outputs
    given = dict(zip(signature.names, args, strict=False)) | dict(kwargs)
    if len(args) + len(kwargs) != len(infos) or given.keys() != set(signature.names):
        return tuple(args), dict(kwargs)
    leaves = []
    for name, info in zip(signature.names, infos, strict=True):
        leaf, dtype = given[name], DTYPES[info.dtype or "float32"]
        if (
            leaf.ndim == len(info.shape) + 1 and len(leaf) == 1
        ):  # detectors take each image without a batch axis
            leaf = leaf[0]
        elif leaf.ndim == len(info.shape) - 1 and info.shape[0] in (1, ["dim", 0, 0]):
            leaf = leaf[None]
        # NumPy's default float64, and int32 from Windows; never integers for floats, which may be raw pixels.
        widens = not leaf.is_floating_point() and dtype == torch.int64 and not leaf.is_complex()
        leaves.append(
            leaf.to(dtype) if widens or (leaf.is_floating_point() and dtype.is_floating_point) else leaf
        )
    return unbind(signature, leaves)
