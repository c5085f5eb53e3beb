"""First contact: finding a model's bundle on the server or in the cache, and opening a session on it."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from edge_client.device import Device
from edge_client.monitor import PING_S
from edge_client.network.cache import CachedBundle, recall, remember
from edge_client.network.remote import NO_DEADLINE, Remote
from edge_client.network.transport import Deadline, within
from edge_client.routing.probes import PING
from edge_client.session import Session, open_session, session_without_bundle
from shared.errors import CutlineError, NoStorage, Unavailable, WeightsMismatch
from shared.options import ClientOptions

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger("cutline")

# For a device that can start alone; any other waits as long as the server keeps talking.
_FIRST_CONTACT_S, _FIRST_FILES_S = 3.0, 10.0
_REPEATS_IN_A_CALL = 3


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


class Contact:
    def __init__(self, remote: Remote, model: nn.Module | None, options: ClientOptions) -> None:
        self._remote, self._model, self._options = remote, model, options

    def start(self) -> Session:
        """On the server's bundle, or else on the cache's, or else on the user's model alone."""
        remote, model, options = self._remote, self._model, self._options
        remembered = recall(remote) if options.connection.fallback else None
        # Without a bundle, the whole model's need for memory is unknown, so a limit rules that out.
        alone = model if options.connection.fallback and options.goal.max_memory_mb is None else None
        contact = within(_FIRST_CONTACT_S) if remembered or alone is not None else NO_DEADLINE
        try:
            cache = find_bundle(remote, contact, NO_DEADLINE if alone is None else within(_FIRST_FILES_S))
            return self.open(self._matching_device(cache))
        except (Unavailable, NoStorage) as outage:
            if alone is not None:
                session = session_without_bundle(alone, remote, outage)
            elif remembered:
                device = Device(CachedBundle(remote, remembered), model, options)
                session = open_session(device, remote, options, outage)
            else:
                raise
            log.warning("%s Running on this device meanwhile.", outage)
            return session

    def open(self, device: Device, outage: CutlineError | None = None, repeats: int | None = None) -> Session:
        """A version is remembered only once it runs, so that a start without the server finds its layers."""
        session = open_session(device, self._remote, self._options, outage, repeats)
        remember(self._remote, device.info)
        return session

    def _matching_device(self, cache: CachedBundle) -> Device:
        """During a rollout, the user's own model may be a version that is old and still served."""
        try:
            return Device(cache, self._model, self._options)
        except WeightsMismatch:
            for version in [] if self._options.connection.version else cache.served.old_versions:
                with suppress(WeightsMismatch):
                    info = self._remote.info(version=version)
                    return Device(CachedBundle(self._remote, info), self._model, self._options)
            raise

    def look(self, alone: Session) -> CachedBundle | None:
        """For a session without a bundle. It runs in the background, so it must not touch the user's model."""
        try:
            self._remote.probe(PING, within(PING_S))
            cache = find_bundle(self._remote)
            if not self._options.placement.runs_own_model:
                cache.fetch(cache.layer_files(cache.graph.args))
        except CutlineError as error:
            alone.router.server_failed(error)
            return None
        return cache

    def adopt(self, alone: Session, cache: CachedBundle) -> Session:
        """In a call, the session on the bundle that `look` found. It is still `alone` if that cannot be opened."""
        try:
            device, outage = self._matching_device(cache), Unavailable("The server is not ready yet.")
            return self.open(device, outage, _REPEATS_IN_A_CALL)
        except CutlineError as error:
            alone.router.server_failed(error, refused=not isinstance(error, Unavailable | NoStorage))
            return alone
