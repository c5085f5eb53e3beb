"""This machine, set up for one served model: its name, its runner and its profile."""

from __future__ import annotations

import hashlib
import logging
import re
import secrets
import socket
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from dag.bundle.calls import Arguments
from dag.bundle.reader import Bundle
from dag.devices import device_kind, pick_device, usable_threads
from dag.engines.choice import Candidate, choose_backend, named_provider, survey
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.costs import Costs, bundle_costs, input_payloads
from dag.profiling.load import watching_load
from dag.profiling.store import ProfileStore
from dag.values import to_array
from edge_client.adapt.limits import MemoryLimit
from edge_client.adapt.records import Size
from edge_client.cache.bundle import CachedBundle
from edge_client.network.transport import within
from edge_client.runners.base import BundleRunner
from edge_client.runners.layers import LayerRunner
from edge_client.runners.traces import InputOnlyRunner
from shared.calibration import FLOAT32
from shared.errors import BadOption, CutlineError, WeightsMismatch
from shared.machine import home, if_possible, write_atomically
from shared.messages import Engine, ModelInfo, Profile
from shared.options import ClientOptions

if TYPE_CHECKING:
    from torch import nn

    from edge_client.runners.hooks import HookRunner

_PROFILE_S = 5.0  # for fetching or registering a profile, which a device can do without


def default_edge() -> str:
    """Names this machine by its host name, a stored secret and its network address, which no two clones all share."""
    path, secret = home() / "edge-id", b""
    with if_possible("this device's name"):
        if not path.exists():
            write_atomically(path, secrets.token_hex(16).encode())
        secret = path.read_bytes()
    address = uuid.getnode()
    invented = address >> 40 & 1  # uuid makes one up, afresh in each process, where it finds none
    digest = hashlib.sha256(secret + str(0 if invented else address).encode()).hexdigest()
    host = re.sub(r"\W+", "-", socket.gethostname(), flags=re.ASCII).strip("-")[:40] or "edge"
    return f"{host}-{digest[:8]}"


def _own_runner(bundle: Bundle, model: nn.Module) -> HookRunner:
    from edge_client.runners.hooks import HookRunner
    from edge_client.runners.replay import ReplayRunner

    replay = bundle.manifest.replay
    return ReplayRunner(bundle, replay, model) if replay else HookRunner(bundle, model)


def _timed_head(bundle: Bundle, options: ClientOptions) -> Cut:
    """Returns the cut up to which `auto` times the engines. Under a memory limit that is `input`, so none is timed."""
    placement, goal, connection = options
    if goal.max_memory_mb is not None:
        return bundle.cut(INPUT)
    return bundle.cut(OUTPUT if connection.fallback or placement.cut == "auto" else placement.cut)


def _make_runner(bundle: Bundle, model: nn.Module | None, options: ClientOptions) -> BundleRunner:
    placement, goal, _ = options
    if model is not None:
        own = _own_runner(bundle, model)  # it is checked even where the layers will run in its place
        if placement.runs_own_model:
            if named_provider("auto", placement.device):
                raise BadOption(
                    f"Your own model cannot run on {placement.device}. Use the engine onnx, or leave out the model."
                )
            if placement.device != "auto" and device_kind(pick_device(placement.device)) != own.device_kind:
                raise BadOption(
                    f"The model is on {own.device}, not {placement.device}. Cutline does not move it; use model.to()."
                )
            return own
        if own.change:
            raise WeightsMismatch(
                f"{own.change.reason} The engine {placement.engine} would not follow that. Use the engine hooks."
            )
    elif placement.engine == "hooks":
        raise BadOption("The engine hooks needs the model itself: pass model= (or --source).")
    if not bundle.kind.has_layers:
        return InputOnlyRunner(bundle)
    head = _timed_head(bundle, options)
    backend = choose_backend(bundle, placement.engine, placement.device, head, bundle.calibration())
    runner = LayerRunner(backend, frugal=goal.max_memory_mb is not None)
    if runner.obstacle:
        if goal.keep_input or goal.earliest_cut or placement.engine != "auto":
            raise runner.obstacle
        logging.getLogger("cutline").warning(
            "This device can only send its inputs, with no fallback. %s", runner.obstacle
        )
    return runner


def _revision(served: ModelInfo) -> tuple[str, str | None]:
    return served.manifest_sha256, served.calibration_id


