"""The routes on a device's hot path."""

from __future__ import annotations

import re
import time

from fastapi import APIRouter, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from cloud_server.access import for_devices
from cloud_server.exchange import Exchange, binary_schema
from cloud_server.state import Server
from shared import wire
from shared.errors import Damaged
from shared.messages import ProbeReply

router = APIRouter(tags=["inference"])
_INFER_PATH = re.compile(r"/models/([^/]+)/infer")


@router.post(
    "/models/{name}/infer",
    response_class=Response,
    responses={200: {"description": "The model's outputs.", **binary_schema(wire.MEDIA_TYPE)}},
    openapi_extra={"requestBody": {"required": True, **binary_schema(wire.MEDIA_TYPE)}},
)
@for_devices
async def infer(name: str, http: Request) -> Response:
    """Finishes a model from the tensors at a cut. docs/reference/formats.md specifies both bodies."""
    with Exchange(name, http) as exchange:
        request = wire.unpack(wire.Request, await exchange.receive())
        if wire.CHECKSUM not in http.headers:
            raise Damaged(f"The request has no {wire.CHECKSUM} header, which holds its body's checksum.")
        reply = await (
            exchange.run_source(request, request.source) if request.source else exchange.run(request)
        )
    return exchange.respond(wire.pack(reply), wire.MEDIA_TYPE)


class Shortcut:
    """Hands inference straight to `infer`. FastAPI's routing and parameter solving cost more than decoding does."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = scope.get("method") == "POST" and _INFER_PATH.fullmatch(scope["path"])
        respond = await infer(found[1], Request(scope, receive)) if found else self._app
        await respond(scope, receive, send)


@router.post("/probe", openapi_extra={"requestBody": binary_schema("application/octet-stream")})
@for_devices
async def probe(http: Request, state: Server) -> ProbeReply:
    """Reads and discards a body, so that a device can time its link."""
    opened, size_bytes = time.perf_counter(), 0
    async for chunk in http.stream():
        size_bytes += len(chunk)
    return ProbeReply(
        size_bytes=size_bytes,
        receive_ms=(time.perf_counter() - opened) * 1000,
        queue_ms=state.scheduler.queue_ms,
    )
