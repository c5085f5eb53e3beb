"""Timing work on any device."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

from dag.devices import device_kind, settle


class Stopwatch:
    """Times laps by layer. GPU work is asynchronous, so on CUDA a lap is an event, and on MPS it waits."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._cuda: Any = sys.modules["torch"].cuda if device_kind(device) == "cuda" else None
        self._stream: Any = self._cuda and self._cuda.current_stream(device)
        self._laps = [("", self._now())]

    def _now(self) -> Any:
        if self._cuda:
            return self._stream.record_event(self._cuda.Event(enable_timing=True))
        settle(self._device)
        return time.perf_counter()

    def lap(self, layer: str, *_: Any) -> None:
        self._laps.append((layer, self._now()))

    def read(self) -> dict[str, float]:
        if self._cuda:
            self._stream.synchronize()
        times: dict[str, float] = {}
        for (_, start), (layer, end) in zip(self._laps, self._laps[1:], strict=False):
            times[layer] = times.get(layer, 0) + (
                start.elapsed_time(end) if self._cuda else (end - start) * 1000
            )
        return times


def time_ms(run: Callable[[], Any], device: Any) -> float:
    watch = Stopwatch(device)
    run()
    watch.lap("all")
    return watch.read()["all"]
