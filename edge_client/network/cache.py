"""The device's copy of a bundle, under CUTLINE_HOME. It holds only the files that were needed."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from dag.bundle.manifest import DAG, EXAMPLE, MANIFEST, FileInfo
from dag.bundle.reader import Bundle, file_sha256, parse_manifest
from edge_client.network.remote import Remote
from shared.errors import BadBundle, Unavailable
from shared.machine import home, write_atomically
from shared.messages import ModelInfo

_TRIES_WITHOUT_PROGRESS = 2
_QUIET_BYTES = 2**20


def _note_path(remote: Remote) -> Path:
    return (
        home() / "servers" / f"{hashlib.sha256(f'{remote.url} {remote.name}'.encode()).hexdigest()[:32]}.json"
    )


def remember(remote: Remote, info: ModelInfo) -> None:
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
    """A file appears under its name only when it is whole and verified. One process downloads at a time."""

    def __init__(self, remote: Remote, info: ModelInfo) -> None:
        self._remote = remote
        self._folder = home() / "bundles" / hashlib.sha256(info.manifest_sha256.encode()).hexdigest()[:32]
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self._folder / ".lock")
        self._whole: set[str] = set()
        self._fetch({MANIFEST: FileInfo(sha256=info.manifest_sha256, size_bytes=0)})
        files = parse_manifest(self._folder)[0].files
        self._fetch({file: files[file] for file in (DAG, EXAMPLE)})
        super().__init__(self._folder, remote.name)

    def fetch(self, files: Iterable[str]) -> None:
        wanted = {file: self.bundle.manifest.files[file] for file in files if file not in self._whole}
        self._fetch(wanted)
        for file in wanted:
            self.bundle.trust(file)

    def _fetch(self, files: dict[str, FileInfo]) -> None:
        with self._lock:
            missing = {file: info for file, info in files.items() if not _matches(self._folder / file, info)}
            total = sum(info.size_bytes for info in missing.values())
            console = Console(stderr=True)
            columns = (
                "{task.description}",
                BarColumn(),
                DownloadColumn(),
                TransferSpeedColumn(),
                TimeRemainingColumn(),
            )
            with Progress(
                *columns, console=console, disable=total < _QUIET_BYTES, redirect_stdout=False
            ) as progress:
                task = progress.add_task(f"Fetching {escape(self._remote.name)}", total=total)
                for file, info in missing.items():
                    self._download(file, info, partial(progress.advance, task))
        self._whole.update(files)

    def _download(self, file: str, info: FileInfo, report: Callable[[int], None]) -> None:
        path = self._folder / file
        part = path.with_name(path.name + ".part")
        part.parent.mkdir(exist_ok=True)
        for _ in range(2):  # what an earlier run left may be the damaged part
            self._complete(file, part, info.size_bytes, report)
            if _matches(part, info):
                part.replace(path)
                return
            part.unlink()
        raise BadBundle(
            f"{file} from {self._remote.url} does not match its checksum. Check the server's bundle."
        )

    def _complete(self, file: str, part: Path, size_bytes: int, report: Callable[[int], None]) -> None:
        """Carry on from the end of `part`, for as long as each try gets further.

        Only a first try is compressed, since a block that is cut short yields nothing.
        """
        stalled = 0
        with part.open("ab") as sink:
            report(sink.tell())
            while not size_bytes or sink.tell() < size_bytes:
                before = sink.tell()
                try:
                    for chunk in self._remote.download(file, before if before or stalled else None):
                        sink.write(chunk)
                        report(len(chunk))
                        if size_bytes and sink.tell() > size_bytes:
                            break
                    return
                except Unavailable:
                    stalled = 0 if sink.tell() > before else stalled + 1
                    if stalled >= _TRIES_WITHOUT_PROGRESS:
                        raise


def _matches(path: Path, info: FileInfo) -> bool:
    return path.is_file() and file_sha256(path) == info.sha256