class LocalDevice:
    """This machine, set up to run a bundle with no server."""

    def __init__(
        self,
        bundle: Bundle,
        model: nn.Module | None,
        options: ClientOptions,
        runner: BundleRunner | None = None,
    ) -> None:
        self.bundle, self.edge = bundle, options.connection.edge or default_edge()
        limit_mb = options.goal.max_memory_mb
        self.memory = None if limit_mb is None else MemoryLimit(self.bundle, limit_mb)
        self.runner = runner or _make_runner(bundle, model, options)
        self.largest_head, self._options = self._largest_head(), options

    def survey_engines(self) -> list[Candidate]:
        """Lists the engines that this machine could use. The user's own model has none."""
        if not isinstance(self.runner, LayerRunner) or self.runner.obstacle:
            return []
        is_auto = self._options.placement.engine == self._options.placement.device == "auto"
        return survey(self.runner.backend, _timed_head(self.bundle, self._options), is_auto)

    def _largest_head(self) -> Cut:
        """The longest prefix that the device can hold."""
        names = self.bundle.cuts if self.runner.can_finish else [INPUT]
        fitting = [name for name in names if self.memory is None or self.memory.fits(name, Size())]
        return self.bundle.cut(fitting[-1] if fitting else INPUT)

    def check_precisions(self, head: Cut | None = None) -> None:
        """Tests the lower precisions on this machine. Those that pass are then in its profiles and plans."""
        self.runner.check_precisions(head or self.largest_head)

    def measure_head(self, head: Cut, repeats: int | None = None) -> Profile:
        return watching_load(lambda: self.runner.profile(self.edge, head, repeats))

    def measure(self, repeats: int | None = None) -> Profile:
        return self.measure_head(self.largest_head, repeats)


class Device(LocalDevice):
    """This machine, set up for a served model. Its profile is kept under CUTLINE_HOME and on the server."""

    bundle: CachedBundle

    def __init__(
        self,
        bundle: CachedBundle,
        model: nn.Module | None,
        options: ClientOptions,
        others: Sequence[Device] = (),
    ) -> None:
        """Sets the device up. It shares the engines of any of the `others` that has the same version of the model."""
        same = (one for one in others if _revision(one.bundle.served) == _revision(bundle.served))
        twin, name = next(same, None), bundle.served.token_name
        super().__init__(bundle, model, options, twin.runner if twin else None)
        self.shares_runner = twin is not None
        if name and options.connection.edge not in (None, name):
            logging.getLogger("cutline").warning(
                "This device is named %r, as its token is, and not %r.", name, self.edge
            )
        self.edge = name or self.edge
        self._profiles = ProfileStore(
            bundle, home() / "profiles" / hashlib.sha256(bundle.fingerprint.encode()).hexdigest()[:32]
        )
        self._unshared: Profile | None = None

    def measure(self, repeats: int | None = None) -> Profile:
        self._unshared = profile = super().measure(repeats)
        self._keep(profile)
        return profile

    def _keep(self, profile: Profile) -> None:
        with if_possible("this device's profile"):
            self._profiles.put(profile)

    def known_profile(self, online: bool) -> Profile | None:
        """An earlier profile that still describes this process: the server's copy, or else the device's own."""
        key, found, own = (self.edge, self.runner.engine, self.runner.device_kind), None, None
        with suppress(CutlineError):
            found = (
                self.bundle.remote.profile(*key, self.bundle.fingerprint, within(_PROFILE_S))
                if online
                else None
            )
        with suppress(OSError):
            own = self._profiles.newest(*key)
        for profile in filter(None, (found, own)):
            measured = {engine.precision: {*times, INPUT} for engine, times in profile.times.items()}
            wanted = {FLOAT32: self.largest_head, **self.runner.checked}
            complete = all(
                cut.device <= measured.get(precision, {INPUT}) for precision, cut in wanted.items()
            )
            if profile.threads == usable_threads() and complete:
                if profile is own:
                    self._unshared = own
                elif profile != own:
                    self._keep(profile)
                return profile
        return None

    def share(self) -> None:
        """Registers the profile if the server lacks it. A failure is only logged, since the device plans by itself."""
        profile, self._unshared = self._unshared, None
        try:
            if profile:
                self.bundle.remote.register(profile, within(_PROFILE_S))
        except CutlineError as error:
            logging.getLogger("cutline").warning("This device's profile was not registered: %s", error)

    def costs(self, profile: Profile | None) -> Costs:
        """Returns the costs at the precisions that the device may use. Without a profile, its layers take no time."""
        served, runner = self.bundle.served, self.runner
        costs = bundle_costs(self.bundle, profile, served.profile, served.calibration)
        times = {
            Engine(runner.engine) if engine.precision == FLOAT32 else engine: layer_ms
            for engine, layer_ms in costs.device.times.items()
            if engine.precision in (FLOAT32, *runner.checked)
        }
        offered = self.bundle.kind.cuts_for(runner.engine)
        return replace(
            costs,
            device=replace(costs.device, times=times),
            offered=offered,
            takes_photos=self.bundle.takes_photos,
        )

    def costs_for(self, profile: Profile, inputs: Sequence[Arguments]) -> tuple[Costs, float]:
        """Returns the costs for these inputs, and their mean size as a multiple of the example's."""
        calls, costs = list(map(self.runner.bind, inputs)), self.costs(profile)
        payloads = input_payloads(costs, self.bundle, [list(map(to_array, call.leaves)) for call in calls])
        return costs.with_payloads(payloads), sum(call.size.factor for call in calls) / len(calls)
