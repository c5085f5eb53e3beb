"""The server as a call sees it: arrays go out, and come back within a deadline or not at all."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from dag.graph.nodes import Value
from dag.graph.structure import Structure
from edge_client.network.remote import MAX_REPLY_BYTES, Outdated, Remote, Trip
from edge_client.network.transport import Deadline
from edge_client.routing.deadlines import NO_FALLBACK, PINNED, PLANNED, Allowance, Traffic
from edge_client.routing.plan import OWN_FAULTS, Attempt, Decision, Plan
from shared import codecs, wire
from shared.calibration import INT8
from shared.errors import BadMessage, CutlineError, Overloaded, ReplayDiverged, TooLarge, Unavailable
from shared.messages import ModelInfo

_RETRY_PAUSES_S = (0.05, 0.4)  # only where the device cannot finish by itself


class Request(NamedTuple):
    decision: Decision
    body: bytes
    replayed: bool
    encode_ms: float
    until: float | None  # the caller's own deadline, by perf_counter


class Reply(NamedTuple):
    values: list[Any]
    structure: Structure


class Served(NamedTuple):
    info: ModelInfo
    outputs: Sequence[Value]


class Server:
    """Safe to use from several threads."""

    def __init__(self, remote: Remote, model: Served | None, deadline_ms: float | None, pinned: bool) -> None:
        """Without a `model` it can only be probed."""
        self._remote, self._model, self.deadline_ms = remote, model, deadline_ms
        self._with_fallback = PINNED if pinned else PLANNED
        self._lock = threading.Lock()
        self._traffic = Traffic()

    def _allowance(self, decision: Decision) -> Allowance:
        return self._with_fallback if decision.can_finish else NO_FALLBACK

    def _naming(self, plan: Plan) -> dict[str, Any]:
        """A request's fields that say which engines it needs."""
        assert self._model is not None
        info, precision = self._model.info, plan.precisions.server
        fields: dict[str, Any] = {
            "fingerprint": info.fingerprint,
            "cut": plan.cut.key,
            "precision": precision,
        }
        if precision == INT8 and info.calibration and info.calibration.int8:
            fields["ranges"] = info.calibration.int8.digest
        if plan.redo and plan.redo.on_server:
            fields["check"] = plan.cut.returned.index(self._model.outputs[plan.redo.scores]), plan.redo.margin
        return fields

    def encode(
        self, decision: Decision, values: Sequence[Any], trace: list[Any] | None, started: float
    ) -> Request:
        """`started` is when the call began, from which the caller's own deadline counts."""
        plan, begun = decision.plan, time.perf_counter()
        if len(values) > wire.MAX_TENSORS:
            raise TooLarge(
                f"The cut {plan.cut.name!r} sends {len(values):,} tensors; the limit is {wire.MAX_TENSORS:,}."
            )
        records = [codecs.encode(value, plan.codec) for value in values]
        until = None if self.deadline_ms is None else started + self.deadline_ms / 1000
        with self._lock:
            wait_s = self._traffic.wait_s + decision.wait_s(sum(map(codecs.encoded_bytes, records)))
        timeout_s = until - time.perf_counter() if until else self._allowance(decision).seconds(wait_s)
        message = wire.Request(
            **self._naming(plan),
            codec=plan.codec.name,
            shapes=[list(shape) for shape in decision.size.shapes],
            tensors=records,
            timeout_ms=max(timeout_s, 0) * 1000,
            trace=trace,
        )
        return Request(
            decision, wire.pack(message), trace is not None, (time.perf_counter() - begun) * 1000, until
        )

    def finish(self, request: Request, cancelled: threading.Event) -> tuple[Attempt, Reply | None]:
        """The server's part of the answer, or an attempt that says why there is none. Raises only if cancelled."""
        sent_at, sent_bytes = time.perf_counter(), len(request.body)
        try:
            reply, trip = self._send(request, sent_at, cancelled)
            answered_at = time.perf_counter()
            values = _decode(reply, None if request.replayed else len(request.decision.plan.cut.returned))
        except CutlineError as error:
            if cancelled.is_set():
                raise Unavailable("The call was cancelled.") from None
            waited_ms = (time.perf_counter() - sent_at) * 1000
            error.__cause__ = error.__context__ = (
                None  # their frames would keep the request until a collection
            )
            return Attempt(sent_bytes, request.encode_ms, waited_ms, error=error.with_traceback(None)), None
        coding_ms, waited_ms = (
            request.encode_ms + (time.perf_counter() - answered_at) * 1000,
            (answered_at - sent_at) * 1000,
        )
        attempt = Attempt(
            sent_bytes,
            coding_ms,
            waited_ms,
            trip,
            reply.engine,
            reply.compute_ms,
            reply.server_ms,
            None,
            reply.redone or 0,
        )
        return attempt, Reply(values, reply.structure)

    def _send(self, request: Request, sent_at: float, cancelled: threading.Event) -> tuple[wire.Reply, Trip]:
        decision, wait_s = request.decision, request.decision.wait_s(len(request.body))

        def by(allowance: Allowance) -> float:
            with self._lock:
                return self._traffic.deadline(allowance, sent_at, wait_s)

        def left_s() -> float:
            return (
                0
                if cancelled.is_set()
                else (request.until or by(self._allowance(decision))) - time.perf_counter()
            )

        def first_try_s() -> float:
            """Its connection may be dead where a new one would work, so it gets only a part of the time."""
            share = sent_at + (request.until - sent_at) / 3 if request.until else 0
            return min(left_s(), max(by(PINNED), share) - time.perf_counter())

        with self._lock:
            self._traffic.begin(wait_s, sent_at)
        try:
            if decision.can_finish:
                answer = self._infer(request.body, left_s)
            else:
                answer = self._with_retries(
                    request.body, decision.not_before - sent_at, first_try_s, left_s, cancelled
                )
            self._heard()
            return answer
        finally:
            with self._lock:
                self._traffic.end(wait_s)

    def _infer(self, body: bytes, deadline: Deadline) -> tuple[wire.Reply, Trip]:
        """No checksum covers the method, the address or the token, so a refusal of those counts only the second time."""
        try:
            return self._remote.infer(body, deadline)
        except (Unavailable, TooLarge, ReplayDiverged, *OWN_FAULTS):
            raise
        except CutlineError:
            return self._remote.infer(body, deadline)

    def _with_retries(
        self, body: bytes, pause_s: float, first_try_s: Deadline, left_s: Deadline, cancelled: threading.Event
    ) -> tuple[wire.Reply, Trip]:
        """For a device that has no other way to an answer. It first pauses as an earlier Retry-After asked."""
        failure: Unavailable = Overloaded(
            f"The server asked to be left alone for another {pause_s:.1f} s.", pause_s
        )
        for deadline, next_pause_s in zip((first_try_s, left_s, left_s), (*_RETRY_PAUSES_S, 0), strict=True):
            if pause_s > 0 and (
                pause_s >= left_s() or self._remote.closed.is_set() or cancelled.wait(pause_s)
            ):
                break
            try:
                return self._infer(body, deadline)
            except Outdated:
                raise
            except Unavailable as error:
                failure, pause_s = error, max(next_pause_s, error.retry_after_s or 0)
        raise failure

    def _heard(self) -> None:
        with self._lock:
            self._traffic.heard(time.perf_counter())

    def is_overdue(self) -> bool:
        with self._lock:
            return self._traffic.is_overdue(time.perf_counter())

    def probe(self, size_bytes: int, deadline: Deadline) -> Trip:
        trip = self._remote.probe(size_bytes, deadline)
        self._heard()
        return trip

    def warm(self, plan: Plan, deadline: Deadline) -> Trip:
        """Have the server make its engine for the plan's first pass."""
        return self._infer(wire.pack(wire.Request(**self._naming(plan), warm=True)), deadline)[1]


def _decode(reply: wire.Reply, count: int | None) -> list[Any]:
    try:
        if count not in (None, len(reply.tensors)):
            raise BadMessage(f"It has {len(reply.tensors)} tensors instead of {count}.")
        return codecs.decode(reply.tensors, MAX_REPLY_BYTES)
    except (BadMessage, TooLarge) as error:
        raise Unavailable(f"The server's reply is damaged. {error}") from error
