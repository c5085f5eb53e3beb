"""One model on one server, as typed calls. Every network error becomes a Cutline error here."""

from __future__ import annotations

import os
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import quote

import httpcore
import httpx
from pydantic import BaseModel, ValidationError

from edge_client.network.transport import DeadlineTransport, Patience, limited_by
from shared import wire
from shared.errors import (
    BadMessage,
    BadOption,
    CutlineError,
    DeadlineExceeded,
    NotFound,
    Overloaded,
    TooLarge,
    Unauthorized,
    Unavailable,
    error_class,
    one_line,
)
from shared.messages import ErrorReply, ModelInfo, Plan, ProbeReply, Profile
from shared.options import Connection

# For requests with no deadline of their own, such as downloads: how long the server may stay silent.
_SILENCE = {"connect": 5.0, "read": 15.0, "write": 15.0}

Parsed = TypeVar("Parsed", bound=BaseModel)


@dataclass(frozen=True)
class Trip:
    """One request as the link saw it."""

    sent_bytes: int
    received_bytes: int
    network_ms: float  # all of it but the server's work
    receive_ms: float  # at the server, from the request's head to its last byte
    download_ms: float  # at the device, from the reply's head to its last byte


class Remote:
    def __init__(
        self, url: str, name: str, connection: Connection, known_as: httpx.URL | None = None
    ) -> None:
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise BadOption(f"{url!r} is not a server's address: {one_line(error)}.") from error
        if base.scheme not in ("http", "https") or not base.host or (base.port or 0) > 65535:
            raise BadOption(f"{url!r} is not a server's address. It should look like http://127.0.0.1:8000.")
        self.url, self.name = str(base).rstrip("/"), name
        self._model = f"{self.url}/models/{quote(name, safe='')}"
        self._infer = httpx.URL(f"{self._model}/infer")
        token = (connection.token or os.environ.get("CUTLINE_TOKEN", "")).strip()
        self._headers = {b"authorization": b"Bearer " + token.encode()} if token else {}
        try:
            context = (
                ssl.create_default_context(cafile=connection.ca_file) if base.scheme == "https" else None
            )
        except OSError as error:
            raise BadOption(f"Cannot read the CA file {connection.ca_file}: {one_line(error)}.") from error
        self._transport = DeadlineTransport(context)
        self._connection, self._known_as = connection, known_as or base
        self._headers[b"host"] = self._known_as.netloc
        self._under_way: set[Patience] = set()
        self._cancelled = False

    def by_way_of(self, url: str) -> Remote:
        """The same server through a tunnel at `url`. It is still addressed, and certified, by its own name."""
        return Remote(url, self.name, self._connection, self._known_as)

    def cancel(self) -> None:
        """Fail the requests that other threads have under way, and any later ones."""
        self._cancelled = True
        for patience in list(self._under_way):
            patience.cancel()

    def close(self) -> None:
        self._transport.close()

    @contextmanager
    def _open(
        self,
        method: str,
        url: str | httpx.URL,
        patience: Patience | None = None,
        headers: Mapping[bytes, bytes] | None = None,
        **request: Any,
    ) -> Iterator[httpx.Response]:
        """A successful response whose body is still to be read."""
        patience = patience or Patience()
        extensions = {
            "sni_hostname": self._known_as.host,
            "timeout": _SILENCE if patience.until == float("inf") else {},
        }
        built = httpx.Request(
            method, url, headers={**self._headers, **(headers or {})}, extensions=extensions, **request
        )
        self._under_way.add(patience)
        try:
            if self._cancelled:
                patience.cancel()
            with (
                limited_by(patience),
                closing(self._transport.handle_request(built)) as response,
            ):
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpcore.TimeoutException as error:
            raise DeadlineExceeded(f"The server at {self.url} did not answer in time.") from error
        except (httpcore.NetworkError, httpcore.ProtocolError, httpx.DecodingError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise Unauthorized(
                    f"The certificate of {self.url} is not trusted ({one_line(error)}). Pass its CA as ca_file."
                ) from error
            raise Unavailable(
                f"Cannot reach the server at {self.url} ({one_line(error)}). Is cutline serve running there?"
            ) from error
        finally:
            self._under_way.discard(patience)

    def _refusal(self, response: httpx.Response) -> CutlineError:
        status = response.status_code
        try:
            reply = ErrorReply.model_validate_json(response.read())
            kind, message = error_class(reply.code), reply.message
        except ValidationError:  # a proxy in between, or not a Cutline server at all
            # Anything else, such as a captive portal's redirect or an ingress's 404, may pass.
            kind = {401: Unauthorized, 403: Unauthorized, 413: TooLarge, 429: Overloaded}.get(
                status, Unavailable
            )
            message = (
                f"{self.url} answered {status} {response.reason_phrase}, and not as a Cutline server does."
            )
        if status >= 500 or status in (408, 429):
            return (kind if issubclass(kind, Unavailable) else Unavailable)(message, _retry_after_s(response))
        return kind(message)

    def _parse(self, kind: type[Parsed], response: httpx.Response) -> Parsed:
        try:
            return kind.model_validate_json(response.read())
        except ValidationError as error:
            raise Unavailable(
                f"{self.url} did not answer as a Cutline server does ({one_line(error)})."
            ) from None

    def info(self, patience: Patience | None = None) -> ModelInfo:
        with self._open("GET", self._model, patience) as response:
            return self._parse(ModelInfo, response)

    def plan(self, query: Mapping[str, Any]) -> Plan:
        params = {"model": self.name, **{key: value for key, value in query.items() if value is not None}}
        with self._open("GET", f"{self.url}/partition/best", params=params) as response:
            return self._parse(Plan, response)

    def profile(self, edge: str, engine: str, device: str) -> Profile | None:
        try:
            with self._open(
                "GET", self._profile_url(edge), params={"engine": engine, "device": device}
            ) as response:
                return self._parse(Profile, response)
        except NotFound:
            return None

    def register(self, profile: Profile) -> None:
        headers = {b"content-type": b"application/json"}
        with self._open(
            "PUT", self._profile_url(profile.edge), None, headers, content=profile.model_dump_json()
        ) as response:
            response.read()

    def _profile_url(self, edge: str) -> str:
        return f"{self._model}/profiles/{quote(edge, safe='')}"

    def download(self, file: str, offset: int | None) -> Iterator[bytes]:
        """The file's bytes from `offset` on; with None, all of them, sent compressed."""
        headers = {b"range": b"bytes=%d-" % offset} if offset is not None else {b"accept-encoding": b"zstd"}
        with self._open("GET", f"{self._model}/files/{quote(file)}", None, headers) as response:
            skip = offset if offset and response.status_code != 206 else 0  # a proxy may ignore the range
            for chunk in response.iter_bytes():
                yield chunk[skip:]
                skip = max(skip - len(chunk), 0)

    def probe(self, size_bytes: int, patience: Patience) -> tuple[Trip, float]:
        """The trip, and the server's queueing time. The bytes are random, in case the link compresses."""
        body, started = os.urandom(size_bytes), time.perf_counter()
        with self._open("POST", f"{self.url}/probe", patience, content=body) as response:
            reply = self._parse(ProbeReply, response)
        return Trip(
            size_bytes, 0, (time.perf_counter() - started) * 1000, reply.receive_ms, 0
        ), reply.queue_ms

    def infer(self, body: bytes, patience: Patience) -> tuple[wire.Reply, Trip]:
        started = time.perf_counter()
        with self._open(
            "POST", self._infer, patience, {b"content-type": wire.MEDIA_TYPE.encode()}, content=body
        ) as response:
            first_byte = time.perf_counter()
            answer = response.read()
        ended = time.perf_counter()
        try:
            reply = wire.unpack(wire.Reply, answer)
        except BadMessage as error:  # such as a captive portal's page
            raise Unavailable(f"{self.url} did not answer as a Cutline server does. {error}") from error
        network_ms = max((ended - started) * 1000 - reply.server_ms, 0)
        return reply, Trip(len(body), len(answer), network_ms, reply.receive_ms, (ended - first_byte) * 1000)


def _retry_after_s(response: httpx.Response) -> float | None:
    text = response.headers.get("retry-after", "")
    try:
        seconds = float(text) if text[:1].isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(seconds, 0), 3600)
