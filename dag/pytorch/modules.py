"""Borrowing the user's own model object: run it as it was prepared, watch it, and leave no trace."""

from __future__ import annotations

import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from greenlet import getcurrent
from torch import nn

from dag.bundle.manifest import ModuleCall, When
from dag.pytorch.calls import autocast
from dag.pytorch.state import preserved_values

Watcher = Callable[[ModuleCall, When, Any], None]

_lock = threading.Lock()  # torch numbers hooks with a plain global counter
_borrowed: Counter[int] = Counter()
_to_restore: dict[int, ExitStack] = {}


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, weight in sorted(weights_of(model).items()):
        if not name.endswith("num_batches_tracked"):  # unused in eval mode, and absent from old checkpoints
            digest.update(f"{name} {weight.dtype} {tuple(weight.shape)}".encode())
            digest.update(bytes_of(weight.detach().cpu()).numpy().data)
    return digest.hexdigest()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = (tensor.dequantize() if tensor.is_quantized else tensor).detach()
    flat = flat.to_dense().resolve_conj().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def settings_of(model: nn.Module) -> dict[str, str]:
    """The modules' public numbers, flags and names, such as a detector's score threshold."""
    return {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name != "training" and not name.startswith("_") and is_plain(value)
    }


def is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in weights_of(model).values()), torch.device("cpu"))


@contextmanager
def evaluating(
    model: nn.Module, autocast_dtype: str | None = None, device_type: str = "cpu"
) -> Iterator[None]:
    """Eval mode without gradients. The modes come back when the last thread leaves."""
    key = id(model)
    with _lock:
        if not _borrowed[key]:
            _to_restore[key] = _set_to_eval(model)
        _borrowed[key] += 1
    try:
        with torch.no_grad(), autocast(autocast_dtype, device_type):
            yield
    finally:
        with _lock:
            _borrowed[key] -= 1
            if not _borrowed[key]:
                del _borrowed[key]
                _to_restore.pop(key).close()


def _set_to_eval(model: nn.Module) -> ExitStack:
    """Closing the result undoes it. A `train` of the model's own may merge weights, which rounding cannot take back."""
    modes, undo = [(module, module.training) for module in model.modules()], ExitStack()
    if any(training for _, training in modes):
        own = [module for module, _ in modes if type(module).train is not nn.Module.train]
        near = (one for module in own for one in (module, *module.children()))
        undo.enter_context(
            preserved_values(weight for one in near for weight in one.parameters(recurse=False))
        )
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
    """Show `watcher` the arguments and the result of each call that this thread's pass makes of `modules`."""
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
    """The modules that can take hooks, by path. TorchScript modules cannot."""
    return {
        path: module
        for path, module in model.named_modules()
        if path and not isinstance(module, torch.jit.ScriptModule)
    }
