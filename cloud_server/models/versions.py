"""Each served model's current version, and the older ones that devices still use."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from cloud_server.models.served import Served
from shared.errors import UnknownModel, WeightsMismatch, suggest

MAX_OLD_VERSIONS = 4  # for each model
_SHORTEST = 8  # digits that may stand for a fingerprint


class Versions:
    """The served versions of each model. A method that changes them returns those that it let go, for the caller to free."""

    def __init__(self) -> None:
        # Newest first. It is replaced and never changed, so that reading needs no lock.
        self._models: dict[str, list[Served]] = {}
        self.staged: dict[str, Served] = {}  # answered, but not current yet; replaced likewise
        self._lock = threading.Lock()

    @property
    def current(self) -> dict[str, Served]:
        return {name: versions[0] for name, versions in self._models.items()}

    @property
    def every(self) -> list[Served]:
        return [*self.staged.values(), *(served for versions in self._models.values() for served in versions)]

    def of(self, name: str) -> list[Served]:
        """Returns a model's versions with the current one first, or raises UnknownModel."""
        staged, models = self.staged.get(name), self._models
        if name not in models:
            if staged:
                return [staged]
            raise UnknownModel(f"The server has no model {name[:200]!r}. {suggest(name, models)}")
        return models[name]

    def use(self, name: str, version: str | None = None) -> Served:
        """Returns a version and marks it as used. `version` is a fingerprint or its start, and None is the current one."""
        staged, versions = self.staged.get(name), self.of(name)
        for served in filter(None, (*versions, staged)):
            if version is None or (
                len(version) >= _SHORTEST and served.bundle.fingerprint.startswith(version)
            ):
                served.used_at = time.monotonic()
                return served
        raise WeightsMismatch(
            f"The server's {name} has other weights or another graph than the version {str(version)[:32]!r}. "
            f"Its current version is {versions[0].bundle.fingerprint}. Connect again with that one."
        )

    def add(self, served: Served) -> list[Served]:
        """Makes `served` its model's current version."""
        name, fingerprint = served.bundle.name, served.bundle.fingerprint
        with self._lock:
            before = self._models.get(name, [])
            for previous in before[:1]:
                previous.used_at = time.monotonic()
            others = [one for one in before if one.bundle.fingerprint != fingerprint]
            after = [served, *others[:MAX_OLD_VERSIONS]]
            self._models = {**self._models, name: after}
        return [one for one in (*before, *self.unstage(name)) if one not in after]

    def stage(self, served: Served) -> list[Served]:
        """Has `served` answer the requests that name it, without making it the current version."""
        replaced = self.unstage(served.bundle.name)
        self.staged = {**self.staged, served.bundle.name: served}
        return replaced

    def unstage(self, name: str) -> list[Served]:
        staged, self.staged = self.staged, {other: one for other, one in self.staged.items() if other != name}
        return [staged[name]] if name in staged else []

    def remove(self, name: str) -> list[Served]:
        with self._lock:
            models = dict(self._models)
            gone, self._models = models.pop(name, []), models
        return gone

    def drop_old(self, is_unwanted: Callable[[Served], bool]) -> list[Served]:
        with self._lock:
            gone = [one for versions in self._models.values() for one in versions[1:] if is_unwanted(one)]
            self._models = {
                name: [one for one in versions if one not in gone] for name, versions in self._models.items()
            }
        return gone
