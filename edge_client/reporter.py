"""Telling the server what this device does, which is also how a device that runs alone hears of a new version."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from contextlib import suppress

from edge_client.network.remote import Remote
from edge_client.network.transport import within
from edge_client.routing.plan import Plan
from edge_client.routing.router import ACTIVE_S
from shared.errors import CutlineError
from shared.messages import DeviceReport, ModelVersions, Pass
from shared.options import Link

REPORT_EVERY_S = 5.0
_NAME_CHARACTERS = 200  # a cut across branches names every one


class Reporter:
    """Calls may be counted from several threads."""

    def __init__(self, remote: Remote, edge: str) -> None:
        self._remote, self._edge = remote, edge
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()  # those that the server has not heard of
        self._plan: Plan | None = None
        self._called_at, self._reported_at = time.monotonic(), -math.inf

    def count(self, plan: Plan, fell_back: bool, redone: bool) -> None:
        with self._lock:
            self._counts["calls"] += 1
            self._counts["fallbacks"] += fell_back
            self._counts["redos"] += redone
            self._plan, self._called_at = plan, time.monotonic()

    @property
    def has_news(self) -> bool:
        return self._counts["calls"] > 0 or self._reported_at == -math.inf

    @property
    def is_due(self) -> bool:
        now = time.monotonic()
        return now - self._reported_at > REPORT_EVERY_S and now - self._called_at < ACTIVE_S

    def send(self, version: str, link: Link | None, seconds: float) -> ModelVersions | None:
        """None if the server gives no answer, or is of the first release. Calls do not depend on it."""
        with self._lock:
            counts, plan, self._reported_at = self._counts.copy(), self._plan, time.monotonic()
        report = DeviceReport(
            name=self._edge,
            model=self._remote.name,
            version=version,
            plan=_described(plan) if plan else None,
            link=link,
            calls=counts["calls"],
            fallbacks=counts["fallbacks"],
            redos=counts["redos"],
        )
        with suppress(CutlineError):
            versions = self._remote.report(report, within(seconds))
            with self._lock:
                self._counts -= counts
            return versions
        return None


def _described(plan: Plan) -> Pass:
    return Pass(
        cut=plan.cut.name[:_NAME_CHARACTERS],
        codec=plan.codec.name,
        device_precision=plan.precisions.device,
        server_precision=plan.precisions.server,
    )
