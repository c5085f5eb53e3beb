"""Runs, watches and inspects the user's own model object, and leaves it as it was."""

from __future__ import annotations

import hashlib
import sys
import sysconfig
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from greenlet import getcurrent
from torch import nn

from dag.bundle.manifest import ModuleCall, When
from dag.pytorch.state import preserved_values
from dag.pytorch.tensors import DTYPES

Watcher = Callable[[ModuleCall, When, Any], None]

_lock = threading.Lock()  # torch numbers hooks with a plain global counter
_users = Counter[Hashable]()
_undoings: dict[Hashable, ExitStack] = {}
_INSTALLED = tuple(sysconfig.get_path(place) for place in ("stdlib", "purelib", "platlib"))


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the model's parameters and buffers by name. A tied one appears under each of its names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return parameters | dict(model.named_buffers(remove_duplicate=False))


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, weight in sorted(weights_of(model).items()):
        if not name.endswith("num_batches_tracked"):  # unused in eval mode, and absent from old checkpoints
            digest.update(f"{name} {weight.dtype} {tuple(weight.shape)}".encode())
            digest.update(bytes_of(weight.detach().cpu()).numpy().data)
    return digest.hexdigest()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's values as a flat tensor of bytes."""
    flat = (tensor.dequantize() if tensor.is_quantized else tensor).detach()
    flat = flat.to_dense().resolve_conj().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def settings_of(model: nn.Module) -> dict[str, str]:
    """Returns the modules' public numbers, flags and names as text, such as a detector's score threshold."""
    return {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name != "training" and not name.startswith("_") and is_plain(value)
    }


def is_plain(value: Any) -> bool:
    """Whether the value is None, a number, a string, or a tuple or list of those."""
    if type(value) in (tuple, list):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in weights_of(model).values()), torch.device("cpu"))


@cache
def is_own_code(module: str) -> bool:
    """Whether the Python module of this name is the user's own, and not part of an installed package."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not (module in sys.builtin_module_names or file.startswith(_INSTALLED) or "-packages" in file)


@contextmanager
def across_threads(key: Hashable, setting: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Enters `setting()` when the first thread enters with this key, and leaves it when the last one leaves."""
    with _lock:
        if not _users[key]:
            (undo := ExitStack()).enter_context(setting())
            _undoings[key] = undo
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                _undoings.pop(key).close()


def autocast(dtype: str | None, device_type: str = "cpu") -> AbstractContextManager[Any]:
    """Returns a context that casts to `dtype`, or that turns autocast off if that is None."""
    return torch.autocast(device_type, DTYPES[dtype] if dtype else None, enabled=dtype is not None)


@contextmanager
def evaluating(model: nn.Module, dtype: str | None = None, device_type: str = "cpu") -> Iterator[None]:
    """Puts the model in eval mode for the block, without gradients, and under autocast if there is a `dtype`."""
    in_eval_mode = across_threads(id(model), lambda: _set_to_eval(model))
    with in_eval_mode, torch.no_grad(), autocast(dtype, device_type):
        yield


def _set_to_eval(model: nn.Module) -> ExitStack:
    """Sets eval mode until the result is closed. That also restores weights that a module's own `train` merges."""
    modes, undo = [(module, module.training) for module in model.modules()], ExitStack()
    if any(training for _, training in modes):
        own = [module for module, _ in modes if type(module).train is not nn.Module.train]
        near = (one for module in own for one in (module, *module.children()))
        weights = (weight for one in near for weight in one.parameters(recurse=False))
        undo.enter_context(preserved_values(weights))
        undo.callback(_set_modes, modes)
        model.eval()
    return undo


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, training in modes:  # parents first, since each sets its children too
        if module.training != training:
            module.train(training)
            module.training = training


@contextmanager
def watching(modules: Iterable[tuple[str, nn.Module]], watcher: Watcher) -> Iterator[None]:
    """Shows `watcher` the arguments and the result of each call of `modules` that this thread's pass makes."""
    owner = getcurrent()
    counts: Counter[tuple[str, When]] = Counter()

    def hook(path: str, when: When) -> Callable[..., None]:
        def fire(_: nn.Module, *seen: Any) -> None:
            if getcurrent() is owner:
                counts[path, when] += 1
                watcher((path, counts[path, when] - 1), when, seen[-1])

        return fire

    handles = []
    try:
        with _lock:
            for path, module in modules:
                handles.append(module.register_forward_pre_hook(hook(path, "in")))
                handles.append(module.register_forward_hook(hook(path, "out")))
        yield
    finally:
        for handle in handles:
            handle.remove()


def submodules(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules that can take hooks, by path. TorchScript modules cannot."""
    modules = model.named_modules()
    return {path: one for path, one in modules if path and not isinstance(one, torch.jit.ScriptModule)}
