"""Recorded uplinks, in Mahimahi's format: each line is a millisecond at which one packet may pass."""

from __future__ import annotations

import re
from pathlib import Path

from shared.errors import BadInput, one_line

MAX_TRACE_BYTES = 64 * 2**20


def read_trace(path: Path) -> list[int]:
    try:
        if path.stat().st_size > MAX_TRACE_BYTES:
            raise BadInput(f"{path} is over {MAX_TRACE_BYTES >> 20} MiB, which is too large for a trace.")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise BadInput(f"Cannot read {path} as UTF-8 text: {one_line(error)}.") from error
    times: list[int] = []
    for number, line in enumerate(lines, 1):
        text = line.partition("#")[0].strip(" \t\xa0,;\"'")
        if not text or (not times and re.search(r"[^\W\de]", text)):  # a title or header may stand above
            continue
        whole = re.fullmatch(r"(\d{1,12})(?:[.,]0{1,2})?", text)
        if not whole:
            raise BadInput(f"{path}, line {number}: {text[:40]!r} is not a whole number of milliseconds.")
        if times and int(whole[1]) < times[-1]:
            raise BadInput(
                f"{path}, line {number}: the time {whole[1]} is before the one above it, {times[-1]}."
            )
        times.append(int(whole[1]))
    if not times or not times[-1]:
        raise BadInput(f"{path} holds no time above zero. A trace has one millisecond per line.")
    return times
