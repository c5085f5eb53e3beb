"""Sets the torch device that a server or a tool computes on, and the precision that torch computes at."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, cast

import torch

from dag.devices import current_autocast, device_kind, pick_device
from dag.pytorch.modules import across_threads
from dag.pytorch.tensors import DTYPES
from shared.errors import BadOption

precision = ContextVar("precision", default="float32")  # set by `at_precision`


def torch_device(name: str) -> torch.device:
    if device_kind(name) == "mps":
        raise BadOption("Only a client can use the device mps. Use auto, cpu, cuda or cuda:N.")
    return torch.device(pick_device(name))


@contextmanager
def at_precision(name: str, device: torch.device | str) -> Iterator[None]:
    """Computes at this precision within the block. TF32 is off unless it is named, though torch allows it by default."""
    with ExitStack() as stack:
        stack.callback(precision.reset, precision.set(name))
        stack.enter_context(_tf32(name == "tf32"))
        if name in ("float16", "bfloat16"):
            # Cached casts would be freed behind a captured graph's back.
            stack.enter_context(torch.autocast(device_kind(device), DTYPES[name], cache_enabled=False))
        yield


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 within the block, and then restores the host program's settings.

    From torch 2.9 on, kernels obey `fp32_precision`, and reading the older `allow_tf32` raises if the two disagree.
    So the old flag is set along with the new ones wherever it is readable.
    """
    matmul, cudnn = cast(Any, (torch.backends.cuda.matmul, torch.backends.cudnn))
    settings = ([matmul], [cudnn.conv, cudnn.rnn]) if hasattr(cudnn, "conv") else ([], [])
    with ExitStack() as undo:
        for backend, news in zip((matmul, cudnn), settings, strict=True):
            if news and all((new.fp32_precision == "tf32") == allowed for new in news):
                continue
            for new in news:
                undo.callback(_restore, new, new.fp32_precision)
            with suppress(RuntimeError):
                if backend is matmul and torch.get_float32_matmul_precision() == "medium":
                    undo.callback(torch.set_float32_matmul_precision, "medium")  # `allow_tf32` means "high"
            with suppress(RuntimeError):
                undo.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
                backend.allow_tf32 = allowed
            for new in news:
                new.fp32_precision = "tf32" if allowed else "ieee"
        yield


def _restore(setting: Any, value: str) -> None:
    """Puts a setting back to `value`. One that was inherited from the backend's setting goes on following it."""
    setting.fp32_precision = "none"
    if setting.fp32_precision != value:
        setting.fp32_precision = value


@contextmanager
def plain_arithmetic(kind: str) -> Iterator[None]:
    """Turns off autocast and TF32 within the block, for this kind of device."""
    with ExitStack() as stack:
        if current_autocast(kind):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if kind == "cuda":
            stack.enter_context(across_threads("tf32", lambda: _tf32(False)))
        yield


def use_device(device: torch.device) -> None:
    """Makes a CUDA device the current one of this thread, so that new tensors go to it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
