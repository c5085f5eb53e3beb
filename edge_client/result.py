"""What a call gives besides its output: how the answer was made, and where the time went."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dag.planning.timing import Times
from edge_client.adapt.records import Attempt, Record
from edge_client.session import Session
from shared import codecs


@dataclass(frozen=True)
class Result:
    """A call's output, with the cut, codec and engines of its first pass, and the bytes and times of all its passes."""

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


def result_of(session: Session, output: Any, record: Record, total_ms: float) -> Result:
    attempts, first = record.attempts, record.attempts[0]
    one = first.decision.plan.first
    codec = codecs.PIXELS if one.codec is codecs.SOURCE and not first.decision.size.source else one.codec
    is_declined = not codec.exact and first.codecs and codec.name not in first.codecs
    return Result(
        output=output,
        cut=session.cut_name(one.cut),
        codec=first.codecs[0] if is_declined else codec.name,
        engines={
            "device": first.engine if one.device or not first.reply else None,
            "server": first.reply.engine if first.reply else None,
        },
        bytes_sent=sum(attempt.sent_bytes for attempt in attempts),
        ran_locally=not any(attempt.reply for attempt in attempts),
        timings=_times(attempts, total_ms).stages(),
        fallback=record.fallback,
        redone=record.redone,
        version=session.bundle.fingerprint if session.bundle else None,
    )


def _times(attempts: list[Attempt], total_ms: float) -> Times:
    coding = waited = server = upload = queue = download = 0.0
    for attempt in attempts:
        coding, waited = coding + attempt.coding_ms, waited + attempt.waited_ms
        if attempt.reply and (trip := attempt.trip):
            server, queue = server + attempt.reply.server_ms, queue + trip.queue_ms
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
