"""How long a plan takes under given conditions."""

from __future__ import annotations

from dataclasses import dataclass
from operator import add

from dag.planning.candidates import Candidate
from dag.planning.energy import Power
from shared.messages import Stages
from shared.options import Link

Times = tuple[float, ...]  # milliseconds in the order of `Stages`, without the total


@dataclass(frozen=True)
class Conditions:
    """The link, and how far the present differs from the profiles and the calibration."""

    link: Link
    queue_ms: float = 0
    device_factor: float = 1  # 2 when the device runs at half its profiled speed
    server_factor: float = 1
    size_factor: float = 1  # the inputs' size over the example's
    rows: int = 1  # in a call's batch
    redo_factor: float = 1  # 2 when twice as many rows are too close to call as among the samples


def pass_times(candidate: Candidate, now: Conditions, share: float = 1, trips: float = 1) -> Times:
    """Of the first pass alone, for `share` of the call's rows."""
    size = now.size_factor * share
    device = now.device_factor * size
    if candidate.local:
        return candidate.device_ms * device, 0, 0, 0, 0, 0, 0
    up, down, (device_call_ms, server_call_ms) = candidate.up, candidate.down, candidate.call_ms
    return (
        candidate.device_ms * device,
        max(up.device_ms + down.device_ms, 0) * device + device_call_ms * now.device_factor * trips,
        now.link.upload_ms(max(up.size_bytes, 0) * size),
        now.link.rtt_ms * trips,
        now.queue_ms * trips,
        max(candidate.server_ms + up.server_ms + down.server_ms, 0) * now.server_factor * size
        + server_call_ms * trips,
        now.link.download_ms(max(down.size_bytes, 0) * size),
    )


def redo_shares(candidate: Candidate, now: Conditions) -> tuple[float, float]:
    """The expected shares of rows and of calls that are redone."""
    if candidate.redo is None:
        return 0, 0
    row = min(candidate.redo.check.redo_share * now.redo_factor, 1)
    call = 1 - (1 - row) ** now.rows
    return row if candidate.redo.by_row else call, call


def stage_times(candidate: Candidate, now: Conditions) -> Times:
    """As expected over many calls, redos included."""
    first = pass_times(candidate, now)
    if candidate.redo is None:
        return first
    surer, (rows, calls) = candidate.redo.plan, redo_shares(candidate, now)
    if candidate.redoes_on_server:
        second: Times = (0, 0, 0, 0, 0, surer.server_ms * now.server_factor * now.size_factor * rows, 0)
    else:
        second = pass_times(surer, now, rows, calls)
    return tuple(map(add, first, second))


def sent_bytes(candidate: Candidate, now: Conditions) -> float:
    """As expected over many calls, redos included."""
    again = candidate.redo.plan.up.size_bytes if candidate.redo and not candidate.redoes_on_server else 0
    return (candidate.up.size_bytes + again * redo_shares(candidate, now)[0]) * now.size_factor


def predict(candidate: Candidate, now: Conditions) -> Stages:
    times = stage_times(candidate, now)
    return Stages(**dict(zip(Stages.model_fields, (*times, sum(times)), strict=True)))


def slowest_stage_ms(times: Times) -> float:
    device, encode, up, _, queue, server, down = times
    return max(device + encode, up, server + queue, down)


def weighted(times: Times, power: Power) -> float:
    device, encode, up, round_trip, queue, server, down = times
    return (
        (device + encode) * power.compute
        + up * power.upload
        + (round_trip + queue + server) * power.wait
        + down * power.download
    )
