"""The links that a study is asked about."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from cutline.files.traces import read_trace
from cutline.measure.links import Scenario
from shared.options import names_in, resolve_link

_DEFAULT_LINKS = ["4g", "wifi", "lan"]
_TRACE_RTT_MS = 50


def scenarios_for(
    link: str | Iterable[str] | None,
    bandwidth_mbps: float | None,
    rtt_ms: float | None,
    downlink_mbps: float | None,
    trace: Path | None = None,
    is_extra: bool = False,
) -> list[Scenario]:
    """The numbers adjust the named links. If a rate `is_extra`, it describes one more link instead."""
    names = list(dict.fromkeys(name.lower() for name in names_in(link)))
    if not names and bandwidth_mbps is None and not trace:
        names = _DEFAULT_LINKS
    has_own = bandwidth_mbps is not None and (is_extra or not names)
    numbers = bandwidth_mbps, rtt_ms, downlink_mbps
    scenarios = [Scenario(name, resolve_link(name, *(() if has_own else numbers))) for name in names]
    if has_own:
        own = resolve_link(None, *numbers)
        scenarios.append(Scenario(f"{own.bandwidth_mbps:g}mbps-{own.rtt_ms:g}ms", own))
    if trace:
        rest = resolve_link(None, 1, _TRACE_RTT_MS if rtt_ms is None else rtt_ms, downlink_mbps)
        scenarios.append(Scenario.from_trace(trace.name, read_trace(trace), rest.rtt_ms, rest.downlink_mbps))
    return scenarios
