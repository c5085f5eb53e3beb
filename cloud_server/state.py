"""Everything that one server process holds, and the operations on it that the routes expose."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import torch
from fastapi import Depends, Request

from cloud_server.gpu import use_device
from cloud_server.jobs import DeviceBroken, classify
from cloud_server.memory import EngineCache
from cloud_server.metrics import Metrics
from cloud_server.models.captured import CapturedModel
from cloud_server.models.replayed import ReplayedModel
from cloud_server.models.served import Served
from cloud_server.scheduler import Scheduler
from dag.bundle.reader import Bundle
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT
from dag.profiling.store import ProfileStore
from dag.pytorch.devices import torch_device
from shared.errors import BadOption, UnknownModel, suggest
from shared.machine import home
from shared.options import Serving

log = logging.getLogger("cutline")


class State:
    """Construction checks, loads and warms up every bundle, so a server that answers is ready."""

    def __init__(self, folders: Sequence[Path], settings: Serving) -> None:
        self.settings = settings
        self.device = torch_device(settings.device)
        if settings.precision != "float32" and self.device.type != "cuda":
            raise BadOption(
                f"The precision {settings.precision} needs a CUDA device; this server runs on the CPU."
            )
        use_device(self.device)
        self._home = home()
        self.metrics = Metrics()
        self.engines = EngineCache(int(settings.engine_cache_mb * 1e6), self.device)
        # Making an engine must not hold up other cuts.
        self.loader = ThreadPoolExecutor(1, "cutline-loader", use_device, (self.device,))
        self.models: dict[str, Served] = {}
        self._folders: dict[str, Path] = {}
        for folder in folders:
            served = self._open(folder)
            name = served.bundle.name
            if name in self.models:
                raise BadOption(
                    f"{self._folders[name]} and {folder} would both be served as {name!r}. Rename one."
                )
            self.models[name], self._folders[name] = served, folder.absolute()
        self.scheduler = Scheduler(settings, self.device, self.metrics.batch_size.observe)
        self.metrics.queue_length.set_function(lambda: self.scheduler.waiting)
        self.metrics.queue_bytes.set_function(lambda: self.scheduler.held_bytes)
        for served in self.models.values():
            self._warm_up(served)

    def _open(self, folder: Path) -> Served:
        bundle = Bundle(folder)
        if replay := bundle.manifest.replay:
            return ReplayedModel(bundle, replay, self.settings, self.device)
        return CapturedModel(bundle, self.settings, self.device)

    def _warm_up(self, served: Served, previous: Served | None = None) -> None:
        bundle = served.bundle
        whole = self.engines.load(served, bundle.cut(INPUT), served.precision)
        with self.scheduler.running, torch.no_grad():
            if previous and previous.bundle.fingerprint == bundle.fingerprint:
                served.profile, served.precision_agreement = previous.profile, previous.precision_agreement
            else:
                served.measure(whole)
        served.try_int8(served.calibration, self.scheduler.running)
        why = f" (not ONNX Runtime: {bundle.manifest.no_onnx})" if bundle.manifest.no_onnx else ""
        log.info(
            "%s: %s on %s%s, %.1f ms for the whole model",
            bundle.name,
            served.engine_name,
            self.device,
            why,
            served.profile.total_ms,
        )
        if served.precision != "float32":
            log.info(
                "%s: %s agrees with float32 to %.5f on the example",
                bundle.name,
                served.precision,
                served.precision_agreement,
            )

    def model(self, name: str) -> Served:
        if name not in self.models:
            raise UnknownModel(f"The server has no model {name[:200]!r}. {suggest(name, self.models)}")
        return self.models[name]

    def calibrated(self, name: str) -> Served:
        """The model, once it has taken up any new calibration. That may take seconds."""
        served = self.model(name)
        if served.calibration_changed():
            self.loader.submit(self._read_calibration, served).result()
        return served

    def _read_calibration(self, served: Served) -> None:
        if served.calibration_changed():
            served.read_calibration(self.scheduler.running)

    def profiles(self, served: Served) -> ProfileStore:
        return ProfileStore(self._home / "registered" / served.bundle.name / served.bundle.fingerprint)

    def load(self, served: Served, cut: Cut, precision: str) -> Any:
        """On the loader's thread. None if a reload replaced `served` while this waited for its turn."""
        if self.models[served.bundle.name] is not served:
            return None
        try:
            return self.engines.load(served, cut, precision)
        except Exception as error:
            failure = classify(error, self.device)
            if isinstance(failure, DeviceBroken):
                self.scheduler.broken = failure
            raise failure from None

    def release(self, served: Served | None = None) -> None:
        with self.scheduler.running:  # CUDA's cache must not be emptied during a graph capture
            self.engines.release(served)

    def reload(self, name: str) -> None:
        """The old bundle serves until the new one is ready, and stays if the new one is damaged."""
        previous = self.model(name)
        served = self._open(self._folders[name])
        self._warm_up(served, previous)
        self.models[name] = served
        self.release(previous)

    def close(self) -> None:
        self.scheduler.close()
        self.loader.shutdown(wait=False)


async def state_of(request: Request) -> State:
    return request.app.state.cutline


Server = Annotated[State, Depends(state_of)]
