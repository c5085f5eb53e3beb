"""Finding the version of its model that a client should run: at first contact, and after each rollout."""

from __future__ import annotations

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from dag.bundle.succession import check_successor
from edge_client.adapt.health import Backoff
from edge_client.adapt.replica import Replica
from edge_client.cache.bundle import CachedBundle, recall, remember
from edge_client.connect import open_replica, replica_without_bundle
from edge_client.device import Device
from edge_client.network.remote import NO_DEADLINE, Remote
from edge_client.network.transport import Deadline, within
from edge_client.session import PROBE_S
from shared.codecs import Fitted, codec_named
from shared.errors import (
    CutlineError,
    Forbidden,
    NoStorage,
    NotFound,
    Unauthorized,
    Unavailable,
    WeightsMismatch,
)
from shared.messages import DeviceReport, ModelVersions
from shared.options import ClientOptions

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger("cutline")

# For a device that can start alone; any other waits as long as the server keeps talking.
_FIRST_CONTACT_S, _FIRST_FILES_S = 3.0, 10.0
_PASSING = (Unavailable, NoStorage, NotFound, Unauthorized)  # these say nothing against a new version


def find_bundle(
    remote: Remote, contact: Deadline = NO_DEADLINE, files: Deadline = NO_DEADLINE
) -> CachedBundle:
    """Asks the server for its model, and returns that bundle in this device's cache."""
    info = remote.info(contact)
    if info.precision != "float32":
        log.warning(
            "The server computes in %s, which agrees with float32 to %.5f.",
            info.precision,
            info.precision_agreement,
        )
    return CachedBundle(remote, info, files)


