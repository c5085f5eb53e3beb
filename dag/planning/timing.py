"""Predicts how long a plan takes under given conditions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

from dag.planning.energy import Power
from dag.planning.plan import Pass, Plan, Transfer
from shared.codecs import SOURCE
from shared.options import Link


class Times(NamedTuple):
    """The stages of a call, predicted or measured. `server_ms` includes decoding."""

    device_ms: float = 0
    encode_ms: float = 0
    upload_ms: float = 0
    round_trip_ms: float = 0
    queue_ms: float = 0
    server_ms: float = 0
    download_ms: float = 0

    @property
    def total_ms(self) -> float:
        return sum(self)

    @property
    def busy_ms(self) -> float:
        """The time of the device's own work."""
        return self.device_ms + self.encode_ms

    @property
    def reply_ms(self) -> float:
        """The time from the upload's end to the reply's end."""
        return self.round_trip_ms + self.queue_ms + self.server_ms + self.download_ms

    @property
    def slowest_ms(self) -> float:
        """The time of the slowest of the stages that overlap in a stream."""
        return max(self.busy_ms, self.upload_ms, self.server_ms + self.queue_ms, self.download_ms)

    def energy_mj(self, power: Power) -> float:
        waiting_ms = self.round_trip_ms + self.queue_ms + self.server_ms
        return (
            self.busy_ms * power.compute
            + self.upload_ms * power.upload
            + waiting_ms * power.wait
            + self.download_ms * power.download
        )

    def stages(self) -> dict[str, float]:
        """Returns the times by the names that `Result.timings` and a plan's `predicted_ms` use."""
        return dict(zip((*STAGES, "total"), (*self, self.total_ms), strict=True))


STAGES = [field.removesuffix("_ms") for field in Times._fields]


class SourceCost(NamedTuple):
    """The costs of an input that is still a photo's file or a video's packets, which one end must decode."""

    size_bytes: float
    device_ms: float
    server_ms: float
    reply_bytes: float = math.inf  # if the server is asked for the postprocessed output alone


@dataclass(frozen=True)
class Conditions:
    """The link, and how far the present differs from the profiles."""

    link: Link
    queue_ms: float = 0
    device_factor: float = 1  # 2 when the device runs at half its profiled speed
    server_factor: float = 1
    size_factor: float = 1  # the inputs' size over the example's
    rows: int = 1  # in a call's batch
    source: SourceCost | None = None
    is_measured: bool = False  # the round trip was timed with real requests, and is not just the wire's

    @property
    def call_share(self) -> float:
        """The share of each end's fixed cost to add. Half of it is HTTP, which a measured round trip includes."""
        return 0.5 if self.is_measured else 1


def pass_times(one: Pass, now: Conditions, share: float = 1, trips: float = 1) -> Times:
    """Predicts one pass's stages, for `share` of the call's rows and `trips` requests."""
    size = now.size_factor * share
    device, server = now.device_factor * size, now.server_factor * size
    source, up, down = now.source, one.up, one.down
    decode_ms = source.device_ms * now.device_factor * trips if source else 0
    if one.local:
        return Times(device_ms=one.device_ms * device + decode_ms)
    if source and one.codec is SOURCE:  # its figures are the call's own, and the others are the example's
        decode_ms, whole = 0, now.size_factor
        up = Transfer(source.size_bytes / whole, 0, source.server_ms / whole)
        down = Transfer(source.reply_bytes / whole) if source.reply_bytes < math.inf else down
    calls = trips * now.call_share
    return Times(
        device_ms=one.device_ms * device + decode_ms,
        encode_ms=max(up.device_ms + down.device_ms, 0) * device
        + one.device_call_ms * now.device_factor * calls,
        upload_ms=now.link.upload_ms(max(up.size_bytes, 0) * size),
        round_trip_ms=now.link.rtt_ms * trips,
        queue_ms=now.queue_ms * trips,
        server_ms=max(one.server_ms + up.server_ms + down.server_ms, 0) * server + one.server_call_ms * calls,
        download_ms=now.link.download_ms(max(down.size_bytes, 0) * size),
    )


def redo_shares(plan: Plan, now: Conditions) -> tuple[float, float]:
    """Returns the expected shares of rows and of calls that are redone."""
    if plan.check is None:
        return 0, 0
    row = plan.check.redo_share
    call = 1 - (1 - row) ** now.rows
    return row if plan.check.by_row else call, call


def plan_times(plan: Plan, now: Conditions, redo_weight: float = 1) -> Times:
    """Predicts the mean time of each stage over many calls, redos included."""
    first = pass_times(plan.first, now)
    if plan.redo is None:
        return first
    rows, calls = (share * redo_weight for share in redo_shares(plan, now))
    if plan.redoes_on_server:
        second = Times(server_ms=plan.redo.server_ms * now.server_factor * now.size_factor * rows)
    else:
        second = pass_times(plan.redo, now, rows, calls)
    return Times(*map(add, first, second))


def sent_bytes(plan: Plan, now: Conditions) -> float:
    """Predicts the mean upload over many calls, redos included."""
    rows, _ = redo_shares(plan, now)
    again = plan.redo.up.size_bytes if plan.redo and not plan.redoes_on_server else 0
    return (plan.first.up.size_bytes + again * rows) * now.size_factor
