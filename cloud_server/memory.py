"""The server's memory: engines cached within a budget, and what the device holds."""

from __future__ import annotations

import ctypes
import gc
import platform
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import psutil
import torch

from cloud_server.models.served import Served
from dag.graph.cuts import Cut
from shared.messages import DeviceMemory

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _trim() -> None:
    """glibc keeps freed pages, so without this an evicted engine would stay resident."""
    if _libc:
        _libc.malloc_trim(0)


def _collect() -> None:
    """Engines that were loaded at start-up may have been frozen, and a replayed model is a cycle."""
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if frozen:
        gc.freeze()


class EngineCache:
    """The tails of recently used cuts. The newest stays even if it alone is over the budget."""

    def __init__(self, budget_bytes: int, device: torch.device) -> None:
        self._budget_bytes, self._device = budget_bytes, device
        self._tails: OrderedDict[tuple[Served, Hashable], tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()
        self._process = psutil.Process()
        self._peak_bytes = 0

    def find(self, served: Served, cut: Cut, precision: str) -> Any:
        key = (served, served.tail_key(cut, precision))
        with self._lock:
            if key not in self._tails:
                return None
            self._tails.move_to_end(key)
            return self._tails[key][0]

    def load(self, served: Served, cut: Cut, precision: str) -> Any:
        """Slow unless the tail is cached. One thread at a time may call it."""
        if tail := self.find(served, cut, precision):
            return tail
        size_bytes = served.tail_bytes(cut)
        self._make_room(size_bytes)
        tail = served.make_tail(cut, precision)
        self.note_peak()
        with self._lock:
            self._tails[served, served.tail_key(cut, precision)] = tail, size_bytes
        _trim()
        return tail

    def _make_room(self, size_bytes: int) -> None:
        """Before the new engine is made, so that the budget bounds the peak as well."""
        evicted = set()
        with self._lock:
            while self._tails and self._engine_bytes() + size_bytes > self._budget_bytes:
                evicted.add(self._tails.popitem(last=False)[0][0].engine_name)
        if "replay" in evicted:
            _collect()
        _trim()

    def _engine_bytes(self) -> int:
        return sum(size_bytes for _, size_bytes in self._tails.values())

    def release(self, served: Served | None = None) -> None:
        """Forget one model's tails, or all. A request that is running keeps its own until it ends."""
        with self._lock:
            for key in [key for key in self._tails if served in (None, key[0])]:
                del self._tails[key]
        _collect()
        _trim()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def note_peak(self) -> int:
        resident = self._process.memory_info().rss
        self._peak_bytes = max(self._peak_bytes, resident)
        return resident

    def reset_peak(self) -> None:
        self._peak_bytes = 0
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def report(self) -> DeviceMemory:
        device = self._device
        with self._lock:
            engines, engine_bytes = len(self._tails), self._engine_bytes()
        if device.type == "cuda":
            allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
            peak, total = (
                torch.cuda.max_memory_allocated(device),
                torch.cuda.get_device_properties(device).total_memory,
            )
        else:
            allocated = reserved = self.note_peak()
            peak, total = self._peak_bytes, psutil.virtual_memory().total
        return DeviceMemory(
            device=str(device),
            allocated_bytes=allocated,
            reserved_bytes=reserved,
            peak_bytes=peak,
            total_bytes=total,
            engines=engines,
            engine_bytes=engine_bytes,
            engine_budget_bytes=self._budget_bytes,
        )
