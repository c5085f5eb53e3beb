"""One model on one server, as typed calls. Every network error becomes a Cutline error here."""

from __future__ import annotations

import hashlib
import math
import os
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http.client import HTTPException, HTTPResponse
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import zstandard
from pydantic import BaseModel, ValidationError

from edge_client.network.address import Address, tls_context
from edge_client.network.transport import Deadline, Transport, body_of, within
from shared import wire
from shared.errors import (
    BadMessage,
    CutlineError,
    Damaged,
    DeadlineExceeded,
    NotFound,
    Overloaded,
    TooLarge,
    Unauthorized,
    Unavailable,
    WeightsMismatch,
    error_class,
    one_line,
)
from shared.messages import (
    DeviceReport,
    ErrorReply,
    ModelInfo,
    ModelVersions,
    PlanReport,
    ProbeReply,
    Profile,
)
from shared.options import Connection

_SILENCE_S = 15.0  # how long the server may stay silent in anything but inference
_MAX_JSON_BYTES, MAX_REPLY_BYTES = 2**26, 2**32
_COMPRESSED, _JSON = {"accept-encoding": "zstd"}, {"content-type": "application/json"}
NO_DEADLINE = within(math.inf)

Parsed = TypeVar("Parsed", bound=BaseModel)


class Outdated(Unavailable):
    """The server no longer has the version of a client that will follow it to the new one."""


@dataclass(frozen=True)
class Trip:
    """One request as the link saw it."""

    sent_bytes: int
    received_bytes: int
    network_ms: float  # all of it but the server's work
    receive_ms: float  # at the server, from the request's head to its last byte
    download_ms: float  # at the device, from the reply's head to its last byte
    queue_ms: float = 0


class Remote:
    def __init__(self, url: str, name: str, connection: Connection, tunnel: str | None = None) -> None:
        """Through a `tunnel`, the server is still addressed, and certified, by its own name."""
        address, self._given = Address.of(url), (url, name, connection)
        self.url, self.name, self._root = address.url(), name, address.path
        self.key = hashlib.sha256(f"{address.url(with_user=True)} {name}".encode()).hexdigest()[:32]
        self._model = f"/models/{quote(name, safe='')}"
        self._headers = {"host": address.netloc, **address.authorization(connection.token)}
        context = tls_context(connection.ca_file) if address.scheme == "https" else None
        peer = Address.of(tunnel) if tunnel else address
        self._transport = Transport(peer.host, peer.port, context, address.host)
        self.closed, self.version = threading.Event(), connection.version
        self.follows = False  # whether its client moves on to new versions
        self.outdated = threading.Event()  # there is one, which has not been fetched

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
        if kind is WeightsMismatch and self.follows:
            self.outdated.set()
            return Outdated(f"The server has a new version of {self.name}, which this device is fetching.")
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

    def info(self, deadline: Deadline = NO_DEADLINE, version: str | None = None) -> ModelInfo:
        version = version or self.version
        path = self._model + (f"?version={quote(version)}" if version else "")
        info = self._ask(ModelInfo, "GET", path, deadline, headers=_COMPRESSED)
        if not info.fingerprint.startswith(version or ""):  # the first release ignores the question
            raise WeightsMismatch(
                f"The server has the version {info.fingerprint} of {self.name}, not {version}."
            )
        return info

    def report(self, report: DeviceReport, deadline: Deadline) -> ModelVersions:
        return self._ask(
            ModelVersions, "POST", "/devices", deadline, report.model_dump_json().encode(), _JSON
        )

    def plan(self, query: Mapping[str, Any]) -> PlanReport:
        params = {"model": self.name, **{key: value for key, value in query.items() if value is not None}}
        return self._ask(PlanReport, "GET", f"/partition/best?{urlencode(params, doseq=True)}", NO_DEADLINE)

    def profile(
        self, edge: str, engine: str, device: str, version: str, deadline: Deadline
    ) -> Profile | None:
        query = urlencode({"engine": engine, "device": device, "version": version})
        try:
            return self._ask(Profile, "GET", f"{self._profile_path(edge)}?{query}", deadline)
        except NotFound:
            return None

    def register(self, profile: Profile, deadline: Deadline = NO_DEADLINE) -> None:
        body = profile.model_dump_json().encode()
        with self._open("PUT", self._profile_path(profile.edge), deadline, _JSON, body) as response:
            self._read(response)

    def _profile_path(self, edge: str) -> str:
        return f"{self._model}/profiles/{quote(edge, safe='')}"

    def download(self, file: str, version: str, wanted: range | None, deadline: Deadline) -> Iterator[bytes]:
        """The file's `wanted` bytes, and perhaps those after them; with None, all of them, sent compressed."""
        headers = _COMPRESSED if wanted is None else {"range": f"bytes={wanted.start}-{wanted.stop - 1}"}
        path = f"{self._model}/files/{quote(file)}?version={quote(version)}"
        with self._open("GET", path, deadline, headers) as response:
            skip = wanted.start if wanted and response.status != 206 else 0  # a proxy may ignore the range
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
