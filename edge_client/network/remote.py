"""One model on one server, as typed calls. Every network error becomes a Cutline error here."""

from __future__ import annotations

import base64
import hashlib
import math
import os
import re
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http.client import HTTPException, HTTPResponse
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import zstandard
from pydantic import BaseModel, ValidationError

from edge_client.network.transport import Deadline, Transport, body_of, within
from shared import wire
from shared.errors import (
    BadMessage,
    BadOption,
    CutlineError,
    Damaged,
    DeadlineExceeded,
    NotFound,
    Overloaded,
    TooLarge,
    Unauthorized,
    Unavailable,
    error_class,
    one_line,
)
from shared.messages import ErrorReply, ModelInfo, PlanReport, ProbeReply, Profile
from shared.options import Connection

_SILENCE_S = 15.0  # how long the server may stay silent in anything but inference
_MAX_JSON_BYTES, MAX_REPLY_BYTES = 2**26, 2**32
_COMPRESSED = {"accept-encoding": "zstd"}
NO_DEADLINE = within(math.inf)

Parsed = TypeVar("Parsed", bound=BaseModel)


@dataclass(frozen=True)
class Trip:
    """One request as the link saw it."""

    sent_bytes: int
    received_bytes: int
    network_ms: float  # all of it but the server's work
    receive_ms: float  # at the server, from the request's head to its last byte
    download_ms: float  # at the device, from the reply's head to its last byte
    queue_ms: float = 0


def _parse_address(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url if "://" in url else f"http://{url}")
        if address.scheme in ("http", "https") and address.host and (address.port or 0) <= 65535:
            return address
    except httpx.InvalidURL:
        pass  # its message may quote a password
    shown = re.sub(r"(?s)^(\w+://)?.*@", r"\1", url)
    raise BadOption(f"{shown!r} is not a server's address. It should look like http://127.0.0.1:8000.")


def _authorization(address: httpx.URL, connection: Connection) -> dict[str, str]:
    """A user and password in the address are for a proxy in front of the server."""
    token = (connection.token or os.environ.get("CUTLINE_TOKEN", "")).strip()
    if not token.isprintable():
        raise BadOption("CUTLINE_TOKEN holds a control character.")
    if token and address.userinfo:
        raise BadOption(
            "A request can carry a token or a password, not both. Take the user out of the address."
        )
    if address.userinfo:
        return {
            "authorization": "Basic "
            + base64.b64encode(f"{address.username}:{address.password}".encode()).decode()
        }
    return {"authorization": f"Bearer {token}"} if token else {}


