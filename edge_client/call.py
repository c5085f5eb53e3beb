"""One call, from its arguments to its result: a pass, the check, and perhaps a second pass."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from dag.answers import Findings
from dag.engines.rows import Checked, Rows, redo_close_rows
from dag.graph.structure import flatten, unflatten
from dag.planning.timing import Times
from edge_client.audits import audit
from edge_client.heads.base import Reply
from edge_client.network.remote import MAX_REPLY_BYTES, Outdated, Trip
from edge_client.routing.auditing import AuditingRouter
from edge_client.routing.deadlines import NO_FALLBACK, PINNED, PLANNED
from edge_client.routing.records import OWN_FAULTS, REFUSALS, Decision, Record
from edge_client.stream import Slot
from shared import codecs, wire
from shared.errors import BadMessage, CutlineError, Overloaded, ReplayDiverged, TooLarge, Unavailable

if TYPE_CHECKING:
    from dag.bundle.calls import Arguments
    from edge_client.heads.base import Call, Head
    from edge_client.network.transport import Deadline
    from edge_client.pictures.call import PictureCall
    from edge_client.session import Session

_RETRY_PAUSES_S = (0.05, 0.4)  # only where the device cannot finish by itself


@dataclass(frozen=True)
class Result:
    """`cut`, `codec` and `engines` are those of the first pass. The bytes and the times include a redo's."""

    output: Any
    cut: str
    codec: str
    engines: dict[str, str | None]  # of the "device" and of the "server"; None where it computed nothing
    bytes_sent: int
    ran_locally: bool  # the server computed none of the answer
    timings: dict[str, float]  # milliseconds by stage, with the keys of a plan's `predicted_ms`
    fallback: str | None = None  # why the device finished a call that was meant for the server
    redone: bool = False  # a draft was too close to call, and a surer pass answered
    # The bundle's fingerprint. It is None until a client with its own model has found it.
    version: str | None = None
    index: int | None = None  # in a stream, which of the inputs this answers, counted from 0


class Elsewhere(Exception):
    """The server failed, and the whole call is to be made again on another."""


class _Limits(NamedTuple):
    until: float = math.inf  # the caller's own deadline, by perf_counter
    has_spare: bool = False  # another server can take the call


def run_call(
    session: Session, given: Arguments | PictureCall, slot: Slot, started: float, has_spare: bool = False
) -> Result:
    """The caller holds `slot`. It is given up while the server works, so that a stream's frames overlap."""
    runner, router = session.runner, session.router
    if has_spare and router.health.state != "up":
        raise Elsewhere
    limits = _Limits(started + (session.deadline_ms or math.inf) / 1000, has_spare)
    call = runner.bind(given) if isinstance(given, tuple) else given.bind(session)
    if not call.source:
        session.inputs.notice(call)
    decision = router.choose(
        call.size, slot.use, call.change, not isinstance(given, tuple) and given.is_exact
    )
    records, plan = [Record(decision)], decision.plan

    def run(decision: Decision, call: Call) -> Any:
        records.append(Record(decision))
        return _run_pass(session, call, records[-1], slot, limits)

    def redo(rows: Rows) -> list[Any]:
        slot.acquire()
        again = runner.rows_of(call, rows)
        return flatten(
            run(router.choose_redo(decision, again.size, -_ms_since(limits.until)), again), arrays=True
        )[0]

    output, first = _run_pass(session, call, records[0], slot, limits), records[0]
    checked = Checked(*first.reply.checked) if first.reply and first.reply.checked else None
    if plan.check and session.bundle and not plan.redoes_on_server and not first.error:  # a fallback is exact
        bundle, (drafted, structure) = session.bundle, flatten(output, arrays=True)
        merged, checked = redo_close_rows(
            bundle,
            bundle.graph.outputs,
            call.size.shapes,
            drafted,
            plan.check.scores,
            plan.check.margin,
            redo,
        )
        output = unflatten(structure, merged) if checked.errors else output
    if isinstance(router, AuditingRouter) and not first.error:
        output = audit(session, call, first, output, checked, slot, run, partial(_run_aside, session))
    return _result(
        session, call.deliver(output), records, len(records) > 1 or bool(checked and checked.errors), started
    )


def _run_aside(session: Session, decision: Decision, call: Call) -> Any:
    return _run_pass(session, call, Record(decision), Slot(), _Limits())


