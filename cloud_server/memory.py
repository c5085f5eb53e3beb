"""The server's memory: engines cached within a budget, and what the device holds."""

from __future__ import annotations

import gc
import threading
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from cloud_server.models.served import Served
from dag.graph.cuts import Cut
from shared.heap import trim
from shared.messages import DeviceMemory

Key = tuple[Served, str, str]
_SLIGHT_BYTES = 32_000_000


@dataclass
class _Entry:
    tail: Any
    size_bytes: int
    grown_bytes: int = 0


def _collect() -> None:
    """Collects garbage, frozen objects included. Engines from the start are frozen, and a replayed model is a cycle."""
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if frozen:
        gc.freeze()


def _key(served: Served, cut: Cut, precision: str) -> Key:
    return served, served.tail_key(cut), precision + served.checked.get(precision, "")


class EngineCache:
    """Keeps the tails of recently used cuts. The newest cut's stay even over the budget, since a request may need two."""

    def __init__(self, budget_bytes: int, device: torch.device) -> None:
        self._budget_bytes, self._device = budget_bytes, device
        self._tails: OrderedDict[Key, _Entry] = OrderedDict()
        self._lock = threading.Lock()
        self._process = psutil.Process()
        self._peak_bytes = 0

    def find(self, served: Served, cut: Cut, precision: str) -> Any:
        key = _key(served, cut, precision)
        with self._lock:
            if key not in self._tails:
                return None
            self._tails.move_to_end(key)
            return self._tails[key].tail

    def load(self, served: Served, cut: Cut, precision: str) -> Any:
        """Returns a tail, and makes it if it is not cached, which is slow. One thread at a time may call it."""
        if tail := self.find(served, cut, precision):
            return tail
        key, size_bytes = _key(served, cut, precision), served.tail_bytes(cut)
        self._make_room(key, size_bytes)
        tail = served.make_tail(cut, precision)
        self.note_peak()
        with self._lock:
            self._tails[key] = _Entry(tail, size_bytes)
        trim()
        return tail

    def _make_room(self, new: Key, size_bytes: int) -> None:
        """Evicts other cuts' tails before a new one is made, so that the budget bounds the peak as well."""
        with self._lock:
            evicted = self._evict([key for key in self._tails if key[:2] != new[:2]], size_bytes)
        if any(served.engine_name == "replay" for served, *_ in evicted):
            _collect()
        trim()

    def _evict(self, keys: list[Key], more_bytes: int = 0) -> list[Key]:
        """Drops these tails in turn until so many more bytes fit the budget, and returns those that went."""
        for key in keys:
            if self._engine_bytes() + more_bytes > self._budget_bytes:
                del self._tails[key]
        return [key for key in keys if key not in self._tails]

    def grew(self, tails: Collection[Any], grown_bytes: int) -> None:
        """Counts the memory that a large run left in these tails, and evicts other tails first to stay in the budget."""
        with self._lock:
            grown = [key for key, entry in self._tails.items() if entry.tail in tails]
            for key in grown:
                self._tails[key].grown_bytes = max(self._tails[key].grown_bytes, grown_bytes)
            cuts = {key[:2] for key in grown}
            others = [key for key in self._tails if key[:2] not in cuts]
            large = [key for key in grown if grown_bytes > max(self._tails[key].size_bytes, _SLIGHT_BYTES)]
            self._evict(others + large)

    def _engine_bytes(self) -> int:
        return sum(entry.size_bytes + entry.grown_bytes for entry in self._tails.values())

    def holders(self) -> set[Served]:
        """Returns the versions that have a tail in the cache."""
        with self._lock:
            return {key[0] for key in self._tails}

    def release(self, versions: Collection[Served]) -> None:
        """Drops these versions' tails and frees their memory. A request that is running keeps its own until it ends."""
        with self._lock:
            for key in [key for key in self._tails if key[0] in versions]:
                del self._tails[key]
        _collect()
        trim()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def note_peak(self) -> int:
        """Samples the process's resident bytes for the peak, and returns them."""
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
            peak = torch.cuda.max_memory_allocated(device)
            total = torch.cuda.get_device_properties(device).total_memory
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
