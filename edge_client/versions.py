"""Finding the version of its model that a client should run: at first contact, and after each rollout."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from dag.bundle.succession import check_successor
from edge_client.device import Device
from edge_client.network.cache import CachedBundle, recall, remember
from edge_client.network.remote import NO_DEADLINE, Remote
from edge_client.network.transport import Deadline, within
from edge_client.session import PING, PING_S, Session, open_session, session_without_bundle
from shared.errors import CutlineError, NoStorage, NotFound, Unauthorized, Unavailable, WeightsMismatch
from shared.messages import ModelInfo, ModelVersions
from shared.options import ClientOptions

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger("cutline")

# For a device that can start alone; any other waits as long as the server keeps talking.
_FIRST_CONTACT_S, _FIRST_FILES_S = 3.0, 10.0
_REPEATS_IN_A_CALL = 3
_RETRY_S, _RETRY_WITHOUT_ROOM_S = 2.0, 60.0
_PASSING = (Unavailable, NoStorage, NotFound, Unauthorized)  # these say nothing against a new version


def find_bundle(
    remote: Remote, contact: Deadline = NO_DEADLINE, files: Deadline = NO_DEADLINE
) -> CachedBundle:
    info = remote.info(contact)
    if info.precision != "float32":
        log.warning(
            "The server computes in %s, which agrees with float32 to %.5f.",
            info.precision,
            info.precision_agreement,
        )
    return CachedBundle(remote, info, files)


class Versions:
    """It fetches bundles and opens sessions on them. A `Server` holds the session, and swaps it."""

    def __init__(
        self,
        remote: Remote,
        model: nn.Module | None,
        options: ClientOptions,
        follow: bool,
        has_peers: bool = False,
    ) -> None:
        self.model, self._remote, self.options, self._has_peers = model, remote, options, has_peers
        self.peers: Callable[[], list[Device]] = (
            list  # this device on the other servers, the one in use first
        )
        self._follows = remote.follows = follow and model is None and options.connection.version is None
        self.found: CachedBundle | None = None  # fetched, and ready for `successor`
        self.takes_photos = False  # then no version that lacks preprocessing is followed
        self._declined: tuple[str, str | None] | None = None
        self._told, self._retry_at = False, 0.0

    @property
    def _may_start_alone(self) -> bool:
        """Without a bundle, the whole model's need for memory is unknown, so a limit rules that out."""
        return (
            self.model is not None
            and self.options.connection.fallback
            and self.options.goal.max_memory_mb is None
        )

    def _remembered(self) -> ModelInfo | None:
        return recall(self._remote) if self.options.connection.fallback else None

    def first_session(self) -> Session:
        """On the server's bundle."""
        can_do_without = self._has_peers or self._may_start_alone or self._remembered()
        contact = within(_FIRST_CONTACT_S) if can_do_without else NO_DEADLINE
        files = within(_FIRST_FILES_S) if self._may_start_alone else NO_DEADLINE
        return self._open(self._matching_device(find_bundle(self._remote, contact, files)))

    def session_alone(self, outage: CutlineError) -> Session | None:
        """For a server that is away: on the user's model, or else on the cache's bundle."""
        if self._may_start_alone and self.model is not None:
            from edge_client.heads.hooks import WholeModelRunner

            return session_without_bundle(WholeModelRunner(self.model), self._remote, outage)
        remembered = self._remembered()
        return (
            self._open(self._device(CachedBundle(self._remote, remembered)), outage) if remembered else None
        )

    def session_in_waiting(self, beside: Session, outage: CutlineError) -> Session:
        """It takes no call, and only looks for its server."""
        return session_without_bundle(beside.runner, self._remote, outage)

    def _device(self, cache: CachedBundle) -> Device:
        return Device(cache, self.model, self.options, self.peers())

    def _open(
        self,
        device: Device,
        outage: CutlineError | None = None,
        repeats: int | None = None,
        is_spare: bool | None = None,
    ) -> Session:
        """A version is remembered only once it runs, so that a start without the server finds its layers."""
        is_spare = bool(self.peers()) if is_spare is None else is_spare
        role: Literal["only", "first", "spare"] = (
            "spare" if is_spare else "first" if self._has_peers else "only"
        )
        session = open_session(device, self._remote, self.options, outage, repeats, role=role)
        remember(self._remote, device.bundle.served)
        return session

    def _matching_device(self, cache: CachedBundle) -> Device:
        """During a rollout, the user's own model may be a version that is old and still served."""
        for peer in self.peers()[:1] if self.model is None else ():
            try:
                check_successor(peer.bundle, cache, (), self.takes_photos)
            except CutlineError as error:
                raise WeightsMismatch(
                    f"Its {cache.name} cannot stand in for that of {peer.bundle.remote.url}. {error}"
                ) from None
        try:
            return self._device(cache)
        except WeightsMismatch:
            for version in [] if self.options.connection.version else cache.served.old_versions:
                with suppress(WeightsMismatch):
                    return self._device(CachedBundle(self._remote, self._remote.info(version=version)))
            raise

    def hear(self, session: Session, served: ModelVersions) -> None:
        """The server's reply to a report."""
        assert session.bundle is not None
        version, name = session.bundle.fingerprint, self._remote.name
        self._remote.follows = self._follows and self._revision(served) != self._declined
        if self._follows and self._is_new(served, session.bundle):
            self._remote.outdated.set()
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
        return served.manifest_sha256, served.calibration_id if self.options.goal.min_agreement else None

    def _is_new(self, served: ModelVersions, present: CachedBundle) -> bool:
        return self._revision(served) not in (self._revision(present.served), self._declined)

    def fetch(self, session: Session) -> Iterator[None]:
        """The job that finds a first bundle for a session without one, or a new version for one that follows."""
        if self.found:
            return
        try:
            if session.bundle is None and session.misses_server:
                self._remote.probe(PING, within(PING_S))
                cache = find_bundle(self._remote)
                if self._revision(cache.served) == self._declined:
                    raise Unavailable(session.router.health.why, _RETRY_S)
                if self.model is not None and not self.options.placement.runs_own_model:
                    yield from cache.fetching(cache.layer_files(cache.graph.args))
                self.found = cache
            elif self._remote.outdated.is_set() and time.monotonic() >= self._retry_at:
                yield from self.fetch_new(session, session.unless_silent())
        except CutlineError as error:
            self._postpone(error) if session.bundle else session.router.server_failed(error)

    def fetch_new(self, session: Session, deadline: Deadline = NO_DEADLINE) -> Iterator[None]:
        """With the same files as the device has of its present version."""
        self._remote.outdated.clear()
        info, present = self._remote.info(deadline), session.bundle
        if present and self._is_new(info, present):
            cache = CachedBundle(self._remote, info, deadline)
            yield from cache.fetching(filter(present.has, cache.manifest.files), deadline)
            self.found = cache

    def _postpone(self, error: CutlineError) -> None:
        lacks_room = isinstance(error, NoStorage)
        log.log(logging.WARNING if lacks_room else logging.INFO, "The new version must wait. %s", error)
        self._retry_at = time.monotonic() + (_RETRY_WITHOUT_ROOM_S if lacks_room else _RETRY_S)
        self._remote.outdated.set()

    def needs_call(self, session: Session) -> bool:
        """Whether only a call may open the successor.

        The user's model and MPS must stay on the caller's thread, and under a memory limit two versions would not fit.
        """
        is_limited = self.options.goal.max_memory_mb is not None
        return self.model is not None or is_limited or session.runner.stays_on_caller

    def successor(self, old: Session) -> Session:
        """The session on the bundle that was found. It is still `old` if that cannot be opened."""
        try:
            if self.found is None or self._remote.closed.is_set():
                return old
            return self._follow(old, old.bundle, self.found) if old.bundle else self._adopt(old, self.found)
        finally:
            self.found = None

    def _adopt(self, alone: Session, cache: CachedBundle) -> Session:
        try:
            device, outage = self._matching_device(cache), Unavailable("The server is not ready yet.")
            return self._open(device, outage, _REPEATS_IN_A_CALL)
        except CutlineError as error:
            is_refused = not isinstance(error, Unavailable | NoStorage)
            if is_refused and self.peers() and not isinstance(error, _PASSING):
                self._declined = self._revision(cache.served)
                log.warning("%s is not used. %s", self._remote.url, error)
            alone.router.server_failed(error, refused=is_refused)
            return alone

    def _follow(self, old: Session, present: CachedBundle, cache: CachedBundle) -> Session:
        remote = self._remote
        if not self._is_new(cache.served, present):  # a call has caught up meanwhile
            return old
        try:
            device = self._device(cache)
            check_successor(present, cache, old.router.size.shapes, self.takes_photos)
            if not old.router.is_spare:
                old.runner.make_room()
            new = self._open(device, is_spare=old.router.is_spare)
        except _PASSING as error:
            self._postpone(error)
            return old
        except CutlineError as error:
            self._declined, remote.follows = self._revision(cache.served), False
            log.warning(
                "This client stays on its version of %s, as the new one does not suit it. %s",
                remote.name,
                error,
            )
            return old
        remote.follows = True
        log.info("Now running version %s of %s.", cache.fingerprint, remote.name)
        return new
