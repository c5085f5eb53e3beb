"""The links that a study is asked about, and how one is emulated."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any
from urllib.parse import urlsplit

from cutline.files.traces import read_trace
from cutline.study import proxy
from shared.options import Link, names_in, resolve_link

_DEFAULT_LINKS = ["4g", "wifi", "lan"]
_TRACE_RTT_MS = 50


@dataclass(frozen=True)
class Scenario:
    """A named link. With a trace, `link` has its mean rate, and `trace_ms` the times at which packets may pass."""

    name: str
    link: Link
    trace_ms: Sequence[int] = ()

    @classmethod
    def from_trace(
        cls, name: str, trace_ms: Sequence[int], rtt_ms: float, downlink_mbps: float | None
    ) -> Scenario:
        """Returns a recorded uplink. Predictions use its mean rate, and so does the downlink unless its rate is given."""
        mean_mbps = len(trace_ms) * proxy.PACKET_BYTES * 8e-3 / trace_ms[-1]
        return cls(name, Link(bandwidth_mbps=mean_mbps, rtt_ms=rtt_ms, downlink_mbps=downlink_mbps), trace_ms)

    def __str__(self) -> str:
        return f"{self.name}: {self.link.bandwidth_mbps:.4g} Mbit/s, RTT {self.link.rtt_ms:g} ms"


class ShapedLink:
    """A running proxy, and the means to change it."""

    def __init__(self, process: Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self._orders, self._replies = process.stdin, process.stdout
        self.port = self._ask(None)["port"]

    def reshape(self, scenario: Scenario) -> None:
        """Imposes the scenario's link, and restarts its trace."""
        self._ask(scenario.link.model_dump() | {"trace_ms": scenario.trace_ms})

    def up_bytes(self) -> int:
        """Returns how much has gone towards the server."""
        return self._ask(None)["up_bytes"]

    def _ask(self, link: dict[str, Any] | None) -> dict[str, int]:
        self._orders.write(f"{json.dumps(link)}\n".encode())
        self._orders.flush()
        return json.loads(self._replies.readline())


@contextmanager
def through(url: str, scenario: Scenario) -> Iterator[tuple[str, ShapedLink]]:
    """Yields an address that reaches the server at `url` through the scenario's link, and that link's proxy."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    command = [sys.executable, "-I", proxy.__file__, parts.hostname or "", str(port)]
    with Popen(command, stdin=PIPE, stdout=PIPE, start_new_session=True) as process:
        link = ShapedLink(process)
        link.reshape(scenario)
        yield parts._replace(netloc=f"127.0.0.1:{link.port}").geturl(), link


def scenarios_for(
    link: str | Iterable[str] | None,
    bandwidth_mbps: float | None,
    rtt_ms: float | None,
    downlink_mbps: float | None,
    trace: str | Path | None = None,
    is_extra: bool = False,
) -> list[Scenario]:
    """Returns the named links with the given rates. With `is_extra`, the rates describe one more link instead."""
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
        path = Path(trace)
        name = f"{path.name} (trace)" if path.name in (one.name for one in scenarios) else path.name
        scenarios.append(Scenario.from_trace(name, read_trace(path), rest.rtt_ms, rest.downlink_mbps))
    return scenarios
