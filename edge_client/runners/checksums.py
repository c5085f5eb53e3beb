"""Notices a write that torch does not count, such as one through `.data` or NumPy, by reading every byte."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import xxhash

from dag.pytorch.modules import bytes_of
from dag.pytorch.state import is_dense

_WORTH_A_THREAD_BYTES = 2**21
_CHUNK = 2**22  # words that a GPU sums at a time


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    return (torch.randint(2**62, [_CHUNK], generator=torch.Generator().manual_seed(0)) | 1).to(device)


def weighted_sums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Computes a checksum on the tensor's own device. Its odd multipliers show any change to one word."""
    flat = bytes_of(tensor)
    words = flat if len(flat) % 4 or flat.storage_offset() % 4 else flat.view(torch.int32)
    return [(part * _multipliers(flat.device)[: len(part)]).sum() for part in words.split(_CHUNK)]


def checksum(values: list[Any]) -> int:
    """Returns a checksum of arrays and tensors. Other threads can run meanwhile."""
    digest, sums = xxhash.xxh3_64(), []
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(value.tobytes() if value.dtype.hasobject else value.ravel("K").view(np.uint8).data)
        elif value.is_meta or value.is_nested or not value.numel():
            continue
        elif not value.is_cpu:
            sums += weighted_sums(value)
        elif is_dense(value):
            # `numpy()` would stop the tensor from ever being resized. Holding the storage keeps the address valid.
            storage, strides = value.untyped_storage(), value.stride()
            span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, strides, strict=True))
            if address := storage.data_ptr() and value.data_ptr():
                digest.update(repr((value.dtype, value.shape, strides)).encode())
                digest.update((ctypes.c_char * (span * value.element_size())).from_address(address))
        else:
            digest.update(bytes_of(value).numpy().data)
    if sums:
        digest.update(torch.stack([one.to(sums[0].device) for one in sums]).cpu().numpy().data)
    return digest.intdigest()


class Weights:
    """The checksum of a model's weights at one moment, to compare with later ones."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors, self._lock = tensors, threading.Lock()
        self._is_small = sum(one.numel() * one.element_size() for one in tensors) < _WORTH_A_THREAD_BYTES
        self._read_at = time.perf_counter()
        self._first = self._last = checksum(tensors)

    def _written(self, since: float) -> bool:
        """Whether the weights differ from the first reading. A reading made after `since` is reused, as in a stream."""
        with self._lock:
            if self._read_at <= since:
                self._read_at, self._last = time.perf_counter(), checksum(self._tensors)
            return self._last != self._first

    @contextmanager
    def reading(self, on_caller: bool) -> Iterator[Callable[[], bool]]:
        """Reads the weights while the block waits for the server. Yields a function that says whether any has changed."""
        written = partial(self._written, time.perf_counter())
        if on_caller or self._is_small:
            yield written
        else:
            with ThreadPoolExecutor(1, "cutline-weights") as worker:
                yield worker.submit(written).result
