"""The folders that a server was given: finding the bundles in them, and keeping each whole while it is served."""

from __future__ import annotations

import os
import shutil
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from dag.bundle.manifest import CALIBRATION, MANIFEST
from dag.bundle.reader import Bundle
from shared.errors import BadBundle, BadOption
from shared.machine import home, if_possible
from shared.scratch import scratch_folder


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise BadBundle(f"Cannot list the bundles in {folder}: {error.strerror}.") from error


def _has_manifest(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST)  # noqa: PTH113 (pathlib raises for a folder such as lost+found)


def _holds_bundles(folder: Path) -> bool:
    if _has_manifest(folder) or not folder.is_dir():
        return False
    entries = _entries(folder)
    return not entries or any(map(_has_manifest, entries))


class Folders:
    """Each is a bundle, or a folder of bundles. Which of the two is settled at the start."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._given = [(folder.absolute(), _holds_bundles(folder)) for folder in folders]

    def bundles(self, served: Iterable[str] = ()) -> dict[str, Path]:
        """By name. A folder that is `served` counts even without its manifest, since it may be in mid-copy."""
        found: dict[str, Path] = {}
        for given, holds_bundles in self._given:
            for folder in _entries(given) if holds_bundles else [given]:
                name = Path(os.path.normpath(folder)).name
                if holds_bundles and not (_has_manifest(folder) or name in served):
                    continue
                if name in found:
                    raise BadOption(
                        f"{found[name]} and {folder} would both be served as {name!r}. Rename one."
                    )
                found[name] = folder
        return found


class KeptBundle(Bundle):
    """Its files are read from a copy, since a rollout replaces the folder while this version is still in use."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with if_possible(f"a copy of {self.name} for rollouts"), ExitStack() as stack:
            copy = stack.enter_context(scratch_folder(home() / "serving", self.fingerprint))
            for file in self.manifest.files:
                (copy / file).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # reported below
                    shutil.copyfile(self.folder / file, copy / file)
            self._files = copy
            weakref.finalize(self, stack.pop_all().close)
        self.fetch(self.manifest.files)

    def calibration_stamp(self) -> int:
        """It changes when the folder's calibration does."""
        with suppress(OSError):
            return (self.folder / CALIBRATION).stat().st_mtime_ns
        return 0

    def is_in_folder(self) -> bool:
        with suppress(BadBundle):
            return self._read_manifest() == self.manifest_bytes
        return False