def _run_pass(session: Session, call: Call, record: Record, slot: Slot, limits: _Limits) -> Any:
    """The model's output."""
    decision, runner = record.decision, session.runner
    try:
        if call.source and decision.plan.first.codec is not codecs.SOURCE:
            call = call.source.decoded()._replace(is_redo=call.is_redo)
        begun = time.perf_counter()
        with runner.run(decision.plan, call, decision.can_finish) as head:
            record.head_ms, record.engine = _ms_since(begun), head.engine
            if head.crossing is not None and (
                reply := _ask_server(session, head, call.source, record, slot, limits)
            ):
                return (
                    Findings(reply.values)
                    if call.source and call.source.asks_findings
                    else head.assemble(reply)
                )
            if (
                record.error
                and limits.has_spare
                and not isinstance(record.error, (*OWN_FAULTS, ReplayDiverged))
            ):
                raise Elsewhere
            if record.error and (not decision.can_finish or isinstance(record.error, REFUSALS + OWN_FAULTS)):
                raise record.error
            slot.acquire()
            if not call.source:
                return head.finish_locally()
        with runner.run(session.router.local, call.source.decoded(), with_tail=True) as head:
            return head.finish_locally()
    finally:
        session.router.learn(record)


def _ask_server(
    session: Session, head: Head, source: PictureCall | None, record: Record, slot: Slot, limits: _Limits
) -> Reply | None:
    """The server's part of the answer. If there is none, the record's error says why."""
    assert session.bundle is not None and head.crossing is not None
    decision, begun, first = record.decision, time.perf_counter(), record.decision.plan.first
    if len(head.crossing) > wire.MAX_TENSORS:
        raise TooLarge(
            f"The cut {first.cut!r} sends {len(head.crossing):,} tensors; the limit is {wire.MAX_TENSORS:,}."
        )
    ask = partial(_exchange, session, record, slot, limits, begun)
    try:
        if source:
            reply = source.send(ask, decision)
        else:
            tensors = [codecs.encode(value, first.codec) for value in head.crossing]
            wait_s = decision.wait_s(sum(map(codecs.encoded_bytes, tensors)))
            reply = ask(wait_s, shapes=decision.size.shapes, tensors=tensors, trace=head.trace)
        answered_at, is_free = time.perf_counter(), head.trace or (source and source.asks_findings)
        values = _decode(reply, None if is_free else len(session.bundle.cut(first.cut).returned))
    except CutlineError as error:
        if slot.cancelled.is_set():
            raise Unavailable("The call was cancelled.") from None
        error.__cause__ = error.__context__ = None  # their frames would keep the request until a collection
        record.error, record.trip = error.with_traceback(None), None
        return None
    record.reply, record.coding_ms = reply, record.coding_ms + _ms_since(answered_at)
    return Reply(values, reply.structure)


def _exchange(
    session: Session, record: Record, slot: Slot, limits: _Limits, begun: float, wait_s: float, **fields: Any
) -> wire.Reply:
    """One request, whose reply is expected after `wait_s`."""
    assert session.bundle is not None
    decision, bundle, traffic = record.decision, session.bundle, session.router.traffic
    until, has_spare = limits
    # In a stream, one missed deadline would bring all the frames in flight to the device.
    is_patient = session.router.setup.cut or not decision.can_finish or slot.use == "stream"
    allowance = NO_FALLBACK if not (decision.can_finish or has_spare) else PINNED if is_patient else PLANNED
    timeout_s = (
        until - time.perf_counter() if until < math.inf else allowance.seconds(traffic.wait_s + wait_s)
    )
    fields |= {
        "is_drafting": session.router.setup.goal.min_agreement is not None,
        "aside": decision.is_aside or None,
    }
    body = wire.pack(
        decision.plan.request(bundle, bundle.served, timeout_ms=max(timeout_s, 0) * 1000, **fields)
    )
    record.sent_bytes, sent_at = record.sent_bytes + len(body), time.perf_counter()
    record.coding_ms = _ms_since(begun) - record.waited_ms
    slot.release()

    def left_s() -> float:
        ends = until if until < math.inf else traffic.deadline(allowance, sent_at, wait_s)
        return 0 if slot.cancelled.is_set() else ends - time.perf_counter()

    def first_try_s() -> float:
        """Its connection may be dead where a new one or another server would work, so it gets only a part of the time."""
        share = sent_at + (until - sent_at) / 3 if until < math.inf else 0
        return min(left_s(), max(traffic.deadline(PINNED, sent_at, wait_s), share) - time.perf_counter())

    try:
        with traffic.request(wait_s, sent_at):
            if decision.can_finish or has_spare:
                reply, record.trip = _send(session, body, first_try_s if has_spare else left_s)
            else:
                reply, record.trip = _send_with_retries(session, body, first_try_s, left_s, slot)
            traffic.heard(time.perf_counter())
        return reply
    finally:
        record.waited_ms += _ms_since(sent_at)


