"""What the routes ask of all of a server's processes. Here that is one, and `cutline.ray_serve` has several."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from itertools import islice
from typing import Literal, Protocol

from prometheus_client import Metric

from cloud_server.fleet import Fleet
from cloud_server.metrics import Metrics
from shared.messages import DeviceReport, DeviceStatus
from shared.tokens import Tokens, read_tokens, tokens_path

Operation = Literal["unload", "release_all", "reset_peak"]  # methods of `State`


class Process(Protocol):
    """What a cluster uses of the state of the process that it is in."""

    metrics: Metrics

    def reload(self, name: str) -> bool: ...


class Cluster:
    def __init__(self, state: Process) -> None:
        self._state, self._fleet = state, Fleet()
        tokens_path()  # tokens that are still in the cache leave it before the server is up

    def read_tokens(self) -> Tokens | None:
        """It is called off the event loop."""
        return read_tokens(tokens_path())

    async def add_report(self, report: DeviceReport) -> None:
        self._fleet.add(report)

    async def devices(self, current: Mapping[str, str], model: str | None, limit: int) -> list[DeviceStatus]:
        return list(islice(self._fleet.statuses(current, model), limit))

    async def metrics(self) -> list[Metric]:
        return list(self._state.metrics.registry.collect())

    async def run(self, operation: Operation, *args: str) -> None:
        await asyncio.to_thread(getattr(self._state, operation), *args)

    async def reload(self, name: str) -> bool:
        """Whether the model is still served."""
        return await asyncio.to_thread(self._state.reload, name)
