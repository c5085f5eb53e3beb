"""Emulated links to a server."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

from cutline.measure.proxy import PACKET_BYTES, ShapedLink, Shaping, shaped_link
from shared.options import Link


@dataclass(frozen=True)
class Scenario:
    name: str
    link: Link
    trace_ms: Sequence[int] = ()

    @classmethod
    def from_trace(
        cls, name: str, trace_ms: Sequence[int], rtt_ms: float, downlink_mbps: float | None
    ) -> Scenario:
        """Predictions use the trace's mean rate, and so does the downlink unless its rate is given."""
        mean_mbps = len(trace_ms) * PACKET_BYTES * 8e-3 / trace_ms[-1]
        return cls(name, Link(bandwidth_mbps=mean_mbps, rtt_ms=rtt_ms, downlink_mbps=downlink_mbps), trace_ms)

    @property
    def shaping(self) -> Shaping:
        link = self.link
        return Shaping(
            link.bandwidth_mbps, link.downlink_mbps or link.bandwidth_mbps, link.rtt_ms, self.trace_ms
        )

    def __str__(self) -> str:
        return f"{self.name}: {self.link.bandwidth_mbps:.4g} Mbit/s, RTT {self.link.rtt_ms:g} ms"


@contextmanager
def through(url: str, scenario: Scenario) -> Iterator[tuple[str, ShapedLink]]:
    """The address of the server at `url` by way of the scenario's link."""
    parts = urlsplit(url)
    with shaped_link(
        (parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)), scenario.shaping
    ) as proxy:
        yield parts._replace(netloc=f"127.0.0.1:{proxy.port}").geturl(), proxy
