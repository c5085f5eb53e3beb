"""The folders that a server was given: finding the bundles in them, and keeping each whole while it is served."""

from __future__ import annotations

import logging
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from cloud_server.models.leaks import add_leaks
from dag.bundle.manifest import CALIBRATION, FITS, MANIFEST
from dag.bundle.reader import Bundle
from shared.calibration import Calibration
from shared.codecs.transforms import Transform
from shared.errors import BadBundle, BadOption, CutlineError, Unavailable
from shared.machine import home, if_possible, write_atomically
from shared.scratch import scratch_folder

log = logging.getLogger("cutline")

_SETTLED_S = 0.5  # a damaged folder that nothing has written to for this long is not being replaced
_REPLACING_S = 120

Opened = TypeVar("Opened")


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
    """The folders to serve. Each is a bundle or a folder of bundles, and which of the two is settled at the start."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._given = [(folder.absolute(), _holds_bundles(folder)) for folder in folders]

    def bundles(self, served: Iterable[str] = ()) -> dict[str, Path]:
        """Returns the bundles' folders by name. One that is `served` counts even without its manifest, as in mid-copy."""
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


def open_each(
    folders: Mapping[str, Path],
    open_one: Callable[[Path], Opened],
    ready: Mapping[str, Opened],
    reloaded: str | None = None,
) -> dict[str, Opened]:
    """Returns each folder's model by name. Those that are `ready` are not opened again, except the `reloaded` one.

    A model that fails is logged and left out. The reloaded one's error is raised instead.
    When none is being reloaded and all fail, the first error is raised.
    """
    opened, failures = {}, {}
    for name, folder in folders.items():
        try:
            opened[name] = ready[name] if name in ready and name != reloaded else open_one(folder)
        except Exception as error:
            failures[name] = error
            if name != reloaded and (reloaded or len(folders) > 1):
                log.error("%s is not served. %s", name, error, exc_info=not isinstance(error, CutlineError))
    if reloaded in failures:
        raise failures.pop(reloaded)  # or this frame and the traceback would keep each other, and the engine
    if failures and not opened and not reloaded:
        raise next(iter(failures.values()))
    return opened


def _listing(folder: Path) -> list[tuple[str, int, int]]:
    """Lists a folder's files with their sizes and times, so that any change to them changes the result."""
    found = []
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                found.append((str(path), path.stat().st_size, path.stat().st_ctime_ns))
    return sorted(found)