class Remote:
    def __init__(self, url: str, name: str, connection: Connection, tunnel: str | None = None) -> None:
        """Through a `tunnel`, the server is still addressed, and certified, by its own name."""
        address, self._given = _parse_address(url), (url, name, connection)
        self.url, self.name = str(address.copy_with(userinfo=b"")).rstrip("/"), name
        self.key = hashlib.sha256(f"{str(address).rstrip('/')} {name}".encode()).hexdigest()[:32]
        self._root = address.raw_path.decode().partition("?")[0].rstrip("/")
        self._model = f"/models/{quote(name, safe='')}"
        self._headers = {"host": address.netloc.decode(), **_authorization(address, connection)}
        try:
            context = (
                ssl.create_default_context(cafile=connection.ca_file) if address.scheme == "https" else None
            )
        except OSError as error:
            raise BadOption(f"Cannot read the CA file {connection.ca_file}: {one_line(error)}.") from error
        peer = _parse_address(tunnel) if tunnel else address
        port = peer.port or (443 if context else 80)
        self._transport = Transport(peer.raw_host.decode(), port, context, address.raw_host.decode())
        self.closed = threading.Event()

    def again(self, tunnel: str | None = None) -> Remote:
        """The same model on connections of its own."""
        return Remote(*self._given, tunnel)

    def close(self) -> None:
        """Also fails the requests that other threads have under way, and any later ones."""
        self.closed.set()
        self._transport.close()

    @contextmanager
    def _open(
        self,
        method: str,
        path: str,
        deadline: Deadline,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        silence_s: float = _SILENCE_S,
    ) -> Iterator[HTTPResponse]:
        """A successful response whose body is still to be read."""

        def left_s() -> float:
            return 0 if self.closed.is_set() else deadline()

        sent = {**self._headers, **(headers or {}), wire.CHECKSUM: wire.checksum(body)}
        try:
            with self._transport.request(
                method, self._root + path, sent, body, left_s, silence_s
            ) as response:
                if not 200 <= response.status < 300:
                    raise self._refusal(response)
                yield response
        except TimeoutError as error:
            raise DeadlineExceeded(f"The server at {self.url} did not answer in time.") from error
        except ssl.SSLCertVerificationError as error:
            raise Unauthorized(
                f"The certificate of {self.url} is not trusted ({one_line(error)}). Pass its CA as ca_file."
            ) from error
        except (OSError, HTTPException, zstandard.ZstdError) as error:
            raise Unavailable(
                f"Cannot reach the server at {self.url} ({one_line(error)}). Is cutline serve running there?"
            ) from error

    def _refusal(self, response: HTTPResponse) -> CutlineError:
        status = response.status
        try:
            reply = ErrorReply.model_validate_json(self._read(response))
            kind, message = error_class(reply.code), reply.message
        except ValidationError:  # a proxy in between, or not a Cutline server at all
            # Only a challenge to the very credentials that were sent is final. A captive portal's 403 will pass.
            scheme = self._headers.get("authorization", "").partition(" ")[0].lower()
            refused = (
                status == 401 and scheme and scheme in response.headers.get("www-authenticate", "").lower()
            )
            kind = Unauthorized if refused else {413: TooLarge, 429: Overloaded}.get(status, Unavailable)
            message = (
                f"{self.url} answered {status} {response.reason[:80]}, and not as a Cutline server does."
            )
        if status >= 500 or status in (408, 429):
            return (kind if issubclass(kind, Unavailable) else Unavailable)(message, _retry_after_s(response))
        return kind(message)

    def _foreign(self, why: str) -> Unavailable:
        return Unavailable(f"{self.url} did not answer as a Cutline server does ({why.rstrip('.')}).")

    def _read(self, response: HTTPResponse, max_bytes: int = _MAX_JSON_BYTES) -> bytearray:
        body = bytearray()
        for chunk in _decoded(response):
            body += chunk
            if len(body) > max_bytes:
                raise self._foreign(f"the reply is over {max_bytes:,} bytes")
        if response.headers.get(wire.CHECKSUM) not in (None, wire.checksum(body)):
            raise Damaged(
                f"The reply from {self.url} was damaged on its way, and does not match its checksum."
            )
        return body

    def _ask(
        self,
        kind: type[Parsed],
        method: str,
        path: str,
        deadline: Deadline,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
    ) -> Parsed:
        with self._open(method, path, deadline, headers, body) as response:
            answer = self._read(response)
        try:
            return kind.model_validate_json(answer)
        except ValidationError as error:
            raise self._foreign(one_line(error)) from None

    def info(self, deadline: Deadline = NO_DEADLINE) -> ModelInfo:
        return self._ask(ModelInfo, "GET", self._model, deadline, headers=_COMPRESSED)

    def plan(self, query: Mapping[str, Any]) -> PlanReport:
        params = {"model": self.name, **{key: value for key, value in query.items() if value is not None}}
        return self._ask(PlanReport, "GET", f"/partition/best?{httpx.QueryParams(params)}", NO_DEADLINE)

    def profile(self, edge: str, engine: str, device: str, deadline: Deadline) -> Profile | None:
        try:
            return self._ask(
                Profile, "GET", f"{self._profile_path(edge)}?engine={engine}&device={device}", deadline
            )
        except NotFound:
            return None

    def register(self, profile: Profile, deadline: Deadline = NO_DEADLINE) -> None:
        headers, body = {"content-type": "application/json"}, profile.model_dump_json().encode()
        with self._open("PUT", self._profile_path(profile.edge), deadline, headers, body) as response:
            self._read(response)

    def _profile_path(self, edge: str) -> str:
        return f"{self._model}/profiles/{quote(edge, safe='')}"

    def download(self, file: str, offset: int | None, deadline: Deadline) -> Iterator[bytes]:
        """The file's bytes from `offset` on; with None, all of them, sent compressed."""
        headers = _COMPRESSED if offset is None else {"range": f"bytes={offset}-"}
        with self._open("GET", f"{self._model}/files/{quote(file)}", deadline, headers) as response:
            skip = offset if offset and response.status != 206 else 0  # a proxy may ignore the range
            for chunk in _decoded(response):
                yield chunk[skip:]
                skip = max(skip - len(chunk), 0)

    def probe(self, size_bytes: int, deadline: Deadline) -> Trip:
        """The bytes are random, in case the link compresses."""
        body, started = os.urandom(size_bytes), time.perf_counter()
        reply = self._ask(ProbeReply, "POST", "/probe", deadline, body)
        return Trip(
            size_bytes, 0, (time.perf_counter() - started) * 1000, reply.receive_ms, 0, reply.queue_ms
        )

    def infer(self, body: bytes, deadline: Deadline) -> tuple[wire.Reply, Trip]:
        started, headers = time.perf_counter(), {"content-type": wire.MEDIA_TYPE}
        with self._open("POST", f"{self._model}/infer", deadline, headers, body, math.inf) as response:
            first_byte = time.perf_counter()
            answer = self._read(response, MAX_REPLY_BYTES)
        ended = time.perf_counter()
        try:
            reply = wire.unpack(wire.Reply, answer)
        except (BadMessage, TooLarge) as error:  # such as a captive portal's page
            raise self._foreign(str(error)) from error
        network_ms, download_ms = (
            max((ended - started) * 1000 - reply.server_ms, 0),
            (ended - first_byte) * 1000,
        )
        return reply, Trip(len(body), len(answer), network_ms, reply.receive_ms, download_ms, reply.queue_ms)


def _decoded(response: HTTPResponse) -> Iterator[bytes]:
    if response.headers.get("content-encoding") == "zstd":
        return map(zstandard.ZstdDecompressor().decompressobj().decompress, body_of(response))
    return body_of(response)


def _retry_after_s(response: HTTPResponse) -> float | None:
    text = response.headers.get("retry-after", "")
    try:
        seconds = float(text) if text[:1].isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(seconds, 0), 3600)
