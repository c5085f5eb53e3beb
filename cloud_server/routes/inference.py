"""The routes on a device's hot path."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from cloud_server.jobs import Job
from cloud_server.models.served import Served
from cloud_server.scheduler import Scheduler
from cloud_server.state import Server, State
from dag.graph.cuts import Cut
from shared import wire
from shared.calibration import FLOAT32
from shared.codecs.records import declared_bytes
from shared.messages import ProbeReply

router = APIRouter(tags=["inference"])
_INFER_PATH = re.compile(r"/models/([^/]+)/infer")


def _binary(media_type: str) -> dict[str, Any]:
    return {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}


@contextmanager
def _admitted(scheduler: Scheduler) -> Iterator[None]:
    scheduler.check_room()
    scheduler.admitted += 1
    try:
        yield
    finally:
        scheduler.admitted -= 1


@router.post(
    "/models/{name}/infer",
    response_class=Response,
    responses={200: {"description": "The model's outputs.", **_binary(wire.MEDIA_TYPE)}},
    openapi_extra={"requestBody": {"required": True, **_binary(wire.MEDIA_TYPE)}},
)
async def infer(name: str, http: Request) -> Response:
    """Finish a model from the tensors at a cut. docs/formats.md specifies both bodies."""
    opened = time.perf_counter()
    state: State = http.app.state.cutline
    state.model(name)  # an unknown one is refused before its body is read
    scheduler, chunks, held = state.scheduler, [], 0
    try:
        scheduler.check_room()
        async for chunk in http.stream():
            scheduler.check_room(len(chunk))
            scheduler.held_bytes += len(chunk)
            held += len(chunk)
            chunks.append(chunk)
        arrived = time.perf_counter()
        with _admitted(scheduler):
            request = wire.unpack(wire.Request, b"".join(chunks))
            chunks.clear()
            reply = await _run(state, name, request, arrived, http)
    finally:
        scheduler.held_bytes -= held
    reply.receive_ms, reply.server_ms = (arrived - opened) * 1000, (time.perf_counter() - arrived) * 1000
    body = wire.pack(reply)
    if not request.warm:
        # After the reply has left.
        asyncio.get_running_loop().call_soon(state.metrics.answered, name, reply, held, len(body))
    return Response(body, media_type=wire.MEDIA_TYPE)


class Shortcut:
    """Hands inference straight to `infer`. FastAPI's routing and parameter solving cost more than decoding does."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = scope.get("method") == "POST" and _INFER_PATH.fullmatch(scope["path"])
        respond = await infer(found[1], Request(scope, receive)) if found else self._app
        await respond(scope, receive, send)


async def _tail(state: State, served: Served, cut: Cut, precision: str) -> Any:
    return state.engines.find(served, cut, precision) or await asyncio.wrap_future(
        state.loader.submit(state.load, served, cut, precision)
    )


async def _run(state: State, name: str, request: wire.Request, arrived: float, http: Request) -> wire.Reply:
    tail = exact_tail = None
    while tail is None or exact_tail is None:  # again only if the model was reloaded meanwhile
        served = state.model(name, request.fingerprint)
        cut = served.check(request)
        tail = await _tail(state, served, cut, served.precision_for(request))
        exact_tail = await _tail(state, served, cut, FLOAT32) if request.check else tail
    if request.warm:
        return wire.Reply(engine=served.engine_of(tail, ()), queue_ms=state.scheduler.queue_ms)
    job = Job(served, cut, request, tail, exact_tail, arrived, sum(map(declared_bytes, request.tensors)))
    done = asyncio.wrap_future(job.done)
    state.scheduler.submit(job)
    if state.scheduler.admitted == 1:
        return await done
    # It may have to wait, and should not run if its device hangs up meanwhile.
    hung_up = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([done, hung_up], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
    finally:
        hung_up.cancel()
    if not done.done() and state.scheduler.withdraw(job):
        raise ClientDisconnect
    return await done


@router.post("/probe", openapi_extra={"requestBody": _binary("application/octet-stream")})
async def probe(http: Request, state: Server) -> ProbeReply:
    """Swallow a body, so that a device can time its link."""
    opened, size_bytes = time.perf_counter(), 0
    async for chunk in http.stream():
        size_bytes += len(chunk)
    return ProbeReply(
        size_bytes=size_bytes,
        receive_ms=(time.perf_counter() - opened) * 1000,
        queue_ms=state.scheduler.queue_ms,
    )
