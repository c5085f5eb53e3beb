"""Every use of torch's private API, so that a new release of torch can break only this module and its tests."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only", "tree_structure"]

Convolution = nn.modules.conv._ConvNd  # of any rank, transposed or not
MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}  # of weights, children and hooks
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own live table of parameters, in which an unset entry is None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def global_hook_tables() -> list[dict[int, Any]]:
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def unpacked(packed: Any) -> Any:
    """Returns what pickling would store of a TorchScript object, such as a quantised layer's weights."""
    return packed.__getstate__() if packed._has_method("__getstate__") else None


def intercept(module: nn.Module, call: Callable[..., Any]) -> None:
    """Puts `call(real, *args, **kwargs)` in place of the module's forward and all its hooks."""
    module._call_impl = partial(call, module._call_impl)  # type: ignore[method-assign]


def layout_versions(state: Mapping[str, Any]) -> Any:
    """Returns a state dict's version number for each module, or None."""
    return getattr(state, "_metadata", None)


def set_layout_versions(state: Any, versions: Any) -> None:
    state._metadata = versions


# Rises when a tensor is written in place, other than through `.data`. An inference tensor has none.
write_count = attrgetter("_version")


def with_scale(integers: torch.Tensor, scale: Any, zero: Any, axis: int | None = None) -> torch.Tensor:
    """Returns the quantised tensor that holds exactly these integers."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero)
    scales = torch.tensor(scale, dtype=torch.float64)
    return torch._make_per_channel_quantized_tensor(integers, scales, torch.tensor(zero), axis)


def hollow_tensor(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
    """Returns an instance of the tensor subclass `cls` that has the shape of `like` and no storage."""
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
    )


def is_operator(target: Any) -> bool:
    """Whether the target is one overload of a registered operator."""
    return isinstance(target, torch._ops.OpOverload)


def is_higher_order(target: Any) -> bool:
    """Whether the target is an operator that takes graphs, such as `cond`."""
    return isinstance(target, torch._ops.OperatorBase) and not is_operator(target)


def schema_of(operator: Any) -> Any:
    return operator._schema


def first_symbol(size: torch.SymInt) -> Any:
    """Returns the size's expression from before the trace replaced any of its symbols."""
    return size.node._expr


def size_oblivious() -> AbstractContextManager[Any]:
    """Returns a context in which a traced test for size 1 becomes a guard. torch would assume that it is false."""
    from torch.fx.experimental import _config  # here, since a device's torch may be older

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def abandon_capture(stream: torch.cuda.Stream, pool: Any) -> None:
    """Releases the pool of a CUDA graph whose capture failed. The allocator would go on filling it, and free nothing."""
    with suppress(RuntimeError):  # the capture had ended well, so the graph frees its pool itself
        torch._C._cuda_endAllocateToPool(stream.device.index, pool)
        torch._C._cuda_releasePool(stream.device.index, pool)