class Versions:
    """Follows the model on one server. It holds the `replica` that is open, and the bundle that was `found` to replace it.

    In its methods, `peers` are this device as it is set up for the other servers, with the one in use first.
    """

    replica: Replica

    def __init__(
        self, remote: Remote, model: nn.Module | None, options: ClientOptions, follow: bool, has_peers: bool
    ) -> None:
        self.model, self.remote, self.options, self._has_peers = model, remote, options, has_peers
        self._follows = remote.follows = follow and model is None and options.connection.version is None
        self.found: CachedBundle | None = None
        self.takes_photos = False  # then no version that lacks preprocessing is followed
        self.reported = Counter[str]()  # the calls that the server has heard of
        self._reporting, self._has_left = threading.Lock(), False
        self._declined: tuple[str, str | None] | None = None
        self._why_declined = ""
        self._told, self._retries = False, Backoff()
        # Without a bundle, the whole model's need for memory is unknown, so a limit rules that out.
        may_run_whole = options.connection.fallback and options.goal.max_memory_mb is None
        self._whole_model = model if may_run_whole else None
        self._remembered = recall(remote) if options.connection.fallback else None
        self._can_start_alone = self._whole_model is not None or self._remembered is not None

    def open(self, peers: Sequence[Device]) -> None:
        """Opens the server's bundle."""
        contact = within(_FIRST_CONTACT_S) if self._has_peers or self._can_start_alone else NO_DEADLINE
        files = NO_DEADLINE if self._whole_model is None else within(_FIRST_FILES_S)
        self._open(self._matching_device(find_bundle(self.remote, contact, files), peers), bool(peers))

    def open_alone(self, outage: CutlineError) -> bool:
        """Opens the user's model or else the cache's bundle, for a server that is away. Returns whether it could."""
        if self._whole_model is not None:
            from edge_client.runners.hooks import WholeModelRunner

            self.replica = replica_without_bundle(WholeModelRunner(self._whole_model), self.remote, outage)
        elif self._remembered:
            device = Device(CachedBundle(self.remote, self._remembered), self.model, self.options)
            self._open(device, False, outage)
        return self._can_start_alone

    def _open(self, device: Device, is_spare: bool, outage: CutlineError | None = None) -> None:
        """Opens a replica, and only then remembers its version, so that a start without the server finds its layers."""
        self.replica = open_replica(
            device, self.remote, self.options, outage, self._has_peers, is_spare, is_late=bool(self.found)
        )
        remember(self.remote, device.bundle.served)

    def _matching_device(self, cache: CachedBundle, peers: Sequence[Device]) -> Device:
        """Sets the device up for the bundle, or for the older version that the user's own model matches."""
        for peer in peers[:1] if self.model is None else ():
            try:
                check_successor(peer.bundle, cache, (), self.takes_photos)
            except CutlineError as error:
                raise WeightsMismatch(
                    f"Its {cache.name} cannot stand in for that of {peer.bundle.remote.url}. {error}"
                ) from None
        try:
            return Device(cache, self.model, self.options, peers)
        except WeightsMismatch:
            for version in [] if self.options.connection.version else cache.served.old_versions:
                with suppress(WeightsMismatch):
                    older = CachedBundle(self.remote, self.remote.info(version=version))
                    return Device(older, self.model, self.options, peers)
            raise

    def report(self, describe: Callable[[], DeviceReport | None], seconds: float) -> None:
        """Sends the server a report. Its reply tells a device that runs alone of a new version or a revoked token.

        Reports take turns, since two at once would count the same calls, and none follows the goodbye.
        """
        deadline = within(seconds)
        if not self._reporting.acquire(timeout=seconds):
            return
        replica = self.replica
        try:
            if not self._has_left and (report := describe()):
                self._has_left = report.is_last
                served = self.remote.report(report, deadline)
                self.reported.update(report.model_dump(include={"calls", "fallbacks", "redos"}))
                if replica is self.replica and not report.is_last:
                    self._hear(served, report.version)
        except CutlineError as error:  # calls do not depend on any other failure
            if isinstance(error, Unauthorized) and not isinstance(error, Forbidden):
                if not ((outage := replica.session.health.outage) and outage.kind is Unauthorized):
                    log.warning("%s refuses this device. %s", self.remote.url, error)
                replica.session.health.lose(error)
        finally:
            self._reporting.release()

    def _hear(self, served: ModelVersions, version: str) -> None:
        """Acts on the server's reply to a report: it starts following a new version, or notes that `version` has gone."""
        name = self.remote.name
        self.remote.follows = self._follows and self._revision(served) != self._declined
        if self._follows and self._is_new(served):
            self.remote.outdated.set()
        elif version not in (served.fingerprint, *served.old_versions):
            gone = f"The server no longer has the version {version} of {name}, but {served.fingerprint}."
            self.replica.session.health.lose(WeightsMismatch(f"{gone} Connect again with that one."))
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
        """Returns what tells two versions apart for this client: the manifest, and the calibration if it uses one."""
        placement, goal, _ = self.options
        is_used = goal.min_agreement or isinstance(codec_named(placement.codec), Fitted)
        return served.manifest_sha256, served.calibration_id if is_used else None

    def _is_new(self, served: ModelVersions) -> bool:
        present = self.replica.session.bundle
        return self._revision(served) not in (present and self._revision(present.served), self._declined)

    @property
    def fetch_at(self) -> float:
        """When `fetch` is next due, by perf_counter."""
        session = self.replica.session
        if self.found or (session.bundle and not self.remote.outdated.is_set()):
            return math.inf
        return self._retries.until if session.bundle else session.health.look_at

    def fetch(self) -> None:
        """Finds a first bundle for a replica without one, or a new version for one that follows."""
        session = self.replica.session
        try:
            if session.bundle:
                return self.fetch_new(session.health.unless_silent())
            self.remote.probe(0, within(PROBE_S))
            if not self._is_new((cache := find_bundle(self.remote)).served):
                raise Unavailable(self._why_declined, PROBE_S)
            if self.model is not None and not self.options.placement.runs_own_model:
                cache.fetch(cache.layer_files(cache.graph.args))
            self.found = cache
        except CutlineError as error:
            self._postpone(error) if session.bundle else session.health.lose(error)

    def fetch_new(self, deadline: Deadline = NO_DEADLINE) -> None:
        """Fetches the same files of the new version as the device has of its present one."""
        self.remote.outdated.clear()
        info, present = self.remote.info(deadline), self.replica.session.bundle
        if present and self._is_new(info):
            cache = CachedBundle(self.remote, info, deadline)
            cache.fetch(filter(present.has, cache.manifest.files), deadline)
            self.found = cache

    def _postpone(self, error: CutlineError) -> None:
        level = logging.WARNING if isinstance(error, NoStorage) else logging.INFO
        log.log(level, "The new version must wait. %s", error)
        self._retries.fail()
        self.remote.outdated.set()

    @property
    def needs_call(self) -> bool:
        """Whether the newly found bundle must be opened within a call, and not in the background.

        The user's model and MPS must stay on the caller's thread, and under a memory limit two versions would not fit.
        """
        is_limited = self.options.goal.max_memory_mb is not None
        return self.model is not None or is_limited or self.replica.session.runner.stays_on_caller

    def open_found(self, peers: Sequence[Device]) -> None:
        """Opens the bundle that was found, unless a call has done so meanwhile. If that fails, the replica stays."""
        try:
            if (cache := self.found) and self._is_new(cache.served) and not self.remote.closed.is_set():
                present = self.replica.session.bundle
                self._follow(present, cache, peers) if present else self._adopt(cache, peers)
        finally:
            self.found = None

    def _adopt(self, cache: CachedBundle, peers: Sequence[Device]) -> None:
        """Opens the first bundle of a server that was away at the start."""
        try:
            self._open(
                self._matching_device(cache, peers), bool(peers), Unavailable("The server is not ready yet.")
            )
        except CutlineError as error:
            if peers and not isinstance(error, _PASSING):
                self._declined, self._why_declined = self._revision(cache.served), str(error)
                log.warning("%s is not used. %s", self.remote.url, error)
            self.replica.session.health.lose(error, is_refusal=not isinstance(error, Unavailable | NoStorage))

    def _follow(self, present: CachedBundle, cache: CachedBundle, peers: Sequence[Device]) -> None:
        """Switches to a new version, or declines it if it does not suit this client."""
        old, remote = self.replica, self.remote
        try:
            device = Device(cache, self.model, self.options, peers)
            check_successor(present, cache, old.size.shapes, self.takes_photos)
            if not old.is_spare:
                old.session.runner.make_room()
            self._open(device, old.is_spare)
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
            self._retries.reset()
            log.info("Now running version %s of %s.", cache.fingerprint, remote.name)