class KeptBundle(Bundle):
    """One version with its calibration, read from a copy, since a rollout replaces the folder while it is in use."""

    def __init__(self, folder: Path, trust_code: bool = False) -> None:
        """Opens and copies a bundle. A folder that is being replaced is read again, until it holds one whole version."""
        self._copying, deadline = threading.RLock(), time.monotonic() + _REPLACING_S
        self.origin = folder  # as it was given, whereas `folder` has its links resolved
        self._is_open = False
        while not self._is_open:
            before = _listing(folder)
            try:
                self._open(folder)
                self._is_open = _listing(folder) == before or time.monotonic() > deadline
            except BadBundle:
                time.sleep(_SETTLED_S)
                if _listing(folder) == before or time.monotonic() > deadline:
                    raise
        if not self.manifest.is_measured and (self.kind.has_layers or trust_code):
            add_leaks(self)
            self.served_manifest = self.manifest.model_dump_json().encode()
            if self.copy != self.folder:  # replicas open the copy, and must all serve one manifest
                with if_possible(f"the manifest of {self.name}"):
                    write_atomically(self.copy / MANIFEST, self.served_manifest)

    def _open(self, folder: Path) -> None:
        self._calibration: Calibration | None = None
        self.calibrated_at = 0
        self.fit_files: dict[str, bytes] = {}  # the calibration's, by digest
        self.decoders: dict[str, list[Transform | None]] = {}  # by cut, for each value that crosses it
        self._damaged_fits: object = None  # their folder's listing, while a file of it is missing or damaged
        super().__init__(folder)
        with if_possible(f"a copy of {self.name} for rollouts"):
            self._copy()
        self.fetch(self.manifest.files)
        self.follow_calibration()

    def _copy(self) -> None:
        with ExitStack() as stack:
            copy = stack.enter_context(scratch_folder(home() / "serving", self.fingerprint)) / self.name
            for file in self.manifest.files:
                (copy / file).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # reported when it is read
                    shutil.copyfile(self.folder / file, copy / file)
            (copy / MANIFEST).write_bytes(self.served_manifest)
            self._files = copy
            weakref.finalize(self, stack.pop_all().close)

    @property
    def copy(self) -> Path:
        """The folder of the copy, which stays this version. It is the original folder where no copy can be kept."""
        return self._files

    def read(self, file: str) -> bytes:
        self.restore([file])
        return super().read(file)

    def path(self, file: str) -> Path:
        self.restore([file])
        return super().path(file)

    def restore(self, files: Iterable[str]) -> None:
        """Copies the folder again, if any of these files has been deleted from the copy."""
        with self._copying:
            if not self._is_open or self.copy == self.folder or all((self.copy / f).exists() for f in files):
                return
            lost = self.copy
            with suppress(OSError, BadBundle):
                if self.is_in_folder():
                    self._copy()
                    for file in self.manifest.files:
                        super().path(file)
                    log.warning(
                        "%s: its copy under %s was deleted, and has been made again.", self.name, home()
                    )
                    return
            self._files = lost
            raise Unavailable(
                f"The server's copy of {self.name} under CUTLINE_HOME ({home()}) was deleted, and it cannot be "
                f"made again from {self.folder}. POST /models/{self.name}/reload, or restart the server.",
                5,
            )

    def is_lost(self) -> bool:
        """Returns whether neither the copy nor the folder holds this version."""
        return not (self.copy / MANIFEST).exists() and not self.is_in_folder()

    def is_in_folder(self) -> bool:
        with suppress(BadBundle):
            return self._read_manifest() == self.manifest_bytes
        return False

    def calibration(self) -> Calibration | None:
        return self._calibration

    def _calibration_stamp(self) -> int:
        with suppress(OSError):
            return (self.folder / CALIBRATION).stat().st_mtime_ns
        return 0

    def calibration_changed(self) -> bool:
        """Returns whether the folder has a new calibration for this version. Once it holds another version, it has none."""
        may_be_mended = self._damaged_fits is not None and self._damaged_fits != _listing(self.folder / FITS)
        return (may_be_mended or self._calibration_stamp() != self.calibrated_at) and self.is_in_folder()

    def follow_calibration(self) -> None:
        """Takes up the folder's calibration, unless it is damaged or is of other weights."""
        if not self.calibration_changed():
            return
        stamp, found, self._damaged_fits = self._calibration_stamp(), self._calibration, None
        try:
            found = self._with_fits(super().calibration())
        except (BadBundle, OSError) as error:
            log.warning("%s", error)
        if self.is_in_folder():
            self.calibrated_at, self._calibration = stamp, found
            if found and self.copy != self.folder:
                with if_possible(f"the calibration of {self.name}"):
                    shutil.rmtree(self.copy / FITS, ignore_errors=True)
                    for digest, data in self.fit_files.items():
                        write_atomically(self.copy / FITS / digest, data)
                    write_atomically(self.copy / CALIBRATION, found.model_dump_json().encode())

    def _with_fits(self, found: Calibration | None) -> Calibration | None:
        """Reads a calibration's fits. If one of them is missing or damaged, the rest of the calibration still holds."""
        listing, fits = _listing(self.folder / FITS), found.every_fit if found else []
        try:
            files = {digest: self.read_fit(digest) for fit in fits for digest in (fit.encoder, fit.decoder)}
        except BadBundle as error:
            log.warning("%s Until then the codec fitted is not used.", error)
            self._damaged_fits, files, found = listing, {}, found and found.without_fits()
        if self.is_in_folder():
            self.fit_files = files
            self.decoders = {
                cut: [Transform.from_bytes(files[fit.decoder]) if fit else None for fit in own]
                for cut, own in (found.fits if found else {}).items()
            }
        return found
