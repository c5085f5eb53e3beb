"""Describes a study's question and machines in words, so that its report stands alone."""

from __future__ import annotations

import logging
import os
import platform
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cutline.models.options import Preparing
from cutline.study.strip import deferred_strip, strip_html
from dag.graph.nodes import INPUT
from dag.planning.costs import Costs
from shared.messages import Profile
from shared.options import Goal, WhatIf

_DEFAULTS = {
    name: one.default for group in (WhatIf, Goal, Preparing) for name, one in group.model_fields.items()
}


class Setup:
    """A study's command, machines, input and warnings. It outlives the server and the bundle that the study used."""

    def __init__(self, command: str, options: Mapping[str, Any]) -> None:
        self._command, self._options = command, options
        self.facts = {"Made": f"By Cutline {version('cutline')} on {date.today()}."}
        self.warnings, self.notes = list[str](), list[str]()
        self.strip = lambda: strip_html("Cost tables hold no weights to rebuild a photo with.")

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

    def describe_tables(self, device: Path | None, server: Path | None, costs: Costs) -> None:
        input_bytes = sum(one.size_bytes for (node, _), one in costs.payloads.items() if node == INPUT)
        self.facts = {
            "Command": self._command_line(None),
            "Device": f"The machine whose times are in {device}.",
            "Server": f"The machine whose times are in {server}.",
            "Input": f"{input_bytes / 1e3:,.1f} kB, as the tables have it.",
        } | self.facts

    def describe(self, bundle: Any, profile: Profile, costs: Costs, own: Sequence[Any] | None = None) -> None:
        """Describes a study of a served bundle. `own` has the arrays of the user's first input, if there is one."""
        url, leaves = bundle.remote.url, own or bundle.example_inputs()  # this address has no password
        is_local = not self._options["server"]
        sizes = "; ".join(
            f"{name} of the shape {leaf.shape} in {leaf.dtype}, {leaf.nbytes / 1e3:,.1f} kB"
            for name, leaf in zip(bundle.manifest.signature.names, leaves, strict=False)
        )
        self.facts = {
            "Command": self._command_line(None if is_local else url),
            "Device": _machine(profile, is_local or self._command == "bench", f"The device {profile.edge}"),
            "Server": _machine(bundle.served.profile, is_local, f"The server at {url}"),
            "Input": f"{'Yours' if own else 'The example'}: {sizes}.",
            "Model": f"{bundle.name}, in the version {bundle.fingerprint}.",
        } | self.facts
        self.notes += ["Both ends are this machine."] * is_local
        self.warnings += bundle.manifest.notes
        self.strip = deferred_strip(bundle, costs, self._options, leaves, is_users=bool(own))

    def _command_line(self, server: str | None) -> str:
        """Returns the command that asks the same question, without the token. Inputs from memory are named INPUTS."""
        words = ["cutline", self._command]
        for name, value in {**self._options, "server": server, "token": None}.items():
            if name == "inputs" and not isinstance(value, str | os.PathLike | None):
                value = "INPUTS"
            if value is not False and value not in (None, [], "auto", _DEFAULTS.get(name)):
                parts = value if isinstance(value, list | tuple) else [value]
                text = ",".join(f"{part:.15g}" if isinstance(part, float) else str(part) for part in parts)
                is_argument = name == "model" and not server
                words += [f"--{name.replace('_', '-')}"] * (not is_argument) + [text] * (value is not True)
        return shlex.join(words)


def _machine(profile: Profile, is_here: bool, place: str) -> str:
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
