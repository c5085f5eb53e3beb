"""Routes for the operator: health, metrics and memory."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from cloud_server.jobs import DeviceBroken
from cloud_server.routes.models import summarise
from cloud_server.state import Server
from shared.messages import DeviceMemory, Health, ModelSummary

router = APIRouter(tags=["operations"])


@router.get("/health/live")
@router.get("/health/ready")
async def health(state: Server) -> Health:
    """A server listens only once it is warmed up. It turns red when only its operator can mend it."""
    if state.scheduler.broken:
        raise DeviceBroken("The server's GPU has failed, and the server must be restarted.", 5)
    for bundle in (served.bundle for served in state.versions.current.values()):
        await asyncio.to_thread(bundle.restore, bundle.manifest.files)
    return Health(status="ok")


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(state: Server) -> Response:
    return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/device")
async def device(state: Server) -> DeviceMemory:
    return state.engines.report()


@router.post("/device/release")
def release(state: Server) -> DeviceMemory:
    """Drop every cached engine and return free memory to the system."""
    state.release(state.versions.every)
    return state.engines.report()


@router.post("/device/reset-peak")
def reset_peak(state: Server) -> DeviceMemory:
    state.engines.reset_peak()
    return state.engines.report()


@router.post("/models/{name}/unload")
def unload(name: str, state: Server) -> DeviceMemory:
    """Free one model's memory, and let its old versions go. It stays served: the next request loads what it needs."""
    state.unload(name)
    return state.engines.report()


@router.post(
    "/models/{name}/reload",
    response_model=ModelSummary,
    responses={204: {"description": "The model's folder is gone, and it is no longer served."}},
)
def reload(name: str, state: Server) -> ModelSummary | Response:
    """Read the model's folder again, and switch to it once it is checked and warm.

    In a folder of bundles, this also adds those that are new and removes those that are gone.
    """
    served = state.reload(name)
    return summarise(state, served) if served else Response(status_code=204)