def _send(session: Session, body: bytes, deadline: Deadline) -> tuple[wire.Reply, Trip]:
    """No checksum covers the method, the address or the token, so a refusal of those counts only the second time."""
    try:
        return session.remote.infer(body, deadline)
    except (Unavailable, TooLarge, ReplayDiverged, *OWN_FAULTS):
        raise
    except CutlineError:
        return session.remote.infer(body, deadline)


def _send_with_retries(
    session: Session, body: bytes, first_try_s: Deadline, left_s: Deadline, slot: Slot
) -> tuple[wire.Reply, Trip]:
    """For a device that has no other way to an answer. It first pauses as an earlier Retry-After asked."""
    pause_s = session.router.health.not_before - time.perf_counter()
    failure: Unavailable = Overloaded(
        f"The server asked to be left alone for another {pause_s:.1f} s.", pause_s
    )
    deadline, pauses_s = first_try_s, list(_RETRY_PAUSES_S)
    while pause_s <= 0 or not (
        pause_s >= left_s() or session.remote.closed.is_set() or slot.cancelled.wait(pause_s)
    ):
        try:
            return _send(session, body, deadline)
        except Outdated:
            raise
        except Unavailable as error:
            failure, deadline = error, left_s
        if isinstance(failure, Overloaded) and slot.slow_down:
            slot.slow_down()  # the stream's own frames may be what fills the queue, so this uses up no try
            pauses_s.insert(0, _RETRY_PAUSES_S[-1])
        if not pauses_s:
            break
        pause_s = max(pauses_s.pop(0), failure.retry_after_s or 0)
    raise failure


def _decode(reply: wire.Reply, count: int | None) -> list[Any]:
    try:
        if count not in (None, len(reply.tensors)):
            raise BadMessage(f"It has {len(reply.tensors)} tensors instead of {count}.")
        return codecs.decode(reply.tensors, MAX_REPLY_BYTES)
    except (BadMessage, TooLarge) as error:
        raise Unavailable(f"The server's reply is damaged. {error}") from error


def _ms_since(moment: float) -> float:
    return (time.perf_counter() - moment) * 1000


def _result(session: Session, output: Any, records: list[Record], redone: bool, started: float) -> Result:
    first, one = records[0], records[0].decision.plan.first
    reasons = (record.error or record.decision.reason for record in records)
    return Result(
        output=output,
        cut=session.cut_name(one.cut),
        codec=(
            codecs.PIXELS if one.codec is codecs.SOURCE and not first.decision.size.source else one.codec
        ).name,
        engines={
            "device": first.engine if one.device or not first.reply else None,
            "server": first.reply.engine if first.reply else None,
        },
        bytes_sent=sum(record.sent_bytes for record in records),
        ran_locally=not any(record.reply for record in records),
        timings=_times(records, _ms_since(started)).stages(),
        fallback=next(map(str, filter(None, reasons)), None),
        redone=redone,
        version=session.bundle.fingerprint if session.bundle else None,
    )


def _times(records: list[Record], total_ms: float) -> Times:
    coding = waited = server = upload = queue = download = 0.0
    for record in records:
        coding, waited = coding + record.coding_ms, waited + record.waited_ms
        if record.reply and (trip := record.trip):
            server, queue = server + record.reply.server_ms, queue + trip.queue_ms
            upload, download = upload + trip.receive_ms, download + trip.download_ms
    return Times(
        device_ms=total_ms - coding - waited,
        encode_ms=coding,
        upload_ms=upload,
        round_trip_ms=max(waited - upload - server - download, 0),
        queue_ms=queue,
        server_ms=server - queue,
        download_ms=download,
    )
