"""The devices that a server knows of: their tokens, their last reports, and the status that follows from those."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from shared.errors import BadInput, one_line
from shared.logs import BoundedLog
from shared.machine import write_atomically
from shared.messages import ACTIVE_S, DeviceReport, DeviceStatus, Status
from shared.tokens import Tokens, digest, read_tokens

MAX_DEVICES = 10_000
_RECENT_CALLS = 1000  # the shares are running means over about this many
_MISSED_REPORTS = 4  # a device is silent once it has missed this many in a row
_SAVE_EVERY_S = 300
_REVOKED_S = 7 * 86_400  # for this long, a revoked device is listed even if it has no report and no profile
_NO_DRAFTS = {
    "uncalibrated": "It makes no drafts, since its version is not calibrated.",
    "unlike_inputs": "Its drafts have stopped, since its inputs are unlike the calibration's.",
}


class Model(NamedTuple):
    """A served model's current version, and the devices that have a profile of it."""

    fingerprint: str
    edges: Collection[str]


class _Row(BaseModel):
    """A device's last report for one model, with its running totals. Times are UNIX seconds."""

    format_version: Literal[1] = 1
    report: DeviceReport
    seen_at: float = 0
    called_at: float = 0
    saved_at: float = 0
    calls: int = 0
    fallback_share: float = 0
    redo_share: float = 0

    def after(self, report: DeviceReport, now: float) -> _Row:
        """Returns this row with a new report counted in."""
        weight, calls = min(self.calls, _RECENT_CALLS), report.calls

        def share(old: float, count: int) -> float:
            return (old * weight + count) / (weight + calls) if calls else old

        is_news = (report.is_last, report.version) != (self.report.is_last, self.report.version)
        return _Row(
            report=report,
            seen_at=now,
            called_at=now if calls else self.called_at,
            saved_at=now if is_news or now > self.saved_at + _SAVE_EVERY_S else self.saved_at,
            calls=self.calls + calls,
            fallback_share=share(self.fallback_share, report.fallbacks),
            redo_share=share(self.redo_share, report.redos),
        )

    def describe(self, fingerprint: str, now: float) -> DeviceStatus:
        """Returns the device's status now. `fingerprint` is that of its model's current version."""
        report, audited = self.report, self.report.audited
        status: Status = "active" if now < self.called_at + ACTIVE_S else "idle"
        problems = [f"Its source {name} is down." for name in report.sources_down]
        if audited and audited.is_below:
            problems.append("Its audited agreement is below its level.")
        if audited and audited.why_no_drafts:
            problems.append(_NO_DRAFTS[audited.why_no_drafts])
        if report.is_last:
            status, problems = "stopped", []
        elif report.next_report_s and now > self.seen_at + _MISSED_REPORTS * report.next_report_s:
            status, problems = "silent", []
        return DeviceStatus(
            **dict(report) | dict(self),
            status=status,
            problems=problems,
            current=report.version == fingerprint,
            seen_s_ago=round(now - self.seen_at, 1),
        )


def _urgency(device: DeviceStatus) -> tuple[object, ...]:
    """A sorting key that puts those in trouble first, and then goes by name, with cam2 before cam10."""
    order = ["silent", "problems", "revoked", "active", "idle", "stopped"]
    name = re.sub(r"\d+", lambda digits: digits[0].zfill(20), device.name.casefold())
    return order.index("problems" if device.problems else device.status), name, device.model or ""


class Fleet:
    """Keeps a row for each device and model, in memory and in a file beside the tokens. Any thread may call it."""

    def __init__(self, tokens_path: Path) -> None:
        self._tokens_path, self._folder = tokens_path, tokens_path.with_name("devices")
        self._lock, self._log, stored = threading.Lock(), BoundedLog(1), []
        for path in self._folder.glob("*.json"):
            try:
                stored.append(_Row.model_validate_json(path.read_bytes()))
            except (OSError, ValueError) as error:
                logging.getLogger("cutline").warning(
                    "Ignoring the damaged file %s: %s", path, one_line(error)
                )
        stored.sort(key=lambda row: row.seen_at)
        self._rows = {(row.report.name, row.report.model): row for row in stored}  # the last heard at the end

    def tokens(self) -> Tokens | None:
        return read_tokens(self._tokens_path)

    def add(self, report: DeviceReport) -> None:
        """Counts a report in. Past MAX_DEVICES rows, it forgets the one that was heard from longest ago."""
        key, now = (report.name, report.model), time.time()
        with self._lock:
            row = self._rows[key] = self._rows.pop(key, _Row(report=report)).after(report, now)
            oldest = next(iter(self._rows)) if len(self._rows) > MAX_DEVICES else None
        if row.saved_at == now:
            self._store(key, row)
        if oldest:
            self.forget(*oldest)

    def forget(self, name: str, model: str) -> bool:
        """Deletes a device's row for a model, and returns whether it had one."""
        with self._lock:
            row = self._rows.pop((name, model), None)
        self._store((name, model), None)
        return row is not None

    def _store(self, key: tuple[str, str], row: _Row | None) -> None:
        path = self._folder / f"{digest('/'.join(key).encode())[:32]}.json"
        try:
            write_atomically(path, row.model_dump_json().encode()) if row else path.unlink(missing_ok=True)
        except OSError as error:
            self._log.warning("The devices' statuses will not outlast a restart. %s", error)

    def statuses(self, models: Mapping[str, Model]) -> list[DeviceStatus]:
        """Lists every device that has a token, or a report or a profile for one of these models."""
        with self._lock:
            rows, now = dict(self._rows), time.time()
        tokens = Tokens(devices=[])
        with suppress(BadInput):  # the operator may still look while the tokens are damaged
            tokens = self.tokens() or tokens
        admitted = {one.name for one in tokens.devices}
        revoked = {one.name for one in tokens.revoked} - admitted
        found = [
            row.describe(models[model].fingerprint, now)
            for (_, model), row in rows.items()
            if model in models
        ]
        # A device that was only measured has promised no reports. One that was given a token is expected to make one.
        expected = admitted - {name for name, _ in rows}
        found += (
            DeviceStatus(name=name, model=model, status="silent" if name in expected else "stopped")
            for model, (_, edges) in models.items()
            for name in edges
            if (name, model) not in rows
        )
        names = admitted | {one.name for one in tokens.revoked if one.at.timestamp() > now - _REVOKED_S}
        found += (DeviceStatus(name=name, status="silent") for name in names - {one.name for one in found})
        for device in (one for one in found if one.name in revoked):
            device.status, device.problems = "revoked", []
        return sorted(found, key=_urgency)
