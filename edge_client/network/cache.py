"""The device's copy of a bundle, under CUTLINE_HOME. It holds only the files that were needed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from dag.bundle.manifest import DAG, EXAMPLE, MANIFEST, FileInfo
from dag.bundle.reader import Bundle, file_sha256, parse_manifest
from edge_client.network.remote import NO_DEADLINE, Remote
from edge_client.network.transport import Deadline
from shared.errors import NoStorage, Unavailable, one_line
from shared.machine import home, write_atomically
from shared.messages import ModelInfo

_TRIES_WITHOUT_PROGRESS = 2
_QUIET_BYTES = 2**20
_MAX_MANIFEST_BYTES = 2**28


@contextmanager
def if_possible(what: str) -> Iterator[None]:
    """For storing something that only saves time later."""
    try:
        yield
    except OSError as error:
        logging.getLogger("cutline").warning("Cannot keep %s under %s: %s.", what, home(), error.strerror)


def _note_path(remote: Remote) -> Path:
    return home() / "servers" / f"{remote.key}.json"


def remember(remote: Remote, info: ModelInfo) -> None:
    with if_possible("the server's description"):
        write_atomically(_note_path(remote), info.model_dump_json().encode())


def recall(remote: Remote) -> ModelInfo | None:
    """What this server last said of this model, for starting without it."""
    try:
        return ModelInfo.model_validate_json(_note_path(remote).read_bytes())
    except (OSError, ValidationError):
        return None


class LocalBundle:
    """A bundle whose files are all on this machine already."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.bundle = Bundle(folder, name)

    def fetch(self, files: Iterable[str]) -> None:
        for file in files:
            self.bundle.path(file)


class BundleCache(LocalBundle):
    """A file appears under its name only when it is whole and verified. Reading needs no lock and writes nothing."""

    def __init__(self, remote: Remote, info: ModelInfo, deadline: Deadline = NO_DEADLINE) -> None:
        """`deadline` is for the files that describe the bundle, which are fetched now."""
        self.remote, self.info = remote, info
        self._folder = home() / "bundles" / sha256(info.manifest_sha256.encode()).hexdigest()[:32]
        self._fetch({MANIFEST: FileInfo(sha256=info.manifest_sha256, size_bytes=0)}, deadline)
        files = parse_manifest(self._folder)[0].files
        self._fetch({file: files[file] for file in (DAG, EXAMPLE)}, deadline)
        super().__init__(self._folder, remote.name)

    def fetch(self, files: Iterable[str]) -> None:
        missing = {file: self.bundle.manifest.files[file] for file in files if not self.bundle.holds(file)}
        self._fetch(missing, NO_DEADLINE)
        for file in missing:
            self.bundle.trust(file)

    def _missing(self, files: dict[str, FileInfo]) -> dict[str, FileInfo]:
        return {file: info for file, info in files.items() if not _matches(self._folder / file, info)}

    def _fetch(self, files: dict[str, FileInfo], deadline: Deadline) -> None:
        if not (files := self._missing(files)):
            return
        try:
            with self._locked(deadline):
                files = self._missing(files)  # another process may have fetched them meanwhile
                with self._progress(sum(info.size_bytes for info in files.values())) as report:
                    for file, info in files.items():
                        self._download(file, info, report, deadline)
        except OSError as error:
            raise NoStorage(
                f"Cannot store {self.remote.name} under {home()}: {error.strerror or one_line(error)}. "
                "Make room there, or set CUTLINE_HOME to another folder."
            ) from error

    @contextmanager
    def _locked(self, deadline: Deadline) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / ".lock")
        while not lock.is_locked:
            if deadline() <= 0 or self.remote.closed.is_set():
                raise Unavailable(f"{self.remote.name} was not downloaded in time.")
            with suppress(Timeout):
                lock.acquire(timeout=0.1)
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _progress(self, total_bytes: int) -> Iterator[Callable[[int], None]]:
        columns = (
            "{task.description}",
            BarColumn(),
            DownloadColumn(),
            TransferSpeedColumn(),
            TimeRemainingColumn(),
        )
        quiet = total_bytes < _QUIET_BYTES
        with Progress(*columns, console=Console(stderr=True), disable=quiet, redirect_stdout=False) as bar:
            yield partial(
                bar.advance, bar.add_task(f"Fetching {escape(self.remote.name)}", total=total_bytes)
            )

    def _download(self, file: str, info: FileInfo, report: Callable[[int], None], deadline: Deadline) -> None:
        path = self._folder / file
        part = path.with_name(path.name + ".part")
        part.parent.mkdir(exist_ok=True)
        for _ in range(2):  # what an earlier run left may be the damaged part
            try:
                self._complete(file, part, info.size_bytes or _MAX_MANIFEST_BYTES, report, deadline)
            except OSError:
                part.unlink(missing_ok=True)
                raise
            if _matches(part, info):
                part.replace(path)
                return
            part.unlink()
        # The server checks a file before it sends it, so this is the doing of something in between.
        raise Unavailable(
            f"{file} from {self.remote.url} does not match its checksum. A proxy may have answered instead."
        )

    def _complete(
        self, file: str, part: Path, max_bytes: int, report: Callable[[int], None], deadline: Deadline
    ) -> None:
        """Carry on from the end of `part`, for as long as each try gets further.

        Only a first try is compressed, since a block that is cut short yields nothing.
        """
        stalled = 0
        with part.open("ab") as sink:
            report(sink.tell())
            while (before := sink.tell()) < max_bytes:
                try:
                    for chunk in self.remote.download(file, before if before or stalled else None, deadline):
                        sink.write(chunk)
                        report(len(chunk))
                        if sink.tell() > max_bytes:
                            break
                    return
                except Unavailable:
                    stalled = 0 if sink.tell() > before else stalled + 1
                    if stalled >= _TRIES_WITHOUT_PROGRESS:
                        raise


def _matches(path: Path, info: FileInfo) -> bool:
    try:
        return file_sha256(path) == info.sha256
    except OSError:
        return False
