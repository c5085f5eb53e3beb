"""The torch device that a server or a tool computes on, and the precision that torch computes at."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from dag.devices import current_autocast, device_kind, pick_device
from dag.pytorch.tensors import DTYPES
from shared.errors import BadOption


def torch_device(name: str) -> torch.device:
    if device_kind(name) == "mps":
        raise BadOption("Only a client can use the device mps. Use auto, cpu, cuda or cuda:N.")
    return torch.device(pick_device(name))


@contextmanager
def at_precision(name: str, device: torch.device | str) -> Iterator[None]:
    """torch allows TF32 in convolutions by default, which changes answers, so it is set either way."""
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = name == "tf32"
    try:
        if name in ("float16", "bfloat16"):
            # Cached casts would be freed behind a captured graph's back.
            with torch.autocast(device_kind(device), DTYPES[name], cache_enabled=False):
                yield
        else:
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


class _WithoutTf32:
    """The setting is the whole process's, so it comes back when the last thread leaves."""

    def __init__(self) -> None:
        self._lock, self._inside, self._restore = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            if self._inside == 1:
                self._restore.enter_context(at_precision("float32", "cuda"))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._restore.close()


_without_tf32 = _WithoutTf32()


@contextmanager
def plain_arithmetic(kind: str) -> Iterator[None]:
    with ExitStack() as stack:
        if current_autocast(kind):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if kind == "cuda":
            stack.enter_context(_without_tf32)
        yield
