"""What makes Ray Serve's replicas one server: an actor that holds what they share, and each replica's way to it."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from prometheus_client import Metric
from ray import serve

from cloud_server.cluster import Cluster, Operation
from cloud_server.fleet import Fleet
from cloud_server.models.folders import Folders, KeptBundle
from shared.errors import CutlineError, Unavailable, UnknownModel, error_class, one_line, suggest
from shared.messages import DeviceReport, DeviceStatus
from shared.tokens import Tokens, read_tokens

if TYPE_CHECKING:
    from cloud_server.state import State

APPLICATION, DEPLOYMENT = "cutline", "Cutline"
_TOKENS_S = 10


class Rollout(NamedTuple):
    """The copies that every replica is to serve, by name. A higher number is a later one."""

    number: int
    copies: dict[str, Path]


class Failure(NamedTuple):
    """An error as a value, since Ray would put a traceback into a raised one's message."""

    code: str
    message: str


def unless_failed(result: Any) -> Any:
    if isinstance(result, Failure):
        raise error_class(result.code)(result.message)
    return result


async def on_every_replica(method: str, *args: Any) -> list[Any]:
    """One that has died is left out. Its successor asks the hub what to serve."""
    replicas = serve.get_deployment_handle(DEPLOYMENT, APPLICATION)
    results = await replicas.broadcast(method, *args).results_async(return_exceptions=True)
    for error in results:
        if isinstance(error, Exception) and not isinstance(error, ray.exceptions.RayActorError):
            raise Unavailable(f"A replica failed: {one_line(getattr(error, 'cause', error))}")
    return [unless_failed(result) for result in results if not isinstance(result, Exception)]


class Hub:
    """It runs on the machine that started the server, where the bundles and the tokens are."""

    def __init__(self, folders: list[Path], home: Path, tokens_path: Path) -> None:
        os.environ["CUTLINE_HOME"], self._tokens_path = str(home), tokens_path
        self._folders, self._fleet, self._reloading = Folders(folders), Fleet(), asyncio.Lock()
        self._kept: dict[str, KeptBundle] = {}
        self._number = 0

    async def _copies(self, name: str | None) -> dict[str, KeptBundle]:
        """Of this model, and of those that are new. Another's failure leaves the rest served."""
        found, kept, failures = self._folders.bundles(self._kept.keys()), {}, []
        for one, folder in found.items():
            try:
                is_read = one == name or one not in self._kept
                kept[one] = await asyncio.to_thread(KeptBundle, folder) if is_read else self._kept[one]
            except CutlineError as error:
                if one == name:
                    raise
                failures.append(error)
                logging.getLogger("cutline").error("%s is not served. %s", one, error)
        if failures and not kept:
            raise failures[0]
        return kept

    async def start(self) -> Failure | None:
        try:
            self._kept = await self._copies(None)
        except CutlineError as error:
            return Failure(error.code, str(error))
        return None

    async def rollout(self) -> Rollout:
        return Rollout(self._number, {name: bundle.copy for name, bundle in self._kept.items()})

    async def reload(self, name: str) -> bool | Failure:
        """Every replica can answer for the new version before any makes it the current one."""
        async with self._reloading:
            try:
                kept = await self._copies(name)
                if name not in kept and name not in self._kept:
                    raise UnknownModel(f"The server has no model {name[:200]!r}. {suggest(name, kept)}")
                await on_every_replica("stage", {one: bundle.copy for one, bundle in kept.items()})
                self._kept, outcome = kept, name in kept
            except CutlineError as error:
                outcome = Failure(error.code, str(error))  # type: ignore[assignment]
            self._number += 1
            await on_every_replica("switch", await self.rollout())
            return outcome

    async def follow_calibrations(self) -> None:
        for bundle in list(self._kept.values()):
            bundle.follow_calibration()

    async def tokens(self) -> Tokens | Failure | None:
        try:
            return read_tokens(self._tokens_path)
        except CutlineError as error:
            return Failure(error.code, str(error))

    async def add_report(self, report: DeviceReport) -> None:
        self._fleet.add(report)

    async def devices(self, current: Mapping[str, str], model: str | None, limit: int) -> list[DeviceStatus]:
        return list(islice(self._fleet.statuses(current, model), limit))

    async def close(self) -> None:
        """Deletes the copies."""
        self._kept = {}


class RayCluster(Cluster):
    def __init__(self, hub: Any, state: State) -> None:
        super().__init__(state)
        self._hub = hub

    def read_tokens(self) -> Tokens | None:
        return unless_failed(ray.get(self._hub.tokens.remote(), timeout=_TOKENS_S))

    async def add_report(self, report: DeviceReport) -> None:
        await self._hub.add_report.remote(report)

    async def devices(self, current: Mapping[str, str], model: str | None, limit: int) -> list[DeviceStatus]:
        return await self._hub.devices.remote(current, model, limit)

    async def metrics(self) -> list[Metric]:
        """Each sample names its replica, since a counter starts again when its replica does."""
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

    async def run(self, operation: Operation, *args: str) -> None:
        await on_every_replica("run", operation, *args)

    async def reload(self, name: str) -> bool:
        return unless_failed(await self._hub.reload.remote(name))


class Replica:
    """What `on_every_replica` calls."""

    hub: Any
    state: State
    number: int  # of the rollout that it serves

    async def run(self, operation: str, *args: Any) -> Failure | None:
        try:
            await asyncio.to_thread(getattr(self.state, operation), *args)
        except CutlineError as error:
            return Failure(error.code, str(error))
        return None

    async def stage(self, copies: Mapping[str, Path]) -> Failure | None:
        return await self.run("stage", copies)

    async def switch(self, rollout: Rollout) -> Failure | None:
        if rollout.number <= self.number:
            return None
        self.number = rollout.number
        return await self.run("switch", rollout.copies)

    async def metrics(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, list(self.state.metrics.registry.collect())

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here. One that started during a rollout catches up here."""
        if self.state.scheduler.broken:
            raise RuntimeError(str(self.state.scheduler.broken))
        if (rollout := await self.hub.rollout.remote()).number > self.number:
            self._catching_up = asyncio.create_task(self.switch(rollout))
