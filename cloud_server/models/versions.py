"""Each served model's current version, and the older ones that devices still use."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from cloud_server.models.served import Served
from shared.errors import UnknownModel, WeightsMismatch, suggest

MAX_OLD_VERSIONS = 4  # for each model
_SHORTEST = 8  # digits that may stand for a fingerprint


class Versions:
    """The served versions of each model. A method that changes them returns those that it let go, for the caller to free."""

    def __init__(self) -> None:
        # Newest first. It is replaced and never changed, so that reading needs no lock.
        self._models: dict[str, list[Served]] = {}
        self.staged: list[Served] = []  # answered, but not current yet; replaced likewise
        self._lock = threading.Lock()

    @property
    def current(self) -> dict[str, Served]:
        return {name: versions[0] for name, versions in self._models.items()}

    @property
    def every(self) -> list[Served]:
        return [*self.staged, *(served for versions in self._models.values() for served in versions)]

    def of(self, name: str) -> list[Served]:
        """Returns a model's versions with the current one first, or raises UnknownModel."""
        staged = [one for one in self.staged if one.bundle.name == name]
        if versions := self._models.get(name) or staged:
            return versions
        raise UnknownModel(f"The server has no model {name[:200]!r}. {suggest(name, self._models)}")

    def use(self, name: str, version: str | None = None) -> Served:
        """Returns a version and marks it as used. `version` is a fingerprint or its start, and None is the current one."""
        staged = [one for one in self.staged if one.bundle.name == name]
        versions = self.of(name)
        for served in (*versions, *staged):
            if version is None or (
                len(version) >= _SHORTEST and served.bundle.fingerprint.startswith(version)
            ):
                served.used_at = time.monotonic()
                return served
        raise WeightsMismatch(
            f"The server's {name} has other weights or another graph than the version {str(version)[:32]!r}. "
            f"Its current version is {versions[0].bundle.fingerprint}. Connect again with that one."
        )

    def switch(self, folders: Mapping[str, Path]) -> list[Served]:
        """Makes the versions that were staged from `folders` the current ones, and drops every model that has no folder."""
        with self._lock:
            before = self.every
            models = {name: versions for name, versions in self._models.items() if name in folders}
            for served in self.staged:
                name, fingerprint = served.bundle.name, served.bundle.fingerprint
                if served.bundle.origin != folders.get(name):
                    continue
                if name in models:
                    models[name][0].used_at = time.monotonic()
                old = [one for one in models.get(name, ()) if one.bundle.fingerprint != fingerprint]
                models[name] = [served, *old[:MAX_OLD_VERSIONS]]
            self._models = models
            self.staged = []
            return [one for one in before if one not in self.every]

    def drop_old(self, is_unwanted: Callable[[Served], bool]) -> list[Served]:
        with self._lock:
            gone = [one for versions in self._models.values() for one in versions[1:] if is_unwanted(one)]
            self._models = {
                name: [one for one in versions if one not in gone] for name, versions in self._models.items()
            }
        return gone
