"""The middleware that gives each request an id, checks its token, version, size and checksum, and formats its error."""

from __future__ import annotations

import logging
import math
import re
import secrets
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

import anyio
import xxhash
import zstandard
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cloud_server.access import CALLER, Access, address_of
from cloud_server.fleet import Fleet
from cloud_server.routes.page import STATIC, locked_page
from cloud_server.state import State
from shared import wire
from shared.errors import BadMessage, BadOption, CutlineError, Damaged, TooLarge, Unauthorized, Unavailable
from shared.logs import BoundedLog
from shared.messages import ErrorReply

log = logging.getLogger("cutline")

MAX_JSON_BYTES = 8 * 2**20
_STALLED_BODY_S = 30
_LOGGED_ERRORS = 100  # of each kind in a minute
_HTTP_CODES = {404: "not_found", 405: "method_not_allowed"}
_OPEN_PATHS = ("/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready")
_CHECKSUM, _VERSION, _WIRE = wire.CHECKSUM.encode(), wire.VERSION.encode(), b"%d" % wire.WIRE_VERSION
_CALLER_ID = re.compile(rb"[\w.-]{1,64}")


def _is_open(path: str) -> bool:
    """Returns whether a path needs no token. The scripts that ask for the token must load without it."""
    return path in _OPEN_PATHS or path.startswith(f"{STATIC}/")


def _check_version(headers: dict[bytes, bytes]) -> None:
    """Refuses a request from a device that speaks another version of the wire."""
    if _VERSION in headers and headers[_VERSION] != _WIRE:
        raise wire.WireMismatch.between(headers[_VERSION].decode("latin-1"), wire.WIRE_VERSION)


def _without_slash(path: str, query: bytes) -> Response:
    """Redirects a path that ends in a slash. The address is relative, since a proxy may have changed the rest."""
    bare = path.rstrip("/")
    address = "../" * (len(path) - len(bare)) + quote(bare.rpartition("/")[2])
    return RedirectResponse(f"{address}?{query.decode('latin-1')}" if query else address)


class BodyRefused(HTTPException):
    """Carries our error through FastAPI's body parser, which would turn any other into a plain 400."""

    def __init__(self, error: CutlineError) -> None:
        super().__init__(error.status)
        self.error = error


def _explained(error: Exception, request_id: str) -> CutlineError:
    """Returns the Cutline error for whatever a request raised. An unexpected one is logged, and not shown."""
    if isinstance(error, CutlineError):
        return error
    if isinstance(error, BodyRefused):
        return error.error
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        place = ".".join(str(part)[:80] for part in first["loc"])
        return BadOption(f"Bad option. {place}: {first['msg'].removeprefix('Value error, ')}.")
    if isinstance(error, HTTPException):
        refusal = BadMessage(f"{error.detail}.")
        refusal.code, refusal.status = _HTTP_CODES.get(error.status_code, refusal.code), error.status_code
        return refusal
    log.exception("%s failed", request_id)
    return CutlineError("The server failed; its log has the cause.")


