"""Reads a recorded uplink in Mahimahi's format, where each line is a millisecond at which one packet may pass."""

from __future__ import annotations

import re
from pathlib import Path

from shared.errors import BadInput
from shared.text import read_text


def read_trace(path: Path) -> list[int]:
    times: list[int] = []
    for number, line in enumerate(read_text(path, "trace").splitlines(), 1):
        text = line.partition("#")[0].strip(" \t\xa0,;\"'")
        if not text or (not times and re.search(r"[^\W\de]", text)):  # a title or header may stand above
            continue
        whole = re.fullmatch(r"(\d{1,12})(?:[.,]0{1,2})?", text)
        if not whole:
            raise BadInput(
                f"{path}, line {number}: {text[:40]!r} is not a whole number of milliseconds. Fix or remove it."
            )
        if times and int(whole[1]) < times[-1]:
            raise BadInput(
                f"{path}, line {number}: the time {whole[1]} is before the one above it, {times[-1]}. Sort the lines."
            )
        times.append(int(whole[1]))
    if not times or not times[-1]:
        raise BadInput(f"{path} holds no time above zero. A trace has one millisecond per line.")
    return times
