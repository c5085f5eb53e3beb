"""One call, from its arguments to its result."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from edge_client.routing.plan import Attempt, Decision, Record

if TYPE_CHECKING:
    from dag.bundle.calls import Arguments
    from edge_client.heads.base import Call
    from edge_client.reporter import Reporter
    from edge_client.session import Session
    from edge_client.stream import Slot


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
    version: str | None = (
        None  # the bundle's fingerprint; None until a client with its own model has found it
    )


class _Pass(NamedTuple):
    output: Any
    close_rows: list[int]  # those that still need a redo
    engine: str
    decision: Decision
    attempt: Attempt


def run_call(session: Session, arguments: Arguments, slot: Slot, reporter: Reporter | None) -> Result:
    """The caller holds `slot`. It is given up while the server works, so that a stream's frames overlap."""
    runner, router, started = session.runner, session.router, time.perf_counter()
    call = runner.bind(arguments)
    session.inputs.notice(call)
    first = _run_pass(session, call, router.choose(call.size, slot.use, call.change), slot, started)
    passes, output = [first], first.output
    if first.close_rows:
        slot.acquire()
        again, merge = runner.rows_of(call, first.close_rows)
        decision = router.choose_redo(
            first.decision, again.size, (session.server.deadline_ms or math.inf) - _ms_since(started)
        )
        passes.append(_run_pass(session, again, decision, slot, started))
        output = merge(output, passes[-1].output)
    result = _result(
        call.deliver(output), passes, started, session.bundle.fingerprint if session.bundle else None
    )
    if reporter:
        reporter.count(first.decision.plan, result.fallback is not None, result.redone)
    return result


def _run_pass(session: Session, call: Call, decision: Decision, slot: Slot, started: float) -> _Pass:
    runner, router, server, plan = session.runner, session.router, session.server, decision.plan
    head_ms, attempt, reply, close_rows = 0.0, Attempt(), None, []
    try:
        with runner.run(plan, call, decision.can_finish) as head:
            head_ms = _ms_since(decision.at)
            if head.crossing is not None:
                request = server.encode(decision, head.crossing, head.trace, started)
                slot.release()
                attempt, reply = server.finish(request, slot.cancelled)
            if reply:
                output = head.assemble(reply)
            elif attempt.error and not decision.survives(attempt.error):
                raise attempt.error
            else:
                slot.acquire()
                output = head.finish_locally()
        if plan.redo and not plan.redo.on_server and not attempt.error:  # a fallback's answer is exact
            close_rows = runner.close_rows(output, plan.redo)
    finally:
        router.learn(Record(decision, head_ms, attempt, len(close_rows) + attempt.redone_rows))
    return _Pass(output, close_rows, head.engine, decision, attempt)


def _ms_since(moment: float) -> float:
    return (time.perf_counter() - moment) * 1000


def _result(output: Any, passes: list[_Pass], started: float, version: str | None) -> Result:
    first, attempts = passes[0], [one.attempt for one in passes]
    plan, reasons = first.decision.plan, (one.attempt.error or one.decision.reason for one in passes)
    return Result(
        output=output,
        cut=plan.cut.name,
        codec=plan.codec.name,
        engines={
            "device": first.engine if plan.device_engine or not first.attempt.trip else None,
            "server": first.attempt.engine,
        },
        bytes_sent=sum(attempt.sent_bytes for attempt in attempts),
        ran_locally=not any(attempt.trip for attempt in attempts),
        timings=_stages(attempts, _ms_since(started)),
        fallback=next(map(str, filter(None, reasons)), None),
        redone=len(passes) > 1 or first.attempt.redone_rows > 0,
        version=version,
    )


def _stages(attempts: list[Attempt], total_ms: float) -> dict[str, float]:
    coding = waited = server = upload = queue = download = 0.0
    for attempt in attempts:
        coding, waited, server = (
            coding + attempt.coding_ms,
            waited + attempt.waited_ms,
            server + attempt.server_ms,
        )
        if trip := attempt.trip:
            upload, queue, download = (
                upload + trip.receive_ms,
                queue + trip.queue_ms,
                download + trip.download_ms,
            )
    return {
        "device": total_ms - coding - waited,
        "encode": coding,
        "upload": upload,
        "round_trip": max(waited - upload - server - download, 0),
        "queue": queue,
        "server": server - queue,
        "download": download,
        "total": total_ms,
    }
