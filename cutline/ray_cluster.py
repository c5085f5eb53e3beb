"""Makes Ray Serve's replicas act as one server, through an actor that holds their bundles, tokens and devices."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ray
from prometheus_client import Metric
from ray import serve

from cloud_server.cluster import Cluster, Value
from cloud_server.fleet import Fleet
from cloud_server.models.folders import Folders, KeptBundle, open_each
from cloud_server.state import State
from shared.errors import CutlineError, Unavailable, UnknownModel, one_line, suggest

APPLICATION, DEPLOYMENT = "cutline", "Cutline"
_HUB_S = 10


class Rollout(NamedTuple):
    """The copies that every replica is to serve, by name. A higher number is a later one."""

    number: int
    copies: dict[str, Path]


def _plain(error: Exception) -> CutlineError:
    """Returns the error that another process raised, without the traceback that Ray puts in its message."""
    cause = getattr(error, "cause", error)
    return (
        cause if isinstance(cause, CutlineError) else Unavailable(f"A Ray process failed: {one_line(cause)}")
    )


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (ray.exceptions.RayTaskError, asyncio.TimeoutError) as error:
        raise _plain(error) from None


async def on_every_replica(method: str, *args: Any) -> list[Any]:
    """Calls a method of `Replica` on each that is alive. The successor of a dead one asks the hub what to serve."""
    replicas = serve.get_deployment_handle(DEPLOYMENT, APPLICATION)
    results = await replicas.broadcast(method, *args).results_async(return_exceptions=True)
    for error in results:
        if isinstance(error, Exception) and not isinstance(error, ray.exceptions.RayActorError):
            raise _plain(error)
    return [result for result in results if not isinstance(result, Exception)]


class Hub:
    """The actor that holds the replicas' bundles and devices. It runs on the machine that started the server."""

    def __init__(self, folders: list[Path], home: Path, tokens_path: Path) -> None:
        os.environ["CUTLINE_HOME"] = str(home)
        self._folders, self._fleet, self._reloading = Folders(folders), Fleet(tokens_path), asyncio.Lock()
        self._kept: dict[str, KeptBundle] = {}
        self._number = 0

    async def _copies(self, reloaded: str | None) -> dict[str, KeptBundle]:
        """Copies the reloaded bundle and any new ones, and returns all that are to be kept."""
        found = self._folders.bundles(self._kept.keys())
        return await asyncio.to_thread(open_each, found, KeptBundle, self._kept, reloaded)

    async def start(self) -> None:
        self._kept = await self._copies(None)

    async def rollout(self) -> Rollout:
        return Rollout(self._number, {name: bundle.copy for name, bundle in self._kept.items()})

    async def reload(self, name: str) -> bool:
        """Reloads a model, and returns whether it is still served. Every replica has it ready before any switches to it."""
        async with self._reloading:
            try:
                kept = await self._copies(name)
                if name not in kept and name not in self._kept:
                    raise UnknownModel(f"The server has no model {name[:200]!r}. {suggest(name, kept)}")
                copies = {one: bundle.copy for one, bundle in kept.items()}
                await on_every_replica("run", State.stage, copies, name)
                self._kept = kept
                return name in kept
            finally:  # after a failure, this lets go of what was staged
                self._number += 1
                await on_every_replica("switch", await self.rollout())

    async def follow_calibrations(self) -> None:
        for bundle in list(self._kept.values()):
            bundle.follow_calibration()

    async def ask(self, method: Callable[..., Value], *args: Any) -> Value:
        return await asyncio.to_thread(method, self._fleet, *args)

    async def close(self) -> None:
        """Deletes the copies of the bundles."""
        self._kept = {}


class RayCluster(Cluster):
    """The `Cluster` of a replica, which calls the hub actor and the other replicas."""

    def __init__(self, hub: Any, state: State) -> None:
        self._hub = hub

    async def ask(self, method: Callable[..., Value], *args: Any) -> Value:
        with plain_errors():
            return await asyncio.wait_for(self._hub.ask.remote(method, *args), _HUB_S)

    async def metrics(self) -> list[Metric]:
        """Merges the replicas' metrics. Each sample names its replica, since its counters restart with it."""
        merged: dict[str, Metric] = {}
        for replica, families in await on_every_replica("metrics"):
            for family in families:
                joined = merged.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                joined.samples += [
                    one._replace(labels=one.labels | {"replica": replica}) for one in family.samples
                ]
        return list(merged.values())

    async def run(self, method: Callable[..., None], *args: Any) -> None:
        await on_every_replica("run", method, *args)

    async def reload(self, name: str) -> bool:
        with plain_errors():
            return await self._hub.reload.remote(name)


class Replica:
    """The methods of a Ray Serve replica that `on_every_replica` calls."""

    hub: Any
    state: State
    number: int  # of the rollout that it serves

    async def run(self, method: Callable[..., None], *args: Any) -> None:
        await asyncio.to_thread(method, self.state, *args)

    async def switch(self, rollout: Rollout) -> None:
        if rollout.number > self.number:
            self.number = rollout.number
            try:  # only a replica that missed the reload has anything to stage
                await self.run(State.stage, rollout.copies)
            except CutlineError as error:
                logging.getLogger("cutline").error("A bundle is not served. %s", error)
            await self.run(State.switch, rollout.copies)

    async def metrics(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, list(self.state.metrics.registry.collect())

    async def check_health(self) -> None:
        """Raises if the GPU has failed, so that Ray replaces this replica. Also catches up with a rollout that it missed."""
        if self.state.scheduler.broken:
            raise RuntimeError(str(self.state.scheduler.broken))
        if (rollout := await self.hub.rollout.remote()).number > self.number:
            self._catching_up = asyncio.create_task(self.switch(rollout))
