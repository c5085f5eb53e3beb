"""A bench as one page, which needs no other file."""

from __future__ import annotations

import base64
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from html import escape
from importlib.metadata import version
from pathlib import Path

from cutline.study.result import Study, as_html
from dag.devices import usable_threads
from edge_client.device import Device

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
#verdict p { background: #f1f3f6; border-left: 4px solid #e69f00; padding: .6rem 1rem; }
.wide { overflow-x: auto; }
img { width: 100%; min-width: 56rem; }
table { border-collapse: collapse; margin-bottom: 1.5rem; font-variant-numeric: tabular-nums; white-space: nowrap; }
caption { text-align: left; font-weight: bold; }
th, td { padding: .15rem .7rem; border-bottom: 1px solid #e6e9ee; }
"""
_METHOD = (
    "Each call was run whole, through a proxy that paces and delays both directions. The proxy drops nothing and has "
    "no slow start, so a real link is somewhat slower. Predictions come from a profile of each end."
)


def machines(device: Device, is_local: bool) -> list[str]:
    processor, served = platform.processor() or platform.machine(), device.bundle.served.profile
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    runner = device.runner
    return [
        f"The device has the processor {processor} and runs {platform.system()}. "
        f"It used {runner.engine} on {runner.device_kind}, with {usable_threads()} thread{'s' * (usable_threads() > 1)}.",
        f"The server{' is the same machine. It' * is_local} used {served.engine} on {served.device}, "
        f"with {served.threads} thread{'s' * (served.threads > 1)}.",
        f"Cutline {version('cutline')} measured the model's version {device.bundle.fingerprint} on {date.today()}.",
    ]


def report_page(study: Study, model: str, hardware: Sequence[str], svg: bytes) -> str:
    title, picture = escape(f"Where to cut {model}"), base64.b64encode(svg).decode()
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
<section id="verdict">{as_html(study.summary)}</section>
<div class="wide"><img alt="Time per stage and bytes at each cut, and the best plan by bandwidth"
  src="data:image/svg+xml;base64,{picture}"></div>
<h2>Every cut</h2>
<div class="wide">{as_html(study.details)}</div>
<h2>Hardware and method</h2>
{as_html([" ".join(hardware), " ".join([_METHOD, *study.notes])])}
</html>
"""
