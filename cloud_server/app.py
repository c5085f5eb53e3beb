"""The FastAPI app factory."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from cloud_server.cluster import Cluster
from cloud_server.guard import Guard
from cloud_server.routes import devices, inference, models, operations, page, planning, predict, protocol
from cloud_server.state import State
from shared.messages import ErrorReply
from shared.options import Serving

ROUTERS = [one.router for one in (inference, predict, protocol, planning, models, devices, operations, page)]


def create_app(
    folders: Sequence[Path], settings: Serving, cluster: Callable[[State], Cluster] = Cluster
) -> FastAPI:
    """Loads and warms up the bundles in `folders`, and returns the ASGI app that serves them."""
    state = State(folders, settings, cluster)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        state.close()

    errors: dict[int | str, dict[str, Any]] = {
        "4XX": {"model": ErrorReply, "description": "The request is refused; `code` is stable."},
        "503": {"model": ErrorReply, "description": "Try again after Retry-After."},
    }
    app = FastAPI(
        title="Cutline",
        summary="Split inference for PyTorch.",
        version="1",
        lifespan=lifespan,
        responses=errors,
        docs_url=None,  # FastAPI's own pages need the internet, and cannot ask for the token
        redoc_url=None,
        redirect_slashes=False,  # the guard does that
    )
    app.state.cutline = state
    for router in ROUTERS:
        app.include_router(router)
    app.mount(page.STATIC, page.Assets())
    app.add_middleware(inference.Shortcut)
    app.add_middleware(Guard, state=state, routes=[route for router in ROUTERS for route in router.routes])
    for kind in (RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _leave_to_guard)
    return app


async def _leave_to_guard(_: Request, error: Exception) -> Response:
    """Takes the place of FastAPI's own handlers, since the guard formats every error."""
    raise error
