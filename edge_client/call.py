"""One call, from its arguments to its result."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from edge_client.routing.plan import Attempt, Record

if TYPE_CHECKING:
    from dag.bundle.calls import Arguments
    from edge_client.session import Session
    from edge_client.stream import Slot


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


def run_call(session: Session, arguments: Arguments, slot: Slot) -> Result:
    """The caller holds `slot`. It is given up while the server works, so that a stream's frames overlap."""
    runner, router, server = session.runner, session.router, session.server
    started, head_ms, attempt, reply = time.perf_counter(), 0.0, Attempt(), None
    call = runner.bind(arguments)
    session.inputs.notice(call)
    decision = router.choose(call.size, slot.use)
    try:
        with runner.run(decision.plan, call, decision.can_finish) as head:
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
    finally:
        router.learn(Record(decision, head_ms, attempt))
    return Result(
        output=output,
        cut=decision.plan.cut.name,
        codec=decision.plan.codec.name,
        engines={
            "device": head.engine if decision.plan.device_engine or not reply else None,
            "server": attempt.engine,
        },
        bytes_sent=attempt.sent_bytes,
        ran_locally=not reply,
        timings=_stages(attempt, _ms_since(started)),
        fallback=str(attempt.error) if attempt.error else decision.reason,
    )


def _ms_since(moment: float) -> float:
    return (time.perf_counter() - moment) * 1000


def _stages(attempt: Attempt, total_ms: float) -> dict[str, float]:
    trip = attempt.trip
    upload, queue, download = (trip.receive_ms, trip.queue_ms, trip.download_ms) if trip else (0.0, 0.0, 0.0)
    return {
        "device": total_ms - attempt.coding_ms - attempt.waited_ms,
        "encode": attempt.coding_ms,
        "upload": upload,
        "round_trip": max(attempt.waited_ms - upload - attempt.server_ms - download, 0),
        "queue": queue,
        "server": attempt.server_ms - queue,
        "download": download,
        "total": total_ms,
    }
