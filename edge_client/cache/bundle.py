"""A served bundle on the device. Its files are downloaded when they are first needed, and kept in the store."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout
from pydantic import ValidationError

from dag.bundle.manifest import DAG, EXAMPLE, FITS, MANIFEST, FileInfo
from dag.bundle.reader import Bundle, file_sha256
from dag.graph.nodes import Graph
from dag.planning.plan import Pass
from edge_client.cache.store import Record, Store
from edge_client.network.remote import NO_DEADLINE, Remote
from edge_client.network.transport import Deadline
from shared.calibration import Calibration
from shared.codecs import Fitted
from shared.errors import BadBundle, NoStorage, Unavailable, one_line
from shared.machine import home, if_possible, write_atomically
from shared.messages import ModelInfo

_TRIES_WITHOUT_PROGRESS = 2
_QUIET_BYTES = 2**20
_MAX_MANIFEST_BYTES = 2**28


def _note_path(remote: Remote, pinned: str | None) -> Path:
    return home() / "servers" / f"{remote.key}{'.' + pinned if pinned else ''}.json"


def _read_note(path: Path) -> ModelInfo | None:
    try:
        return ModelInfo.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def remember(remote: Remote, info: ModelInfo) -> None:
    """Stores what the server says of its model, for starting without it. An unchanged note is not written again."""
    info = info.model_copy(update={"queue_ms": 0, "edges": [], "old_versions": []})
    if _read_note(path := _note_path(remote, remote.version)) != info:
        with if_possible("the server's description"):
            write_atomically(path, info.model_dump_json().encode())


def recall(remote: Remote) -> ModelInfo | None:
    """Returns what this server last said of this model, or of its pinned version, or None."""
    notes = filter(None, (_read_note(_note_path(remote, pinned)) for pinned in (remote.version, None)))
    return next((info for info in notes if info.fingerprint.startswith(remote.version or "")), None)


class _Span(NamedTuple):
    """What the store keeps under one digest: a file of the bundle, or the piece of it from `start` on."""

    digest: str
    size_bytes: int
    file: str
    start: int | None = None


class CachedBundle(Bundle):
    """A bundle whose files are fetched on demand. Each enters the store only when it is whole and verified.

    Reading a stored file needs no lock and no room on the disk.
    """

    def __init__(self, remote: Remote, served: ModelInfo, deadline: Deadline = NO_DEADLINE) -> None:
        """Opens a served bundle, and fetches the files that describe it within `deadline`."""
        self.remote, self.served, self._key = remote, served, served.manifest_sha256
        self._store, self._deadline = Store(), deadline
        self._fits = {
            f"{FITS}/{fit.encoder}": FileInfo(sha256=fit.encoder, size_bytes=fit.encoder_bytes)
            for fit in (served.calibration.every_fit if served.calibration else ())
        }
        self.close = weakref.finalize(self, self._store.hold(self._key))
        super().__init__(self._store.files, remote.name)
        self._deadline = NO_DEADLINE

    def _read_manifest(self) -> bytes:
        return self.read(MANIFEST)

    def read_graph(self) -> Graph:
        infos = (self.manifest.files | self._fits).values()
        digests = [one.sha256 for info in infos for one in (info, *info.pieces)]
        record = Record(name=self.name, fingerprint=self.fingerprint, digests=sorted({self._key, *digests}))
        self._store.register(self._key, record)
        self.fetch([DAG, EXAMPLE])
        return super().read_graph()

    def _info(self, file: str) -> FileInfo:
        if file == MANIFEST:
            return FileInfo(sha256=self._key, size_bytes=0)
        if file in self._fits:
            return self._fits[file]
        if file not in self.manifest.files:
            raise BadBundle(f"The server's {self.name} lists no {file}. Run cutline prepare again.")
        return self.manifest.files[file]

    def _spans(self, file: str) -> list[_Span]:
        info = self._info(file)
        if not info.pieces or self._store.find(info.sha256):
            return [_Span(info.sha256, info.size_bytes, file)]
        starts = accumulate((piece.size_bytes for piece in info.pieces), initial=0)
        placed = zip(info.pieces, starts, strict=False)
        return [_Span(piece.sha256, piece.size_bytes, file, start) for piece, start in placed]

    def read(self, file: str) -> bytes:
        """Returns a file's checked bytes. It fetches a file that is missing, or that was damaged on the disk."""
        for _ in range(2):
            self.fetch([file])
            paths = {span: self._store.find(span.digest) for span in self._spans(file)}
            with suppress(OSError):
                data = b"".join(path.read_bytes() for path in paths.values() if path)
                if sha256(data).hexdigest() == self._info(file).sha256:
                    return data
            with self._storing():
                for span, path in paths.items():
                    if path and not _matches(path, span.digest):
                        path.unlink(missing_ok=True)
        raise NoStorage(
            f"{file} of {self.name} keeps changing under {home()}. Set CUTLINE_HOME to another folder."
        )

    def derived(self, name: str, make: Callable[[], bytes]) -> bytes:
        return self._store.derived(self._key, name, make)

    def _missing(self, files: Iterable[str]) -> list[_Span]:
        spans = {span.digest: span for file in files for span in self._spans(file)}
        return [span for span in spans.values() if not self._store.find(span.digest)]

    def has(self, file: str) -> bool:
        return file in self.manifest.files and not self._missing([file])

    def calibration(self) -> Calibration | None:
        return self.served.calibration

    def read_fit(self, digest: str) -> bytes:
        return self.read(f"{FITS}/{digest}")

    def fetch_encoders(self, one: Pass, deadline: Deadline) -> None:
        """Fetches the fitted codec's encoders for a pass, if the pass uses that codec."""
        if self.served.calibration and isinstance(one.codec, Fitted):
            fits = filter(None, self.served.calibration.fits[one.cut])
            self.fetch([f"{FITS}/{fit.encoder}" for fit in fits], deadline)

    def fetch(self, files: Iterable[str], deadline: Deadline | None = None) -> None:
        """Downloads those of the files that the store lacks. One process at a time does so for a version."""
        deadline = deadline or self._deadline
        if not self._missing(files := list(files)):
            return
        lock = self._store.download_lock(self._key)
        with self._storing():
            while not lock.is_locked:
                if deadline() <= 0 or self.remote.closed.is_set():
                    raise Unavailable(
                        f"{self.remote.name} was not downloaded in time. Try again to get the rest."
                    )
                with suppress(Timeout):
                    lock.acquire(timeout=0.1)
            try:
                spans = self._missing(files)  # another process may have fetched them meanwhile
                total_bytes = sum(span.size_bytes for span in spans)
                # Until the manifest is read, the files that it shares with others look unused.
                if files != [MANIFEST]:
                    self._store.make_room(total_bytes)
                with _progress(self.remote.name, total_bytes) as report:
                    for span in spans:
                        for size_bytes in self._download(span, deadline):
                            report(size_bytes)
            finally:
                lock.release()

    @contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NoStorage(
                f"Cannot store {self.remote.name} under {home()}: {error.strerror or one_line(error)}. "
                "Make room there, or set CUTLINE_HOME to another folder."
            ) from error

    def _download(self, span: _Span, deadline: Deadline) -> Iterator[int]:
        """Downloads a span into the store, and yields the number of bytes that each step adds."""
        part = self._store.files / f"{span.digest}.{self._key[:12]}.part"
        for _ in range(2):  # what an earlier run left may be the damaged part
            try:
                yield from self._complete(span, part, deadline)
            except OSError:
                part.unlink(missing_ok=True)
                raise
            if _matches(part, span.digest):
                part.replace(self._store.files / span.digest)
                return
            part.unlink()
        # The server checks a file before it sends it, so this is the doing of something in between.
        raise Unavailable(
            f"{span.file} from {self.remote.url} does not match its checksum. Check any proxy on the way there."
        )

    def _complete(self, span: _Span, part: Path, deadline: Deadline) -> Iterator[int]:
        """Downloads the rest of the file `part`, and tries again for as long as each try gets further.

        Only a first try of a whole file is compressed, since a block that is cut short yields nothing.
        """
        stalled, max_bytes, start = 0, span.size_bytes or _MAX_MANIFEST_BYTES, span.start or 0
        with part.open("ab") as sink:
            yield sink.tell()
            while (before := sink.tell()) < max_bytes:
                whole = span.start is None and not before and not stalled
                wanted = None if whole else range(start + before, start + max_bytes)
                try:
                    for chunk in self.remote.download(span.file, self.served.fingerprint, wanted, deadline):
                        room = max_bytes - sink.tell()
                        yield sink.write(chunk[:room])
                        if len(chunk) > room:
                            break
                    return
                except Unavailable:
                    stalled = 0 if sink.tell() > before else stalled + 1
                    if stalled >= _TRIES_WITHOUT_PROGRESS:
                        raise


@contextmanager
def _progress(name: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    from rich import console, markup, progress

    columns = (
        "{task.description}",
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    stderr, quiet = console.Console(stderr=True), total_bytes < _QUIET_BYTES
    with progress.Progress(*columns, console=stderr, disable=quiet, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task(f"Fetching {markup.escape(name)}", total=total_bytes))


def _matches(path: Path, digest: str) -> bool:
    try:
        return file_sha256(path) == digest
    except OSError:
        return False
