"""Who a request is from, and what they may do. A route is the operator's alone unless it is marked `for_devices`."""

from __future__ import annotations

import asyncio
import hmac
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from fastapi import Depends, Request
from starlette.types import Scope

from shared import wire
from shared.errors import Forbidden, Unauthorized, Unavailable
from shared.tokens import DeviceToken, Tokens, digest

log = logging.getLogger("cutline")

CALLER = "cutline.caller"  # its key in a request's scope
_SENDER = wire.SENDER.encode()
_FRESH_S, _FRESH_FOR_UNKNOWN_S = 1.0, 0.05
_FOR_DEVICES: set[Callable[..., Any]] = set()

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


def for_devices(endpoint: Endpoint) -> Endpoint:
    """Lets a device's token call this route, for its own models (the path's `name`) and as itself (the path's `edge`)."""
    _FOR_DEVICES.add(endpoint)
    return endpoint


class Caller(NamedTuple):
    """Whom a request is from: a device with its own token, or the operator."""

    device: DeviceToken | None  # None for the operator
    address: str
    sender: str  # whose share of the queue it uses

    def __str__(self) -> str:
        return f"{f'The device {self.device.name!r}' if self.device else 'The operator'} at {self.address}"

    def may_use(self, model: str) -> bool:
        return self.device is None or self.device.models is None or model in self.device.models

    def may_see(self, edge: str) -> bool:
        return self.device is None or edge == self.device.name

    def check(self, model: str | None, edge: str | None) -> None:
        """Raises Forbidden if this is a device, and the model or the device's name is not its own."""
        if self.device and model is not None and not self.may_use(model):
            raise Forbidden(
                f"The token of {self.device.name!r} is only for {', '.join(self.device.models or ())}. "
                "On the server, cutline token add makes one for other models."
            )
        if self.device and edge is not None and not self.may_see(edge):
            raise Forbidden(f"This token is that of {self.device.name!r}, and cannot act for another device.")


async def _caller_of(request: Request) -> Caller:
    return request.scope[CALLER]


Who = Annotated[Caller, Depends(_caller_of)]


def address_of(scope: Scope, headers: Mapping[bytes, bytes]) -> str:
    """Returns the client's address for the log. What a proxy says of its own client is quoted, and never relied on."""
    peer, forwarded = (scope.get("client") or ["an unknown address"])[0], headers.get(b"x-forwarded-for")
    return f"{peer} (for {forwarded[-80:].decode('latin-1')!r})" if forwarded else peer


class Access:
    """Checks each request's token, on the event loop. Once a device has had a token, every request needs one."""

    def __init__(
        self, operator_token: str | None, read: Callable[[], Awaitable[Tokens | None]], routes: Sequence[Any]
    ) -> None:
        """Takes the `routes` in the order in which they are matched."""
        self._operator, self._read, self._routes = (operator_token or "").strip().encode(), read, routes
        self._devices: dict[str, DeviceToken] = {}
        self._revoked: dict[str, str] = {}  # the devices' names, by their tokens' hashes
        self._is_locked, self._fault = bool(self._operator), ""
        self._read_at, self._reading = -math.inf, asyncio.Lock()

    async def identify(self, scope: Scope, headers: Mapping[bytes, bytes]) -> Caller:
        """Returns the caller that a request's token stands for, or raises Unauthorized."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        token, device = token.strip() if scheme.lower() == b"bearer" else b"", None
        if not (self._operator and hmac.compare_digest(token, self._operator)):
            key = digest(token)
            is_unknown = self._is_locked and key not in self._devices
            await self.refresh(_FRESH_FOR_UNKNOWN_S if is_unknown else _FRESH_S)
            if self._fault:  # the device may well be in the right, so it is told to fall back
                raise Unavailable("The server cannot read its tokens.json. Its log has the cause.")
            if name := self._revoked.get(key):
                raise Unauthorized(
                    f"This token of {name!r} was revoked. On the server, cutline token add makes a new one."
                )
            if not (device := self._devices.get(key)) and self._is_locked:
                raise Unauthorized(
                    "The server needs a token, and this one is missing or wrong. Set CUTLINE_TOKEN."
                )
        address = address_of(scope, headers)
        # Clients that share the operator's token name themselves in a header. The slash keeps them apart from devices.
        sender = device.name if device else f"/{headers.get(_SENDER, b'')[:64].decode('latin-1') or address}"
        return Caller(device, address, sender)

    async def refresh(self, older_than_s: float = 0) -> None:
        """Reads the devices' tokens again. While they cannot be read, only the operator is admitted."""
        if time.monotonic() - self._read_at < older_than_s:
            return
        async with self._reading:
            if (started := time.monotonic()) - self._read_at < older_than_s:
                return
            try:
                tokens, self._fault = await self._read(), ""
            except Exception as error:
                if str(error) != self._fault:
                    log.error("No device is admitted. %s", error)
                tokens, self._fault = Tokens(devices=[]), str(error) or repr(error)
            if tokens and tokens.devices and not self._is_locked:
                log.warning(
                    "There are devices' tokens and no CUTLINE_TOKEN, so only those devices are admitted."
                )
            self._is_locked |= tokens is not None
            tokens, self._read_at = tokens or Tokens(devices=[]), started
            self._devices = {one.sha256: one for one in tokens.devices}
            self._revoked = {one.sha256: one.name for one in tokens.revoked}

    def check(self, caller: Caller, method: str, path: str) -> None:
        """Raises Forbidden if a device calls a route that is not for it."""
        if caller.device is None:
            return
        for route in self._routes:
            if method in route.methods and (found := route.path_regex.match(path)):
                if route.endpoint not in _FOR_DEVICES:
                    break
                caller.check(found.groupdict().get("name"), found.groupdict().get("edge"))
                return
        raise Forbidden(
            "A device's token may only fetch and run models. This needs the operator's CUTLINE_TOKEN."
        )
