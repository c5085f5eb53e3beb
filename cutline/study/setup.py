"""What a study was asked and what it ran on, in words, so that its report stands alone."""

from __future__ import annotations

import logging
import os
import platform
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cutline.models.options import Preparing
from cutline.study.strip import Strip
from shared.messages import Profile
from shared.options import Goal, WhatIf

_DEFAULTS = {
    name: one.default for group in (WhatIf, Goal, Preparing) for name, one in group.model_fields.items()
}


@dataclass
class Setup:
    """A study's inputs and machines. It outlives the server and the bundle that the study used."""

    facts: dict[str, str] = field(default_factory=dict)  # by title, such as Command or Device
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    strip: Callable[[], Strip] = lambda: Strip("Cost tables hold no weights to rebuild a photo with.")

    @contextmanager
    def keeping_warnings(self) -> Iterator[None]:
        """Copies into `warnings` each one that Cutline logs meanwhile."""

        def keep(record: logging.LogRecord) -> bool:
            self.warnings += [record.getMessage()] * (record.levelno >= logging.WARNING)
            return True

        logging.getLogger("cutline").addFilter(keep)
        try:
            yield
        finally:
            logging.getLogger("cutline").removeFilter(keep)


def command_line(command: str, options: Mapping[str, Any]) -> str:
    """Returns the command that asks for these options, without the token. Inputs from memory are named INPUTS."""
    words = ["cutline", command]
    for name, value in options.items():
        if name == "inputs" and not isinstance(value, str | os.PathLike | None):
            value = "INPUTS"
        if name == "token" or value is False or value in (None, [], "auto", _DEFAULTS.get(name)):
            continue
        parts = value if isinstance(value, list | tuple) else [value]
        text = ",".join(f"{part:.15g}" if isinstance(part, float) else str(part) for part in parts)
        is_argument = name == "model" and not options["server"]
        words += [f"--{name.replace('_', '-')}"] * (not is_argument) + [text] * (value is not True)
    return shlex.join(words)


def machine(profile: Profile, is_here: bool, place: str) -> str:
    """Describes one end. Only this machine's processor is known, and another is named by its `place`."""
    if is_here:
        processor = platform.processor() or platform.machine()
        with suppress(OSError, IndexError):
            processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
        place = f"This machine, which runs {platform.system()} on the processor {processor}"
    threads = f"{profile.threads} thread{'s' * (profile.threads > 1)}"
    return (
        f"{place}. With {profile.engine} in {profile.precision} on {profile.device} and {threads}, "
        f"its profile of {len(profile.layers)} layers adds up to {profile.total_ms:,.1f} ms."
    )


def input_sizes(names: Sequence[str], leaves: Sequence[Any]) -> str:
    """Describes a call's arrays by name, shape, type and size."""
    return "; ".join(
        f"{name} of the shape {leaf.shape} in {leaf.dtype}, {leaf.nbytes / 1e3:,.1f} kB"
        for name, leaf in zip(names, leaves, strict=False)
    )
