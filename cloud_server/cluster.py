"""Runs a route's operation in all of a server's processes. This version has one, and `cutline.ray_serve` has several."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from prometheus_client import Metric

from cloud_server.fleet import Fleet
from shared.tokens import tokens_path

Value = TypeVar("Value")


class Cluster:
    """Runs operations on the `State` and the `Fleet` of a server that has only one process."""

    def __init__(self, state: Any) -> None:
        self._state, self._fleet = state, Fleet(tokens_path())

    async def ask(self, method: Callable[..., Value], *args: Any) -> Value:
        """Calls a method of the `Fleet` that all the processes share."""
        return await asyncio.to_thread(method, self._fleet, *args)

    async def metrics(self) -> list[Metric]:
        return list(self._state.metrics.registry.collect())

    async def run(self, method: Callable[..., None], *args: Any) -> None:
        """Calls a method of `State` in every process."""
        await asyncio.to_thread(method, self._state, *args)

    async def reload(self, name: str) -> bool:
        """Reloads a model in every process, and returns whether it is still served."""
        return await asyncio.to_thread(self._state.reload, name)