class Guard:
    """The middleware around every route. It is plain ASGI, since Starlette's class costs more than a small request."""

    def __init__(self, app: ASGIApp, state: State, routes: Sequence[Any]) -> None:
        self._app, self._state = app, state
        self._access = Access(state.settings.token, partial(state.cluster.ask, Fleet.tokens), routes)
        self._refusals: dict[str, BoundedLog] = defaultdict(partial(BoundedLog, _LOGGED_ERRORS))  # by code
        self._refusals |= {"unauthorized": BoundedLog(), "forbidden": BoundedLog()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":  # so that a fault in the tokens is logged at the start
            await self._access.refresh()
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        given_id = headers.get(b"x-request-id", b"")
        request_id = given_id.decode() if _CALLER_ID.fullmatch(given_id) else secrets.token_hex(6)
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        binary = scope["method"] == "POST" and path.endswith(("/infer", "/predict", "/probe"))
        limit = int(self._state.settings.max_body_mb * 1e6) if binary else MAX_JSON_BYTES
        received, digest, replying = 0, xxhash.xxh3_64(), False
        head: Message | None = None

        def check_size(size_bytes: int) -> None:
            if size_bytes > limit:
                raise BodyRefused(
                    TooLarge(f"The body is over the limit of {limit:,} bytes. Send a smaller one.")
                )

        async def receive_within_limits() -> Message:
            nonlocal received
            if received < 0:  # the body is complete, and the route now waits for a disconnect
                return await receive()
            with anyio.move_on_after(_STALLED_BODY_S) as stall:
                message = await receive()
            if stall.cancelled_caught:
                raise BodyRefused(
                    BadMessage(f"The body stalled for {_STALLED_BODY_S} seconds. Send it again.")
                )
            received += len(message.get("body", b""))
            check_size(received)
            digest.update(message.get("body", b""))
            if message["type"] == "http.request" and not message.get("more_body"):
                received = -1
                checked = _CHECKSUM in headers or _VERSION in headers
                if checked and headers.get(_CHECKSUM) != digest.hexdigest().encode():
                    raise BodyRefused(
                        Damaged(
                            "The request was damaged on its way, and does not match its checksum. Send it again."
                        )
                    )
            return message

        async def send_with_headers(message: Message) -> None:
            """Adds the request's id, the wire version and, unless the body comes in parts, its checksum to a reply."""
            nonlocal replying, head
            if message["type"] == "http.response.start":
                head = message
                return
            if head:
                added = [(b"x-request-id", request_id.encode()), (_VERSION, _WIRE)]
                if "body" in message and not message.get("more_body"):
                    body = message["body"]
                    if (b"content-encoding", b"zstd") in head["headers"]:  # a proxy may unpack it
                        body = zstandard.decompress(body)
                    added.append((_CHECKSUM, wire.checksum(body).encode()))
                replying, waiting, head = True, head, None
                await send({**waiting, "headers": [*waiting["headers"], *added]})
            await send(message)

        try:
            if path.endswith("/") and path.strip("/"):
                return await _without_slash(path, scope["query_string"])(scope, receive, send_with_headers)
            if not _is_open(path):
                try:
                    scope[CALLER] = caller = await self._access.identify(scope, headers)
                except (Unauthorized, Unavailable):
                    if scope["method"] == "GET" and (page := locked_page(path, headers.get(b"accept", b""))):
                        return await page(scope, receive, send_with_headers)
                    raise
                self._access.check(caller, scope["method"], path)
            _check_version(headers)
            check_size(int(headers.get(b"content-length", 0)))
            return await self._app(scope, receive_within_limits, send_with_headers)
        except ClientDisconnect:
            self._state.metrics.errors.labels("abandoned").inc()
            return None
        except Exception as error:
            response = self._error_response(error, scope, path, request_id)
        if not replying:
            await response(scope, receive, send_with_headers)
        return None

    def _error_response(self, raised: Exception, scope: Scope, path: str, request_id: str) -> Response:
        """Counts and logs an error, and returns it as JSON with the headers that its status calls for."""
        error = _explained(raised, request_id)
        self._state.metrics.errors.labels(error.code).inc()
        # An overloaded server has no time to log each refusal, and every new device asks for a profile that is not there.
        if error.code not in ("overloaded", "not_found"):
            who = scope.get(CALLER) or f"A client at {address_of(scope, dict(scope['headers']))}"
            line = request_id, who, error.status, error.code, scope["method"], scope["path"][:200], str(error)
            self._refusals[error.code].warning("%s %s got %d %s for %s %r: %r", *line)
        headers = dict(raised.headers or {}) if isinstance(raised, HTTPException) else {}
        if isinstance(error, Unavailable):
            headers["Retry-After"] = str(math.ceil(error.retry_after_s or 1))
        if error.status == 401:
            has_operator = (self._state.settings.token or "").strip()
            headers["WWW-Authenticate"] = "Bearer" if has_operator else 'Bearer realm="devices"'
        message = str(error).encode(errors="replace").decode()
        reply = ErrorReply(code=error.code, message=message, request_id=request_id)
        # The Open Inference Protocol has its own name for the message.
        extra = {"error": message} if path.startswith("/v2") else {}
        return JSONResponse(reply.model_dump() | extra, error.status, headers)
