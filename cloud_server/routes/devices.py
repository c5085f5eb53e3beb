"""The routes that list this server's devices and take their reports."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query

from cloud_server.access import Who, for_devices
from cloud_server.fleet import Fleet, Model
from cloud_server.routes.models import describe_versions
from cloud_server.state import Server
from shared.errors import WeightsMismatch
from shared.messages import DeviceReport, DeviceStatus, ModelVersions

router = APIRouter(tags=["devices"])


@router.get("/devices")
async def list_devices(
    state: Server, model: str | None = None, limit: Annotated[int | None, Query(ge=1)] = None
) -> list[DeviceStatus]:
    """Lists every device that has a token, a profile or a report, with those in trouble first."""
    models = {
        name: Model(served.bundle.fingerprint, await asyncio.to_thread(state.profiles(served).edges))
        for name, served in state.versions.current.items()
    }
    devices = await state.cluster.ask(Fleet.statuses, models)
    return [one for one in devices if model in (None, one.model)][:limit]


@router.post("/devices")
@for_devices
async def report(report: DeviceReport, state: Server, who: Who) -> ModelVersions:
    """Stores a device's report, and returns the served versions. A report of calls keeps the device's version in use."""
    who.check(report.model, report.name)
    served = state.versions.of(report.model)[0]
    await state.cluster.ask(Fleet.add, report)
    if report.calls:
        with suppress(WeightsMismatch):
            state.versions.use(report.model, report.version)
    return describe_versions(state, served)
