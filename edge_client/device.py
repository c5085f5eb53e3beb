"""This machine, set up for one served model: its name, its runner and its profile."""

from __future__ import annotations

import hashlib
import logging
import re
import secrets
import socket
import uuid
from contextlib import suppress

from torch import nn

from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.candidates import head_memory
from dag.planning.costs import bundle_costs
from dag.profiling.store import ProfileStore
from edge_client.network.cache import BundleCache, LocalBundle, remember
from edge_client.network.remote import Remote
from edge_client.runners.base import Runner
from edge_client.runners.layers import LayerRunner
from edge_client.runners.own_model import HookRunner
from edge_client.runners.replayed import InputOnlyRunner, ReplayRunner
from shared.errors import BadOption, TooLarge, Unavailable
from shared.machine import home, pick_device, usable_threads, write_atomically
from shared.messages import ModelInfo, Profile
from shared.options import Run

log = logging.getLogger("cutline")


def default_edge() -> str:
    """Clones share a host name and a disk, but not a network address; containers may share that, but not a disk."""
    path = home() / "edge-id"
    if not path.exists():
        write_atomically(path, secrets.token_hex(16).encode())
    address = uuid.getnode()
    invented = address >> 40 & 1  # uuid makes one up, afresh in each process, where it finds none
    digest = hashlib.sha256(path.read_bytes() + str(0 if invented else address).encode()).hexdigest()
    host = re.sub(r"\W+", "-", socket.gethostname(), flags=re.ASCII).strip("-")[:40] or "edge"
    return f"{host}-{digest[:8]}"


class Device:
    def __init__(
        self,
        remote: Remote,
        info: ModelInfo,
        model: nn.Module | None,
        run: Run,
        edge: str | None,
        max_memory_mb: float | None = None,
    ) -> None:
        self.remote, self.info, self.edge = remote, info, edge or default_edge()
        cache = BundleCache(remote, info)
        self.bundle = cache.bundle
        self.runner = make_runner(cache, model, run, frugal=max_memory_mb is not None)
        self.largest_head = largest_head(self.runner, max_memory_mb)
        self._profiles = ProfileStore(
            home() / "profiles" / hashlib.sha256(info.fingerprint.encode()).hexdigest()[:32]
        )
        remember(remote, info)

    def measure(self, repeats: int | None = None) -> Profile:
        profile = self.runner.profile(self.edge, self.largest_head, repeats)
        self._profiles.put(profile)
        return profile

    def known_profile(self, online: bool) -> Profile | None:
        """An earlier profile that still describes this process: the server's copy, or else the device's own."""
        key = (self.edge, self.runner.engine, self.runner.device.type)
        found = None
        with suppress(Unavailable):
            found = self.remote.profile(*key) if online else None
        for profile in (found, self._profiles.newest(*key)):
            measured = {layer.name for layer in profile.layers} | {INPUT} if profile else set()
            if profile and profile.threads == usable_threads() and self.largest_head.device <= measured:
                if profile is found:
                    self._profiles.put(profile)
                elif online:
                    self.share(profile)
                return profile
        return None

    def share(self, profile: Profile) -> None:
        """Register a profile. The device plans without the server, so it carries on if that fails."""
        try:
            self.remote.register(profile)
        except (Unavailable, TooLarge) as error:
            log.warning("This device's profile was not registered: %s", error)


def largest_head(runner: Runner, max_memory_mb: float | None) -> Cut:
    """The longest prefix that the device can hold."""
    bundle = runner.bundle
    if not runner.can_finish:
        return bundle.cut(INPUT)
    if max_memory_mb is None:
        return bundle.cut(OUTPUT)
    needs = head_memory(bundle_costs(bundle), bundle.graph.layers)
    fitting = [
        name
        for name, need in zip([INPUT, *bundle.graph.layers], needs, strict=True)
        if need <= max_memory_mb * 1e6
    ]
    return bundle.cut(fitting[-1] if fitting else INPUT)


def make_runner(cache: LocalBundle, model: nn.Module | None, run: Run, frugal: bool = False) -> Runner:
    bundle = cache.bundle
    if model is not None and run.engine in ("auto", "hooks"):
        runner = (ReplayRunner if bundle.manifest.replay else HookRunner)(bundle, model)
        if run.device != "auto" and pick_device(run.device).type != runner.device.type:
            raise BadOption(
                f"The model is on {runner.device}, not {run.device}. Cutline does not move it; use model.to()."
            )
        return runner
    if run.engine == "hooks":
        raise BadOption("The engine hooks needs the model itself: pass model= (or --source).")
    if model is not None:
        HookRunner(bundle, model)  # the layers will run in its place, so it must be the same model
    if bundle.manifest.replay:
        return InputOnlyRunner(bundle)
    return LayerRunner(
        cache,
        run.engine,
        pick_device("cpu" if (run.engine, run.device) == ("onnx", "auto") else run.device),
        frugal,
    )
