"""Every use of torch's private API, so that a new release of torch can break only this module and its tests."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only", "tree_structure"]

Convolution = nn.modules.conv._ConvNd  # of any rank, transposed or not
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table, in which an unset entry is None. So are the next two."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def intercept(module: nn.Module, call: Callable[..., Any]) -> None:
    """Put `call(real, *args, **kwargs)` in place of the module's forward and all its hooks."""
    module._call_impl = partial(call, module._call_impl)  # type: ignore[method-assign]


def layout_versions(state: Mapping[str, Any]) -> Any:
    """A state dict's version number for each module, or None."""
    return getattr(state, "_metadata", None)


def set_layout_versions(state: Any, versions: Any) -> None:
    state._metadata = versions


def write_count(value: Any) -> int:
    """Rises when a tensor is written in place, other than through `.data`."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def with_scale(integers: torch.Tensor, scale: Any, zero: Any, axis: int | None = None) -> torch.Tensor:
    """The quantised tensor that holds exactly these integers."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero)
    scales = torch.tensor(scale, dtype=torch.float64)
    return torch._make_per_channel_quantized_tensor(integers, scales, torch.tensor(zero), axis)


def hollow_tensor(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of the tensor subclass `cls` that has no storage."""
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
    )


def is_operator(target: Any) -> bool:
    """Whether it is one overload of a registered operator."""
    return isinstance(target, torch._ops.OpOverload)


def is_higher_order(target: Any) -> bool:
    """Whether it is an operator that takes graphs, such as `cond`."""
    return isinstance(target, torch._ops.OperatorBase) and not is_operator(target)


def schema_of(operator: Any) -> Any:
    return operator._schema


def first_symbol(size: torch.SymInt) -> Any:
    """The size's expression before the trace replaced any of its symbols."""
    return size.node._expr


def size_oblivious() -> AbstractContextManager[Any]:
    """Tracing in which a branch on "is this size 1?" becomes a guard, where it would be assumed false."""
    from torch.fx.experimental import _config  # here, since a device's torch may be older

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
