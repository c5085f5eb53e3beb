"""Finding the version of its model that a client should run: at first contact, and after each rollout."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from dag.bundle.succession import check_successor
from edge_client.adapt.health import Backoff
from edge_client.adapt.replica import Replica
from edge_client.cache.bundle import CachedBundle, recall, remember
from edge_client.connect import Role, open_replica, replica_without_bundle
from edge_client.device import Device
from edge_client.network.remote import NO_DEADLINE, Remote
from edge_client.network.transport import Deadline, within
from edge_client.session import PROBE_S
from shared.errors import CutlineError, NoStorage, NotFound, Unauthorized, Unavailable, WeightsMismatch
from shared.messages import ModelInfo, ModelVersions
from shared.options import ClientOptions

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger("cutline")

# For a device that can start alone; any other waits as long as the server keeps talking.
_FIRST_CONTACT_S, _FIRST_FILES_S = 3.0, 10.0
_REPEATS_IN_A_CALL = 3
_LONGEST_RETRY_S = 30.0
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
    """Fetches one server's bundles, and opens a replica on each. The client puts that in the place of the last."""

    def __init__(
        self,
        remote: Remote,
        model: nn.Module | None,
        options: ClientOptions,
        follow: bool,
        has_peers: bool = False,
    ) -> None:
        self.model, self.remote, self.options, self._has_peers = model, remote, options, has_peers
        self.peers: Callable[[], list[Device]] = (
            list  # this device on the other servers, the one in use first
        )
        self._follows = remote.follows = follow and model is None and options.connection.version is None
        self.found: CachedBundle | None = None  # fetched, and ready for `successor`
        self.takes_photos = False  # then no version that lacks preprocessing is followed
        self._declined: tuple[str, str | None] | None = None
        self._told, self._retries = False, Backoff(_LONGEST_RETRY_S)

    @property
    def _may_start_alone(self) -> bool:
        """Without a bundle, the whole model's need for memory is unknown, so a limit rules that out."""
        return (
            self.model is not None
            and self.options.connection.fallback
            and self.options.goal.max_memory_mb is None
        )

    def _remembered(self) -> ModelInfo | None:
        return recall(self.remote) if self.options.connection.fallback else None

    def open(self) -> Replica:
        """On the server's bundle."""
        can_do_without = self._has_peers or self._may_start_alone or self._remembered()
        contact = within(_FIRST_CONTACT_S) if can_do_without else NO_DEADLINE
        files = within(_FIRST_FILES_S) if self._may_start_alone else NO_DEADLINE
        return self._open(self._matching_device(find_bundle(self.remote, contact, files)))

    def open_alone(self, outage: CutlineError) -> Replica | None:
        """For a server that is away: on the user's model, or else on the cache's bundle."""
        if self._may_start_alone and self.model is not None:
            from edge_client.runners.hooks import WholeModelRunner

            return replica_without_bundle(WholeModelRunner(self.model), self.remote, outage)
        remembered = self._remembered()
        return self._open(self._device(CachedBundle(self.remote, remembered)), outage) if remembered else None

    def _device(self, cache: CachedBundle) -> Device:
        return Device(cache, self.model, self.options, self.peers())

    def _open(
        self,
        device: Device,
        outage: CutlineError | None = None,
        repeats: int | None = None,
        is_spare: bool | None = None,
    ) -> Replica:
        """A version is remembered only once it runs, so that a start without the server finds its layers."""
        is_spare = bool(self.peers()) if is_spare is None else is_spare
        role: Role = "spare" if is_spare else "first" if self._has_peers else "only"
        replica = open_replica(device, self.remote, self.options, outage, repeats, role=role)
        remember(self.remote, device.bundle.served)
        return replica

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
                    return self._device(CachedBundle(self.remote, self.remote.info(version=version)))
            raise

    def hear(self, replica: Replica, served: ModelVersions) -> None:
        """The server's reply to a report."""
        session = replica.session
        assert session.bundle is not None
        version, name = session.bundle.fingerprint, self.remote.name
        self.remote.follows = self._follows and self._revision(served) != self._declined
        if self._follows and self._is_new(served, session.bundle):
            self.remote.outdated.set()
        elif version not in (served.fingerprint, *served.old_versions):
            gone = f"The server no longer has the version {version} of {name}, but {served.fingerprint}."
            replica.lose(WeightsMismatch(f"{gone} Connect again with that one."))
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

    def fetch_at(self, replica: Replica) -> float:
        """When `fetch` is next due."""
        if self.found or (replica.session.bundle and not self.remote.outdated.is_set()):
            return math.inf
        return self._retries.until if replica.session.bundle else replica.health.look_at

    def fetch(self, replica: Replica) -> None:
        """Finds a first bundle for a replica without one, or a new version for one that follows."""
        try:
            if replica.session.bundle:
                return self.fetch_new(replica, replica.unless_silent())
            self.remote.probe(0, within(PROBE_S))
            cache = find_bundle(self.remote)
            if self._revision(cache.served) == self._declined and (outage := replica.health.outage):
                raise Unavailable(outage.why, PROBE_S)
            if self.model is not None and not self.options.placement.runs_own_model:
                cache.fetch(cache.layer_files(cache.graph.args))
            self.found = cache
        except CutlineError as error:
            self._postpone(error) if replica.session.bundle else replica.lose(error)

    def fetch_new(self, replica: Replica, deadline: Deadline = NO_DEADLINE) -> None:
        """Fetches the same files of the new version as the device has of its present one."""
        self.remote.outdated.clear()
        info, present = self.remote.info(deadline), replica.session.bundle
        if present and self._is_new(info, present):
            cache = CachedBundle(self.remote, info, deadline)
            cache.fetch(filter(present.has, cache.manifest.files), deadline)
            self.found = cache

    def _postpone(self, error: CutlineError) -> None:
        level = logging.WARNING if isinstance(error, NoStorage) else logging.INFO
        log.log(level, "The new version must wait. %s", error)
        self._retries.fail(time.perf_counter())
        self.remote.outdated.set()

    def needs_call(self, replica: Replica) -> bool:
        """Whether only a call may open the successor.

        The user's model and MPS must stay on the caller's thread, and under a memory limit two versions would not fit.
        """
        is_limited = self.options.goal.max_memory_mb is not None
        return self.model is not None or is_limited or replica.session.runner.stays_on_caller

    def successor(self, old: Replica) -> Replica:
        """A replica on the bundle that was found. It is still `old` if that cannot be opened."""
        try:
            if self.found is None or self.remote.closed.is_set():
                return old
            present = old.session.bundle
            return self._follow(old, present, self.found) if present else self._adopt(old, self.found)
        finally:
            self.found = None

    def _adopt(self, alone: Replica, cache: CachedBundle) -> Replica:
        try:
            device, outage = self._matching_device(cache), Unavailable("The server is not ready yet.")
            return self._open(device, outage, _REPEATS_IN_A_CALL)
        except CutlineError as error:
            is_refused = not isinstance(error, Unavailable | NoStorage)
            if is_refused and self.peers() and not isinstance(error, _PASSING):
                self._declined = self._revision(cache.served)
                log.warning("%s is not used. %s", self.remote.url, error)
            alone.lose(error, is_refused)
            return alone

    def _follow(self, old: Replica, present: CachedBundle, cache: CachedBundle) -> Replica:
        remote = self.remote
        if not self._is_new(cache.served, present):  # a call has caught up meanwhile
            return old
        try:
            device = self._device(cache)
            check_successor(present, cache, old.size.shapes, self.takes_photos)
            if not old.is_spare:
                old.session.runner.make_room()
            new = self._open(device, is_spare=old.is_spare)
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
        self._retries.reset()
        log.info("Now running version %s of %s.", cache.fingerprint, remote.name)
        return new
