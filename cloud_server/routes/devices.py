"""The devices that use this server."""

from __future__ import annotations

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query

from cloud_server.access import Who, for_devices
from cloud_server.fleet import MAX_DEVICES
from cloud_server.routes.models import describe_versions
from cloud_server.state import Server
from shared.errors import WeightsMismatch
from shared.messages import DeviceReport, DeviceStatus, ModelVersions

router = APIRouter(tags=["devices"])


@router.get("/devices")
async def list_devices(
    state: Server, model: str | None = None, limit: Annotated[int, Query(ge=1, le=MAX_DEVICES)] = 1000
) -> list[DeviceStatus]:
    """The devices that have reported since the server started, the last heard first."""
    current = {name: served.bundle.fingerprint for name, served in state.versions.current.items()}
    return await state.cluster.devices(current, model, limit)


@router.post("/devices")
@for_devices
async def report(report: DeviceReport, state: Server, who: Who) -> ModelVersions:
    """A device says what it does, and learns which versions are served. Calls that it ran alone keep its version."""
    who.check(report.model, report.name)
    served = state.versions.of(report.model)[0]
    await state.cluster.add_report(report)
    if report.calls:
        with suppress(WeightsMismatch):
            state.versions.use(report.model, report.version)
    return describe_versions(state, served)
