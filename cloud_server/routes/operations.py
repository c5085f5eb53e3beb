"""Routes for the operator: health, metrics and memory."""

from __future__ import annotations

import asyncio
import logging

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from cloud_server.access import Who
from cloud_server.jobs import DeviceBroken
from cloud_server.metrics import as_text
from cloud_server.routes.devices import list_devices
from cloud_server.routes.models import summarise
from cloud_server.state import Server, State
from shared.messages import DeviceMemory, Health, ModelSummary

log = logging.getLogger("cutline")
router = APIRouter(tags=["operations"])


@router.get("/health/live")
@router.get("/health/ready")
@router.head("/health/live", include_in_schema=False)
@router.head("/health/ready", include_in_schema=False)
async def health(state: Server) -> Health:
    """Answers 200 once the server is warmed up, and 503 only for a fault that its operator must mend."""
    if state.scheduler.broken:
        raise DeviceBroken("The server's GPU has failed, and the server must be restarted.", 5)
    for bundle in (served.bundle for served in state.versions.current.values()):
        await asyncio.to_thread(bundle.restore, bundle.manifest.files)
    return Health(status="ok")


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(state: Server) -> Response:
    """Gives the server's and the devices' metrics, for Prometheus."""
    devices = await list_devices(state)
    return Response(as_text(await state.cluster.metrics(), devices), media_type=CONTENT_TYPE_LATEST)


@router.get("/device")
async def device(state: Server) -> DeviceMemory:
    """Reports the memory of the server's CPU or GPU."""
    return state.engines.report()


@router.post("/device/release")
async def release(state: Server, who: Who) -> DeviceMemory:
    """Drops every cached engine, and returns free memory to the system."""
    await state.cluster.run(State.release_all)
    log.info("%s released every engine.", who)
    return state.engines.report()


@router.post("/device/reset-peak")
async def reset_peak(state: Server) -> DeviceMemory:
    await state.cluster.run(State.reset_peak)
    return state.engines.report()


@router.post("/models/{name}/unload")
async def unload(name: str, state: Server, who: Who) -> DeviceMemory:
    """Frees one model's memory, and lets its old versions go. It stays served: the next request loads what it needs."""
    state.versions.of(name)
    await state.cluster.run(State.unload, name)
    log.info("%s unloaded %r.", who, name)
    return state.engines.report()


@router.post(
    "/models/{name}/reload",
    response_model=ModelSummary,
    responses={204: {"description": "The model's folder is gone, and it is no longer served."}},
)
async def reload(name: str, state: Server, who: Who) -> ModelSummary | Response:
    """Reads the model's folder again, and switches to it once it is checked and warm.

    In a folder of bundles, this also adds those that are new and removes those that are gone.
    """
    if not await state.cluster.reload(name):
        log.info("%s removed %r, whose folder is gone.", who, name)
        return Response(status_code=204)
    summary = await asyncio.to_thread(summarise, state, state.model(name), who)
    log.info("%s reloaded %r, which is now version %s.", who, name, summary.fingerprint)
    return summary
