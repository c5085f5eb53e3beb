"""One model on one server, as typed calls. Every network error becomes a Cutline error here."""

from __future__ import annotations

import hashlib
import math
import os
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import httpx
from pydantic import BaseModel, ValidationError

from edge_client.network.address import Address
from edge_client.network.transport import FAILURES, Deadline, Transport, within
from shared import wire
from shared.errors import (
    BadMessage,
    CutlineError,
    Damaged,
    DeadlineExceeded,
    NoProfile,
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
_MAX_UNPACKED_BYTES = 2**28  # of a reply that came compressed, since a few megabytes can unpack to gigabytes
_MAX_REDIRECTS = 5
_COMPRESSED, _JSON = {"accept-encoding": "zstd, gzip"}, {"content-type": "application/json"}
_MSGPACK, _WIRE = {"content-type": wire.MEDIA_TYPE}, str(wire.WIRE_VERSION)
_ADVICE = "Check the address and any proxy."
_PROCESS = os.urandom(8).hex()
NO_DEADLINE = within(math.inf)

Parsed = TypeVar("Parsed", bound=BaseModel)


class Outdated(Unavailable):
    """The server no longer has this device's version of the model, and the device is fetching the new one."""


@dataclass(frozen=True)
class Trip:
    """The sizes and times of one request, from which the link is estimated."""

    sent_at: float  # by perf_counter
    sent_bytes: int
    received_bytes: int
    network_ms: float  # all of it but the server's work
    receive_ms: float  # at the server, from the request's head to its last byte
    download_ms: float  # at the device, from the reply's head to its last byte
    queue_ms: float = 0


class Remote:
    """The requests that a device makes about one model on one server. Several threads may use it."""

    def __init__(self, url: str, name: str, connection: Connection, tunnel: str | None = None) -> None:
        """Sets up the client. With a `tunnel` it connects there, but still expects the server's name and certificate."""
        address, self._given = Address.of(url), (url, name, connection)
        self.url, self.name, self._ca_file = address.url(), name, connection.ca_file
        self.key = hashlib.sha256(f"{address.url(with_user=True)} {name}".encode()).hexdigest()[:32]
        self._model = f"{self.url}/models/{quote(name, safe='')}"
        self._infer = httpx.URL(f"{self._model}/infer")  # parsed once, and not at every call
        self._headers = {
            "host": self._infer.netloc.decode(),
            "user-agent": "cutline",
            wire.VERSION: _WIRE,
            **address.authorization(connection.token),
        }
        if wire.DEVICE_TOKEN not in self._headers.get("authorization", ""):  # a device's token says who it is
            sender = connection.edge or _PROCESS + str(os.getpid())
            self._headers[wire.SENDER] = wire.checksum(sender.encode())[:6]
        peer = Address.of(tunnel) if tunnel else None
        self._transport = Transport(self._infer, self._ca_file, (peer.host, peer.port) if peer else None)
        self.closed, self.version = threading.Event(), connection.version
        self.follows = False  # whether its client moves on to new versions
        self.outdated = threading.Event()  # set while the server has a version that is still to be fetched

    def again(self, tunnel: str | None = None) -> Remote:
        """Returns a remote for the same model, with connections of its own."""
        return Remote(*self._given, tunnel)

    def close(self) -> None:
        """Closes the connections. Requests that other threads have under way fail, and so do later ones."""
        self.closed.set()
        self._transport.close()

    def infer(self, body: bytes, deadline: Deadline) -> tuple[wire.Reply, Trip]:
        started = time.perf_counter()
        with self._open("POST", self._infer, deadline, _MSGPACK, body, math.inf) as response:
            first_byte = time.perf_counter()
            answer = self._read(response, MAX_REPLY_BYTES)
        ended = time.perf_counter()
        try:
            reply = wire.unpack(wire.Reply, answer)
        except (BadMessage, TooLarge) as error:
            raise self._foreign(str(error)) from error
        return reply, Trip(
            sent_at=started,
            sent_bytes=len(body),
            received_bytes=response.num_bytes_downloaded,
            network_ms=max((ended - started) * 1000 - reply.server_ms, 0),
            receive_ms=reply.receive_ms,
            download_ms=(ended - first_byte) * 1000,
            queue_ms=reply.queue_ms,
        )

    @contextmanager
    def _open(
        self,
        method: str,
        url: httpx.URL | str,
        deadline: Deadline,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        silence_s: float = _SILENCE_S,
    ) -> Iterator[httpx.Response]:
        """Sends a request, follows its redirects, and gives the successful response, whose body is still to be read."""
        framing = {wire.CHECKSUM: wire.checksum(body), "content-length": str(len(body))}
        sent = httpx.Headers({**self._headers, **(headers or {}), **framing}, "utf-8")
        limits = {"deadline": lambda: 0 if self.closed.is_set() else deadline(), "silence_s": silence_s}
        try:
            request = httpx.Request(
                method, url, headers=sent, stream=httpx.ByteStream(body), extensions=limits
            )
            transport, history = self._transport, list[httpx.Response]()
            while len(history) <= _MAX_REDIRECTS:
                with closing(transport.handle_request(request)) as response:
                    if response.is_success:
                        response.history = history
                        yield response
                        return
                    if not response.has_redirect_location:
                        is_own = transport is self._transport
                        raise self._refusal(response) if is_own else self._moved(request)
                history.append(response)
                transport = self._redirect(request, response.headers["location"], transport)
            raise self._foreign(f"it redirects over {_MAX_REDIRECTS} times")
        except ssl.SSLCertVerificationError as error:
            raise Unauthorized(
                f"The certificate of {self.url} is not trusted ({one_line(error)}). It must name that host. "
                "If a private CA signed it, pass that as ca_file or --ca-file."
            ) from error
        except FAILURES as error:
            self._transport.drop_idle()  # after a change of network they are all dead, and each would cost a deadline
            if isinstance(error, TimeoutError):
                message = f"The server at {self.url} did not answer in time. Check it and the link."
                raise DeadlineExceeded(message) from error
            way = " through the proxy that the environment names" if self._transport.proxy else ""
            raise Unavailable(
                f"Cannot reach the server at {self.url}{way} ({one_line(error)}). Is cutline serve running there?"
            ) from error

    def _redirect(self, request: httpx.Request, location: str, transport: Transport) -> Transport:
        """Points a request at `location`, and returns the transport for it.

        Another origin gets no token and no body, and TLS is never given up.
        """
        before, url = request.url, request.url.join(location)
        request.url = url
        if (url.scheme, url.netloc) == (before.scheme, before.netloc):
            return transport
        if request.method != "GET" or url.scheme not in ("https", before.scheme):
            raise self._moved(request)
        request.headers.pop("authorization", None)
        request.headers["host"] = url.netloc.decode()
        elsewhere = Transport(url, self._ca_file)
        elsewhere.close()  # so that it keeps no connection
        return elsewhere

    def _moved(self, request: httpx.Request) -> Unavailable:
        return Unavailable(
            f"{self.url} redirects to {request.url.scheme}://{request.url.netloc.decode()}, which is sent no token "
            "and no input. If the server has moved there, connect to that address."
        )

    def _refusal(self, response: httpx.Response) -> CutlineError:
        """Turns a failed response, from the server or from a proxy, into the error to raise."""
        status = response.status_code
        try:
            body = self._read(response) if wire.VERSION in response.headers else self._body(response)
            reply = ErrorReply.model_validate_json(body)
            kind, message = error_class(reply.code), reply.message
        except ValidationError:  # a proxy in between, or not a Cutline server at all
            # Only a challenge to the very credentials that were sent is final. A captive portal's 403 will pass.
            scheme = self._headers.get("authorization", "").partition(" ")[0].lower()
            challenge = response.headers.get("www-authenticate", "").lower()
            refused = status == 401 and scheme and scheme in challenge
            kind = Unauthorized if refused else {413: TooLarge, 429: Overloaded}.get(status, Unavailable)
            said = f"{status} {response.reason_phrase[:80]}"
            message = f"{self.url} answered {said}, and not as a Cutline server does. {_ADVICE}"
        if status >= 500 or status in (408, 429):
            return (kind if issubclass(kind, Unavailable) else Unavailable)(message, _retry_after_s(response))
        if kind is WeightsMismatch and self.follows:
            self.outdated.set()
            return Outdated(f"The server has a new version of {self.name}, which this device is fetching.")
        return kind(message)

    def _foreign(self, why: str) -> Unavailable:
        return Unavailable(
            f"{self.url} did not answer as a Cutline server does ({why.rstrip('.')}). {_ADVICE}"
        )

    def _check_version(self, response: httpx.Response) -> None:
        if (spoken := response.headers.get(wire.VERSION)) is None:  # such as a captive portal's page
            raise self._foreign(f"the reply has no {wire.VERSION} header")
        if spoken != _WIRE:
            raise wire.WireMismatch.between(_WIRE, spoken)

    def _read(self, response: httpx.Response, max_bytes: int = _MAX_JSON_BYTES) -> bytearray:
        """Returns the whole body, after checking its wire version and its checksum."""
        self._check_version(response)
        body = self._body(response, max_bytes)
        if response.headers.get(wire.CHECKSUM) != wire.checksum(body):
            raise Damaged(
                f"The reply from {self.url} was damaged on its way, and does not match its checksum. Try again."
            )
        return body

    def _body(self, response: httpx.Response, max_bytes: int = _MAX_JSON_BYTES) -> bytearray:
        body = bytearray()
        for chunk in self._chunks(response):
            body += chunk
            if len(body) > min(max_bytes, max(response.num_bytes_downloaded, _MAX_UNPACKED_BYTES)):
                raise self._foreign(f"the reply is too large, at over {len(body):,} bytes")
        return body

    def _chunks(self, response: httpx.Response) -> Iterator[bytes]:
        """Yields the body's chunks, unpacked. It refuses nested encodings, with which one chunk could fill the memory."""
        encoding = response.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "zstd"):
            raise self._foreign(f"the reply's encoding is {encoding[:40]!r}")
        return response.iter_raw() if encoding == "identity" else response.iter_bytes()

    def _ask(
        self,
        kind: type[Parsed],
        method: str,
        url: str,
        deadline: Deadline,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
    ) -> Parsed:
        with self._open(method, url, deadline, headers, body) as response:
            answer = self._read(response)
        try:
            return kind.model_validate_json(answer)
        except ValidationError as error:
            raise self._foreign(one_line(error)) from None

    def info(self, deadline: Deadline = NO_DEADLINE, version: str | None = None) -> ModelInfo:
        version = version or self.version
        url = self._model + (f"?version={quote(version)}" if version else "")
        return self._ask(ModelInfo, "GET", url, deadline, headers=_COMPRESSED)

    def report(self, report: DeviceReport, deadline: Deadline) -> ModelVersions:
        body = report.model_dump_json().encode()
        return self._ask(ModelVersions, "POST", f"{self.url}/devices", deadline, body, _JSON)

    def plan(self, query: Mapping[str, Any]) -> PlanReport:
        params = {"model": self.name, **{key: value for key, value in query.items() if value is not None}}
        url = f"{self.url}/partition/best?{urlencode(params, doseq=True)}"
        try:
            return self._ask(PlanReport, "GET", url, NO_DEADLINE)
        except NoProfile as error:  # the server does not know by which address it is reached
            raise NoProfile(str(error).replace("--server URL", f"--server {self.url}")) from None

    def profile(
        self, edge: str, engine: str, device: str, version: str, deadline: Deadline
    ) -> Profile | None:
        query = urlencode({"engine": engine, "device": device, "version": version})
        try:
            return self._ask(Profile, "GET", f"{self._profile_url(edge)}?{query}", deadline)
        except NotFound:
            return None

    def register(self, profile: Profile, deadline: Deadline = NO_DEADLINE) -> None:
        body = profile.model_dump_json().encode()
        with self._open("PUT", self._profile_url(profile.edge), deadline, _JSON, body) as response:
            self._read(response)

    def _profile_url(self, edge: str) -> str:
        return f"{self._model}/profiles/{quote(edge, safe='')}"

    def download(self, file: str, version: str, wanted: range | None, deadline: Deadline) -> Iterator[bytes]:
        """Yields a file's `wanted` bytes, and perhaps those after them. With None it yields all, which travel compressed."""
        headers = _COMPRESSED if wanted is None else {"range": f"bytes={wanted.start}-{wanted.stop - 1}"}
        url = f"{self._model}/files/{quote(file)}?version={quote(version)}"
        with self._open("GET", url, deadline, headers) as response:
            if not response.history:  # a redirect may lead to a plain file server
                self._check_version(response)
            # A proxy may ignore the range.
            skip = wanted.start if wanted and response.status_code != 206 else 0
            for chunk in self._chunks(response):
                yield chunk[skip:]
                skip = max(skip - len(chunk), 0)

    def probe(self, size_bytes: int, deadline: Deadline) -> Trip:
        """Times an upload of this many bytes. They are random, in case the link compresses."""
        body, started = os.urandom(size_bytes), time.perf_counter()
        reply = self._ask(ProbeReply, "POST", f"{self.url}/probe", deadline, body)
        taken_ms = (time.perf_counter() - started) * 1000
        return Trip(started, size_bytes, 0, taken_ms, reply.receive_ms, 0, reply.queue_ms)


def _retry_after_s(response: httpx.Response) -> float | None:
    text = response.headers.get("retry-after", "")
    try:
        seconds = float(text) if text[:1].isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(seconds, 0), 3600)
