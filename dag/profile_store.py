"""Profiles on disk: one file per edge, engine and torch device, in a folder per model."""

from __future__ import annotations

import logging
from pathlib import Path
from urllib.parse import quote, unquote

from pydantic import ValidationError

from shared.errors import BadOption, TooLarge, one_line
from shared.machine import write_atomically
from shared.messages import Profile

log = logging.getLogger("cutline")

MAX_PROFILES = 10_000
MAX_STORED_BYTES = 2**30


class ProfileStore:
    """Every read goes to the disk, so several servers can share one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("*=*=*.json"), key=lambda path: path.stat().st_mtime_ns, reverse=True)

    def edges(self) -> list[str]:
        """Newest first."""
        return list(dict.fromkeys(unquote(path.name.partition("=")[0]) for path in self._files()))

    def newest(
        self, edge: str | None = None, engine: str | None = None, device: str | None = None
    ) -> Profile | None:
        for path in self._files():
            found = map(unquote, path.stem.split("="))
            if all(
                wanted in (None, part) for wanted, part in zip((edge, engine, device), found, strict=False)
            ):
                try:
                    return Profile.model_validate_json(path.read_bytes())
                except ValidationError as error:
                    log.warning("Ignoring the damaged profile %s: %s", path, one_line(error))
        return None

    def put(self, profile: Profile) -> None:
        path = self._folder / f"{quote(profile.edge, safe='')}={profile.engine}={profile.device}.json"
        if len(path.name) > 255:
            raise BadOption(f"The edge name {profile.edge!r} is too long.")
        data = profile.model_dump_json().encode()
        others = [other.stat().st_size for other in self._folder.glob("*.json") if other != path]
        if len(others) >= MAX_PROFILES or sum(others) + len(data) > MAX_STORED_BYTES:
            raise TooLarge(
                f"This model has {len(others):,} profiles stored, which is the limit in count or bytes."
            )
        write_atomically(path, data)
