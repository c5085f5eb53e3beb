"""The files of every bundle that this device has fetched, each kept once under its SHA-256.

docs/reference/formats.md specifies the folders. Those of version 1, which hold a whole bundle each, are read where they are.
"""

from __future__ import annotations

import json
import math
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock
from pydantic import BaseModel

from dag.bundle.manifest import MANIFEST
from shared.errors import BadOption
from shared.machine import home, read_checked, write_atomically, write_checked
from shared.wire import checksum

_DEFAULT_LIMIT_MB = "2000"
_MAX_DERIVED = 8  # for each version
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


class Record(BaseModel):
    format_version: Literal[2] = 2
    name: str
    fingerprint: str
    digests: list[str]  # of everything that the version may need, fetched or not


class Version(NamedTuple):
    key: str  # the SHA-256 of its manifest
    record: Record
    used_at: float
    in_use: bool


class _OldFolder(NamedTuple):
    path: Path
    fingerprint: str
    files: dict[str, Path]  # by digest


def _limit_bytes() -> float:
    text = os.environ.get("CUTLINE_CACHE_MB") or _DEFAULT_LIMIT_MB
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e6
    raise BadOption(f"CUTLINE_CACHE_MB must be a number of megabytes, such as 2000, not {text!r}.")


def _size_of(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):  # another process may be evicting
            total += path.stat().st_size if path.is_file() else 0
    return total


class Store:
    """The cache on disk, which several processes may share. A version that any of them holds is never evicted."""

    def __init__(self) -> None:
        self.home, self.limit_bytes = home(), _limit_bytes()
        cache = self.home / "cache"
        self.files, self._versions, self._holds = cache / "files", cache / "versions", cache / "holds"

    def find(self, digest: str) -> Path | None:
        """Returns the path of the file with this SHA-256, or None if it has not been fetched."""
        if (path := self.files / digest).exists():
            return path
        found = (old.files[digest] for old in self._old_folders.values() if digest in old.files)
        return next(filter(Path.exists, found), None)

    @cached_property
    def _old_folders(self) -> dict[str, _OldFolder]:
        folders = {}
        for path in self.home.glob(f"bundles/*/{MANIFEST}"):
            with suppress(*_UNREADABLE):
                data, folder = path.read_bytes(), path.parent
                key, manifest = sha256(data).hexdigest(), json.loads(data)
                held = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*")}
                files = {one["sha256"]: held[name] for name, one in manifest["files"].items() if name in held}
                folders[key] = _OldFolder(folder, manifest["fingerprint"], files | {key: path})
        return folders

    def download_lock(self, key: str) -> FileLock:
        for folder in (self.files, self._versions):
            folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._versions / f"{key}.lock")

    def hold(self, key: str) -> Callable[[], None]:
        """Keeps a version from eviction, until the returned function is called or the process ends."""
        lock, pid = FileLock(self._holds / f"{key}.{secrets.token_hex(6)}", thread_local=False), os.getpid()
        with suppress(OSError):  # nothing can be evicted from a read-only disk either
            self._holds.mkdir(parents=True, exist_ok=True)
            lock.acquire()

        def release() -> None:
            if os.getpid() == pid:
                with suppress(OSError):
                    lock.release()
                    Path(lock.lock_file).unlink(missing_ok=True)
                    os.utime(self._versions / f"{key}.json")

        return release

    def register(self, key: str, record: Record) -> None:
        """Stores a version's record, and marks it as used now. A record changes when the calibration's files do."""
        path, data = self._versions / f"{key}.json", record.model_dump_json().encode()
        with suppress(OSError):
            os.utime(path) if path.exists() and path.read_bytes() == data else write_atomically(path, data)

    def derived(self, key: str, name: str, make: Callable[[], bytes]) -> bytes:
        """Returns what is kept for a version under `name`. If there is nothing, it calls `make` and keeps that."""
        path = self._versions / f"{key}.{checksum(name.encode())}.derived"
        if (data := read_checked(path)) is None:
            data = make()
            with suppress(OSError):
                newest = sorted(self._versions.glob(f"{key}.*.derived"), key=lambda one: -one.stat().st_mtime)
                for old in newest[_MAX_DERIVED - 1 :]:
                    old.unlink()
                self.make_room(len(data))
                write_checked(path, data)
        return data

    def _held(self) -> set[str]:
        """Returns the keys of the versions that a running process holds."""
        held = set()
        for path in self._holds.glob("*"):
            try:
                with FileLock(path, timeout=0):
                    pass
                path.unlink(missing_ok=True)  # its process was killed
            except OSError:
                held.add(path.stem)
        return held

    def _old_records(self) -> Iterator[tuple[str, Record, Path]]:
        names = {}
        for note in self.home.glob("servers/*.json"):
            with suppress(*_UNREADABLE):
                info = json.loads(note.read_bytes())
                names[info["manifest_sha256"]] = info["name"]
        for key, old in self._old_folders.items():
            record = Record(name=names.get(key, "unknown"), fingerprint=old.fingerprint, digests=[*old.files])
            yield key, record, old.path

    def versions(self) -> list[Version]:
        """Returns the stored versions, with the least recently used first."""
        held, found = self._held(), {}
        for key, record, path in self._old_records():
            with suppress(OSError):
                found[key] = Version(key, record, path.stat().st_mtime, key in held)
        for path in self._versions.glob("*.json"):
            with suppress(*_UNREADABLE):
                record = Record.model_validate_json(path.read_bytes())
                found[path.stem] = Version(path.stem, record, path.stat().st_mtime, path.stem in held)
        return sorted(found.values(), key=lambda version: version.used_at)

    def size_bytes(self, version: Version | None = None) -> int:
        if version:
            fetched = filter(None, map(self.find, version.record.digests))
            return _size_of([*fetched, *self._versions.glob(f"{version.key}.*")])
        return _size_of([*self.home.glob("cache/*/*"), *self.home.glob("bundles/**/*")])

    def make_room(self, more_bytes: int) -> None:
        """Evicts the least recently used versions until `more_bytes` fit. Those in use stay, even past the limit."""
        free_bytes, used_bytes = shutil.disk_usage(self.home).free, self.size_bytes()
        allowed_bytes = min(self.limit_bytes, used_bytes + free_bytes) - more_bytes
        if used_bytes > allowed_bytes:
            for keys in ([], *([version.key] for version in self.versions())):
                self.remove(keys)
                if self.size_bytes() <= allowed_bytes:
                    return

    def remove(self, keys: Collection[str]) -> None:
        """Deletes these versions, unless they are in use, and every file that no remaining version needs."""
        versions = self.versions()
        gone = {version.key for version in versions if version.key in keys and not version.in_use}
        needed = self._held().union(*(one.record.digests for one in versions if one.key not in gone))
        for key in gone:
            if old := self._old_folders.pop(key, None):
                self.files.mkdir(parents=True, exist_ok=True)
                for digest in needed & old.files.keys():
                    with suppress(FileNotFoundError):
                        old.files[digest].replace(self.files / digest)
                shutil.rmtree(old.path)
            for path in self._versions.glob(f"{key}.*"):
                path.unlink(missing_ok=True)
        for path in self.files.glob("*"):
            if path.name.partition(".")[0] not in needed:
                path.unlink(missing_ok=True)
