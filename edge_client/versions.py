"""Which version of its model a client runs, and how it follows the server's rollouts."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from dag.bundle.succession import check_successor
from edge_client.contact import Contact
from edge_client.device import Device, default_edge
from edge_client.monitor import Background
from edge_client.network.cache import CachedBundle
from edge_client.network.remote import Outdated, Remote
from edge_client.reporter import REPORT_EVERY_S, Reporter
from edge_client.session import Session
from shared.errors import CutlineError, NoStorage, NotFound, Unauthorized, Unavailable, WeightsMismatch
from shared.messages import ModelVersions
from shared.options import ClientOptions

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger("cutline")

_LAST_REPORT_S = 0.5
_RETRY_S, _RETRY_WITHOUT_ROOM_S = 2.0, 60.0
_PASSING = (Unavailable, NoStorage, NotFound, Unauthorized)  # these say nothing against a new version


class OneVersion:
    """For measuring: one session on a device that others share, which reports to no one. It takes `remote` over."""

    reporter: Reporter | None = None
    model: nn.Module | None = None
    takes_photos = False

    def __init__(self, remote: Remote, open_first: Callable[[], Session]) -> None:
        self.remote = remote
        try:
            self.session = open_first()
        except BaseException:
            remote.close()
            raise

    def for_call(self) -> Session:
        return self.session

    def catch_up(self, outdated: Session, error: Outdated) -> Session:
        raise error

    def close(self) -> None:
        self.remote.close()
        self.session.close()


class Versions(OneVersion):
    """A call takes one session and keeps it, so no answer mixes two versions. Safe to use from several threads."""

    reporter: Reporter

    def __init__(self, remote: Remote, model: nn.Module | None, options: ClientOptions, follow: bool) -> None:
        self.model, self._options, self._contact = model, options, Contact(remote, model, options)
        self._follows = remote.follows = follow and model is None and options.connection.version is None
        self._lock = threading.Lock()  # held to replace the session
        self._found: CachedBundle | None = None  # ready for a call to adopt
        self._declined: tuple[str, str | None] | None = None
        self._told, self._retry_at = False, 0.0
        super().__init__(remote, self._contact.start)
        self.reporter = Reporter(remote, options.connection.edge or default_edge())
        # Two threads, so that a long download does not silence the device.
        self._threads = [Background(self._report)]
        if self._follows or self.session.bundle is None:
            self._threads.append(Background(self._follow if self._follows else self._find))

    def for_call(self) -> Session:
        """Some sessions can be opened only in a call. Other calls carry on meanwhile, if there is memory for both."""
        if self._found and self._lock.acquire(blocking=self._options.goal.max_memory_mb is not None):
            try:
                cache = None if self.remote.closed.is_set() else self._found
                if cache and self._follows:
                    self._try_switch(cache)
                elif cache:
                    self.session = self._contact.adopt(self.session, cache)
            finally:
                self._found = None
                self._lock.release()
        return self.session

    def _find(self) -> None:
        session = self.session
        if not (session.bundle or self._found) and session.router.look_is_due():
            self._found = self._contact.look(session)

    def _send_report(self, session: Session, seconds: float) -> ModelVersions | None:
        bundle = session.bundle
        return (
            self.reporter.send(bundle.fingerprint, session.router.timed_link(), seconds) if bundle else None
        )

    def _report(self) -> None:
        session = self.session
        served = self._send_report(session, REPORT_EVERY_S) if self.reporter.is_due else None
        if served is None or session.bundle is None:
            return
        version, name = session.bundle.fingerprint, self.remote.name
        self.remote.follows = self._follows and self._revision(served) != self._declined
        if self._follows and self._is_new(served):
            self.remote.outdated.set()
        elif version not in (served.fingerprint, *served.old_versions):
            gone = f"The server no longer has the version {version} of {name}, but {served.fingerprint}."
            session.router.server_failed(WeightsMismatch(f"{gone} Connect again with that one."))
        elif version != served.fingerprint and self.model is not None and not self._told:
            self._told = True
            log.warning(
                "The server has a new version of %s, %s, which a client with its own model cannot follow. "
                "Calls will fail with weights_mismatch once the server lets %s go. Connect again with the new weights.",
                name,
                served.fingerprint,
                version,
            )

    def _revision(self, served: ModelVersions) -> tuple[str, str | None]:
        """New labels or preprocessing count as much as new weights, and so does a calibration that is used."""
        return served.manifest_sha256, served.calibration_id if self._options.goal.min_agreement else None

    def _is_new(self, served: ModelVersions) -> bool:
        assert self.session.bundle is not None
        return self._revision(served) not in (self._revision(self.session.bundle.served), self._declined)

    def _follow(self) -> None:
        if self._found or not self.remote.outdated.is_set() or time.monotonic() < self._retry_at:
            return None
        # Two versions would not fit under a memory limit, and MPS must stay on the caller's thread.
        in_a_call = self._options.goal.max_memory_mb is not None or self.session.runner.stays_on_caller
        with self._lock:
            try:
                cache = self._fetch_new()
            except CutlineError as error:
                return self._postpone(error)
            if in_a_call:
                self._found = cache
            elif cache:
                self._try_switch(cache)
        return None

    def _fetch_new(self) -> CachedBundle | None:
        """With the same files as the device has of its present version."""
        self.remote.outdated.clear()
        info, present = self.remote.info(), self.session.bundle
        if present is None or not self._is_new(info):
            return None
        cache = CachedBundle(self.remote, info)
        cache.fetch(file for file in cache.manifest.files if present.has(file))
        return cache

    def _postpone(self, error: CutlineError) -> None:
        lacks_room = isinstance(error, NoStorage)
        log.log(logging.WARNING if lacks_room else logging.INFO, "The new version must wait. %s", error)
        self._retry_at = time.monotonic() + (_RETRY_WITHOUT_ROOM_S if lacks_room else _RETRY_S)
        self.remote.outdated.set()

    def _try_switch(self, cache: CachedBundle) -> None:
        old, remote = self.session, self.remote
        try:
            device = Device(cache, None, self._options)
            if old.bundle:
                check_successor(old.bundle, cache, old.router.last_size.shapes, self.takes_photos)
            old.runner.make_room()
            self.session = self._contact.open(device)
        except _PASSING as error:
            self._postpone(error)
        except CutlineError as error:
            self._declined, remote.follows = self._revision(cache.served), False
            log.warning(
                "This client stays on its version of %s, as the new one does not suit it. %s",
                remote.name,
                error,
            )
        else:
            remote.follows = True
            old.close(wait=False)
            log.info("Now running version %s of %s.", cache.fingerprint, remote.name)

    def catch_up(self, outdated: Session, error: Outdated) -> Session:
        """For a call that the device cannot finish, and whose version has gone: it waits for the new one."""
        if self._options.connection.deadline_ms is not None:
            raise error
        with self._lock:
            if self.session is outdated and (cache := self._found or self._fetch_new()):
                self._found = None
                self._try_switch(cache)
        return self.session

    def close(self) -> None:
        if self.reporter.has_news and self.session.router.server_is_up:
            self._send_report(self.session, _LAST_REPORT_S)
        self.remote.close()
        for thread in self._threads:
            thread.stop()
        with self._lock:
            super().close()
        if self.session.bundle:
            self.session.bundle.close()
