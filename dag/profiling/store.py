"""Profiles on disk: one file per edge, engine and torch device, in a folder per architecture."""

from __future__ import annotations

import logging
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from pydantic import ValidationError

from dag.bundle.reader import Bundle
from shared.errors import BadOption, TooLarge, one_line
from shared.machine import write_atomically
from shared.messages import Profile

log = logging.getLogger("cutline")

MAX_PROFILES, MAX_OF_ONE_EDGE = 10_000, 16
MAX_STORED_BYTES = 2**30

_writing = threading.Lock()  # without it, two writers could both find room for one more


class ProfileStore:
    """The profiles of one architecture. Every read goes to the disk, so several servers can share a store."""

    def __init__(self, bundle: Bundle, by_fingerprint: Path) -> None:
        """Opens the store. It first copies in any profiles that an earlier release kept in `by_fingerprint`."""
        self._fingerprint, self._folder = bundle.fingerprint, by_fingerprint.with_name(bundle.architecture)
        copied = self._folder / f"{by_fingerprint.name}.copied"
        try:
            if by_fingerprint.is_dir() and not copied.exists():
                shutil.copytree(by_fingerprint, self._folder, dirs_exist_ok=True)
                copied.touch()
        except OSError:
            self._folder = by_fingerprint

    def _stats(self, *wanted: str | None) -> Iterator[tuple[Path, os.stat_result]]:
        """Yields the files of this edge, engine and device, where None matches any. A file may vanish at any moment."""
        for path in self._folder.glob("*=*=*.json"):
            found = map(unquote, path.stem.split("="))
            if all(want in (None, part) for want, part in zip(wanted, found, strict=False)):
                with suppress(FileNotFoundError):
                    yield path, path.stat()

    def _files(self, *wanted: str | None) -> list[Path]:
        return [path for path, _ in sorted(self._stats(*wanted), key=lambda file: -file[1].st_mtime_ns)]

    def edges(self) -> list[str]:
        """Returns the names of the devices that have a profile, with the newest first."""
        return list(dict.fromkeys(unquote(path.name.partition("=")[0]) for path in self._files()))

    def newest(
        self, edge: str | None = None, engine: str | None = None, device: str | None = None
    ) -> Profile | None:
        """Returns the newest readable profile that matches, or None."""
        for path in self._files(edge, engine, device):
            try:
                profile = Profile.model_validate_json(path.read_bytes())
                return profile.model_copy(update={"fingerprint": self._fingerprint})
            except (ValidationError, OSError) as error:
                log.warning("Ignoring the damaged profile %s: %s", path, one_line(error))
        return None

    def delete(self, edge: str) -> bool:
        """Deletes a device's profiles, and returns whether it had any."""
        paths = self._files(edge)
        for path in paths:
            path.unlink(missing_ok=True)
        return bool(paths)

    def put(self, profile: Profile) -> None:
        """Stores a profile in place of the one with the same edge, engine and device."""
        path = self._folder / f"{quote(profile.edge, safe='')}={profile.engine}={profile.device}.json"
        if len(path.name) > 255:
            raise BadOption(f"The edge name {profile.edge!r} is too long. Use a shorter one.")
        data = profile.model_dump_json().encode()
        with _writing:
            others = [status.st_size for other, status in self._stats() if other != path]
            if len(others) >= MAX_PROFILES or sum(others) + len(data) > MAX_STORED_BYTES:
                raise TooLarge(
                    f"This model has {len(others):,} profiles stored, which is the limit in count or bytes. "
                    "Delete those of devices that are gone."
                )
            write_atomically(path, data)
            for oldest in self._files(profile.edge)[MAX_OF_ONE_EDGE:]:
                oldest.unlink(missing_ok=True)
