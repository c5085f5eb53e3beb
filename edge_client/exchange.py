"""One call along one route: the head, the request, and the result with its timings."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dag.graph.cuts import Cut
from dag.graph.structure import Structure
from edge_client.network.remote import Remote, Trip
from edge_client.network.transport import Patience
from edge_client.runners.base import Call, Runner
from edge_client.stream import Turn
from shared import codecs, wire
from shared.errors import BadMessage, CutlineError, DeadlineExceeded, ReplayDiverged, TooLarge, Unavailable

_RETRY_PAUSES_S = (0.05, 0.4)  # only where the device cannot finish by itself
_MAX_REPLY_BYTES = 2**32


@dataclass(frozen=True)
class Result:
    output: Any
    cut: str
    codec: str
    engines: dict[str, str | None]  # of the "device" and of the "server"; None where it computed nothing
    bytes_sent: int
    ran_locally: bool  # the server computed none of the answer
    timings: dict[str, float]  # milliseconds by stage, with the keys of a plan's `predicted_ms`
    fallback: str | None = None  # why the device finished a call that was meant for the server


class Exchange:
    """`allow_s` gives the seconds that the server may take, from the request's size in bytes.

    `turn`, if given, is held while the device computes and released while it waits, so that frames overlap.
    """

    def __init__(
        self,
        runner: Runner,
        remote: Remote,
        cut: Cut,
        codec: str,
        allow_s: Callable[[int], float],
        fallback: bool = False,
        patience: Patience | None = None,
        turn: Turn | None = None,
    ) -> None:
        self._runner, self._remote, self._allow_s, self._fallback = runner, remote, allow_s, fallback
        self.cut, self.codec = cut, "raw" if cut.local else codec
        self._patience, self._turn = patience or Patience(), turn
        self.reply: wire.Reply | None = None
        self.trip: Trip | None = None
        self.failure: CutlineError | None = None
        self.sent_bytes = 0
        self.started = self.head_ms = self.coding_ms = self.waited_ms = 0.0

    def run(self, call: Call, fallback_reason: str | None = None) -> Result:
        self._shapes = call.shapes
        self._hold(True)
        self.started = time.perf_counter()
        try:
            output = self._runner.run(self.cut, call, self._ask)
            self._settle()
        finally:
            self._hold(False)
        total_ms = (time.perf_counter() - self.started) * 1000
        if not self.sent_bytes:
            self.head_ms = total_ms
        engine = self._runner.engine if len(self.cut.device) > 1 or not self.reply else None
        engines = {"device": engine, "server": self.reply.engine if self.reply else None}
        reason = str(self.failure) if self.failure else fallback_reason
        return Result(
            output,
            self.cut.name,
            self.codec,
            engines,
            self.sent_bytes,
            not self.reply,
            self._timings(total_ms),
            reason,
        )

    def _settle(self) -> None:
        if self._runner.device.type == "cuda":
            torch.cuda.synchronize(self._runner.device)

    def _hold(self, wanted: bool) -> None:
        if self._turn:
            self._turn.hold(wanted)
        if wanted and self._patience.cancelled.is_set():
            self._hold(False)
            raise Unavailable("The call was cancelled.")

    def _ask(self, values: Sequence[Any], trace: list[Any] | None) -> tuple[list[Any], Structure] | None:
        self._settle()
        asked = time.perf_counter()
        self.head_ms = (asked - self.started) * 1000
        if len(values) > wire.MAX_TENSORS:
            raise TooLarge(
                f"The cut {self.cut.name!r} sends {len(values):,} tensors; the limit is {wire.MAX_TENSORS:,}."
            )
        records = [codecs.encode(value, self.codec) for value in values]
        allowed_s = self._allow_s(sum(map(codecs.encoded_bytes, records)))
        self._patience.until = time.perf_counter() + allowed_s
        request = wire.Request(
            fingerprint=self._runner.bundle.fingerprint,
            cut=self.cut.key,
            codec=self.codec,
            shapes=self._shapes,
            tensors=records,
            timeout_ms=max(allowed_s, 0) * 1000,
            trace=trace,
        )
        body = wire.pack(request)
        self.sent_bytes = len(body)
        sent = time.perf_counter()
        self.coding_ms = (sent - asked) * 1000
        self._hold(False)
        try:
            reply, trip = self._send(body)
            answered = time.perf_counter()
            leaves = self._decode(reply, trace is None)
        except (Unavailable, ReplayDiverged) as error:
            self.failure, self.waited_ms = error, (time.perf_counter() - sent) * 1000
            if not self._fallback:
                raise
            self._hold(True)
            return None
        self.reply, self.trip, self.waited_ms = reply, trip, (answered - sent) * 1000
        self.coding_ms += (time.perf_counter() - answered) * 1000
        return leaves, reply.structure

    def _send(self, body: bytes) -> tuple[wire.Reply, Trip]:
        for pause_s in () if self._fallback else _RETRY_PAUSES_S:
            try:
                return self._remote.infer(body, self._patience)
            except Unavailable as error:
                wait_s = max(pause_s, error.retry_after_s or 0)
                if (
                    isinstance(error, DeadlineExceeded)
                    or wait_s >= self._patience.left_s
                    or self._patience.cancelled.wait(wait_s)
                ):
                    raise
        return self._remote.infer(body, self._patience)

    def _decode(self, reply: wire.Reply, counted: bool) -> list[Any]:
        try:
            if counted and len(reply.tensors) != len(self.cut.returned):
                raise BadMessage(f"It has {len(reply.tensors)} tensors instead of {len(self.cut.returned)}.")
            return codecs.decode(reply.tensors, _MAX_REPLY_BYTES)
        except (BadMessage, TooLarge) as error:
            raise Unavailable(f"The server's reply is damaged. {error}") from error

    def _timings(self, total_ms: float) -> dict[str, float]:
        upload = download = queue = server = 0.0
        if self.reply and self.trip:
            upload, download, queue = self.trip.receive_ms, self.trip.download_ms, self.reply.queue_ms
            server = self.reply.server_ms - queue
        return {
            "device": total_ms - self.coding_ms - self.waited_ms,
            "encode": self.coding_ms,
            "upload": upload,
            "round_trip": max(self.waited_ms - upload - queue - server - download, 0),
            "queue": queue,
            "server": server,
            "download": download,
            "total": total_ms,
        }
