"""Telling the server what this device does, which is also how a device that runs alone hears of a new version."""

from __future__ import annotations

import math
import threading
from collections import Counter
from contextlib import suppress

from edge_client.call import Result
from edge_client.session import Session
from shared.errors import CutlineError
from shared.messages import DeviceReport, ModelVersions

REPORT_EVERY_S = 5.0
_NAME_CHARACTERS = 200  # a cut across branches names every one


class Reporter:
    """Calls may be counted from several threads."""

    def __init__(self) -> None:
        self._lock, self._has_sent = threading.Lock(), False
        self._counts: Counter[str] = Counter()  # those that the server has not heard of

    def count(self, result: Result) -> None:
        with self._lock:
            self._counts["calls"] += 1
            self._counts["fallbacks"] += result.fallback is not None
            self._counts["redos"] += result.redone

    @property
    def has_news(self) -> bool:
        return self._counts["calls"] > 0 or not self._has_sent

    def send(self, session: Session, seconds: float) -> ModelVersions | None:
        """None if the server gives no answer. Calls do not depend on it."""
        device, router = session.device, session.router
        if device is None or not session.is_active:
            return None
        with self._lock:
            counts, self._has_sent = self._counts.copy(), True
        plan = router.plan.first.summary() if router.plan else None
        if plan:
            plan.cut = session.cut_name(plan.cut)[:_NAME_CHARACTERS]
        report = DeviceReport(
            name=device.edge,
            model=session.remote.name,
            version=device.bundle.fingerprint,
            plan=plan,
            audited=router.audited(),
            link=router.estimates.conditions(router.size).link
            if router.estimates.link_timed_at > -math.inf
            else None,
            **counts,
        )
        with suppress(CutlineError):
            versions = session.remote.report(report, session.unless_silent(seconds))
            router.traffic.heard(router.clock())
            with self._lock:
                self._counts -= counts
            return versions
        return None
