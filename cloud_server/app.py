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
from cloud_server.guard import BodyRefused, Guard, cutline_error_response, error_response
from cloud_server.routes import devices, inference, models, operations, page, planning, predict, protocol
from cloud_server.state import State
from shared.errors import BadOption
from shared.messages import ErrorReply
from shared.options import Serving

ROUTERS = [one.router for one in (inference, predict, protocol, planning, models, devices, operations, page)]
_HTTP_CODES = {404: "not_found", 405: "method_not_allowed"}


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

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        place = ".".join(str(part)[:80] for part in first["loc"])
        message = f"Bad option. {place}: {first['msg'].removeprefix('Value error, ')}."
        return cutline_error_response(state, request.scope, BadOption(message))

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        if isinstance(error, BodyRefused):
            return cutline_error_response(state, request.scope, error)
        code = _HTTP_CODES.get(error.status_code, "bad_message")
        return error_response(
            state, request.scope, code, error.status_code, f"{error.detail}.", error.headers
        )

    return app
