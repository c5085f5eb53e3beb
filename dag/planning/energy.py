"""An estimate of the device's energy per call.

The radio's power while it transfers is linear in throughput: Huang et al., "A Close Examination of
Performance and Power Characteristics of 4G LTE Networks", MobiSys 2012. Those were phones of 2012, and the
radio's tail after a transfer is left out, so this ranks plans and does not predict a battery's life.
"""

from __future__ import annotations

from typing import NamedTuple

from shared.options import Link


class _Radio(NamedTuple):
    up_w_per_mbps: float
    down_w_per_mbps: float
    base_w: float


_WIFI = _Radio(0.28317, 0.13701, 0.13286)
_LTE = _Radio(0.43839, 0.05197, 1.28804)
_3G = _Radio(0.86898, 0.12212, 0.81788)


class Power(NamedTuple):
    """Watts during each kind of stage."""

    compute: float
    upload: float
    wait: float
    download: float


def power_on(link: Link, compute_w: float) -> Power:
    """Returns the device's watts on a link. The round trip decides which kind of radio the link is taken to be."""
    radio = _WIFI if link.rtt_ms < 25 else _LTE if link.rtt_ms < 80 else _3G
    upload_w = radio.base_w + radio.up_w_per_mbps * link.bandwidth_mbps
    download_w = radio.base_w + radio.down_w_per_mbps * (link.downlink_mbps or link.bandwidth_mbps)
    return Power(compute_w, upload_w, radio.base_w, download_w)
