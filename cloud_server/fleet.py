"""What the devices last reported about themselves."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shared.messages import DeviceReport, DeviceStatus

MAX_DEVICES = 10_000
_RECENT_CALLS = 1000  # the shares are running means over about this many


class _Row(NamedTuple):
    report: DeviceReport
    seen_at: float = 0
    calls: int = 0
    fallback_share: float = 0
    redo_share: float = 0


class Fleet:
    """A row for each device and model. Past the limit, the longest silent are forgotten. The event loop's alone."""

    def __init__(self) -> None:
        self._rows: OrderedDict[tuple[str, str], _Row] = OrderedDict()

    def add(self, report: DeviceReport) -> None:
        key = report.name, report.model
        before = self._rows.pop(key, _Row(report))
        weight = min(before.calls, _RECENT_CALLS)

        def share(old: float, count: int) -> float:
            return (old * weight + count) / (weight + report.calls) if report.calls else old

        self._rows[key] = _Row(
            report,
            time.monotonic(),
            before.calls + report.calls,
            share(before.fallback_share, report.fallbacks),
            share(before.redo_share, report.redos),
        )
        if len(self._rows) > MAX_DEVICES:
            self._rows.popitem(last=False)

    def statuses(self, current: Mapping[str, str], model: str | None) -> Iterator[DeviceStatus]:
        """The last heard first. `current` has each model's fingerprint."""
        now = time.monotonic()
        for report, seen_at, calls, fallback_share, redo_share in reversed(self._rows.values()):
            if model in (None, report.model):
                yield DeviceStatus(
                    **report.model_dump(exclude={"calls"}),
                    calls=calls,
                    current=current.get(report.model) == report.version,
                    seen_s_ago=round(now - seen_at, 1),
                    fallback_share=fallback_share,
                    redo_share=redo_share,
                )
