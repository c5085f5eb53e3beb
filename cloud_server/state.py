"""Everything that one server process holds, and the operations on it that the routes expose."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from fastapi import Depends, Request

from cloud_server.cluster import Cluster
from cloud_server.jobs import DeviceBroken, Job, classify
from cloud_server.memory import EngineCache
from cloud_server.metrics import Metrics
from cloud_server.models.captured import CapturedModel
from cloud_server.models.folders import Folders, KeptBundle, open_each
from cloud_server.models.replayed import ReplayedModel
from cloud_server.models.served import Served
from cloud_server.models.versions import Versions
from cloud_server.scheduler import Scheduler
from cloud_server.shares import Converters
from cloud_server.sources import Sources
from dag.engines.choice import tensor_device
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT
from dag.profiling.store import ProfileStore
from dag.pytorch.devices import torch_device, use_device
from shared.errors import BadOption
from shared.machine import home
from shared.options import Serving

log = logging.getLogger("cutline")

_EXPIRY_STEP_S = 0.5


class State:
    """A server process's models, engines and threads. Making it warms up every bundle, so a server that answers is ready."""

    def __init__(
        self, folders: Sequence[Path], settings: Serving, cluster: Callable[[State], Cluster] = Cluster
    ) -> None:
        self.settings = settings
        self.device = torch_device(tensor_device(settings.engine, settings.device))
        if settings.precision != "float32" and self.device.type != "cuda":
            raise BadOption(
                f"The precision {settings.precision} needs a CUDA device; this server runs on the CPU. "
                "Leave out --precision."
            )
        use_device(self.device)
        self._home = home()
        self.metrics, self.cluster = Metrics(), cluster(self)
        self.engines = EngineCache(int(settings.engine_cache_mb * 1e6), self.device)
        # Making an engine must not hold up other cuts.
        self.loader = ThreadPoolExecutor(1, "cutline-loader", use_device, (self.device,))
        self.converters = Converters()
        self.sources = Sources(settings.max_body_mb)
        self.versions, self._folders = Versions(), Folders(folders)
        self._reloading, self._closed = threading.RLock(), threading.Event()
        found = self._folders.bundles()
        self.scheduler = Scheduler(settings, self.device, self._after_batch)
        self.metrics.queue_length.set_function(lambda: self.scheduler.waiting)
        self.metrics.queue_bytes.set_function(lambda: self.scheduler.bytes.total)
        for kind in ("allocated", "reserved", "peak", "total") if self.device.type == "cuda" else ():
            read = partial(lambda field: getattr(self.engines.report(), field), f"{kind}_bytes")
            self.metrics.gpu_memory.labels(kind).set_function(read)
        try:
            open_each(found, lambda folder: self._stage_one(self._open(folder)), {})
        except Exception:
            self.close()
            raise
        self.switch(found)
        if not found:
            log.warning("There are no bundles yet. Add one, and then POST /models/NAME/reload.")
        threading.Thread(target=self._expire, name="cutline-versions", daemon=True).start()

    def _after_batch(self, jobs: list[Job]) -> None:
        self.metrics.batch_size.observe(len(jobs))
        if grown_bytes := max(job.grown_bytes for job in jobs):
            self.engines.grew([tail for job in jobs for tail in (job.tail, job.exact_tail)], grown_bytes)

    def _open(self, folder: Path) -> Served:
        bundle = KeptBundle(folder, self.settings.trust_code)
        if replay := bundle.manifest.replay:
            return ReplayedModel(bundle, replay, self.settings, self.device)
        return CapturedModel(bundle, self.settings, self.device)

    def _load_warm(self, served: Served, cut: Cut, precision: str) -> Any:
        is_new = self.engines.find(served, cut, precision) is None
        tail = self.engines.load(served, cut, precision)
        if is_new and self.device.type == "cuda":
            with self.scheduler.running:
                served.warm_up(tail, cut)
        return tail

    def _warm_up(self, served: Served) -> None:
        """Makes the whole model's engine, profiles it unless another version's profile holds, and reads its calibration."""
        bundle = served.bundle
        whole = self._load_warm(served, bundle.cut(INPUT), served.precision)
        if not any(served.take_profile(one) for one in self.versions.every if one.bundle.name == bundle.name):
            with self.scheduler.running, torch.no_grad():
                served.measure(whole)
        served.read_calibration(self.scheduler.running)
        why = f" (not ONNX Runtime: {bundle.manifest.no_onnx})" if bundle.manifest.no_onnx else ""
        log.info(
            "%s: %s on %s%s, %.1f ms for the whole model, version %s",
            bundle.name,
            served.engine_name,
            served.place,
            why,
            served.profile.total_ms,
            bundle.fingerprint,
        )
        if (old := self.versions.current.get(bundle.name)) and old.calibration and not served.calibration:
            log.warning(
                "%s: the new version is not calibrated, so devices that follow it make no drafts. "
                "Run cutline calibrate on it.",
                bundle.name,
            )
        if served.precision != "float32":
            log.info(
                "%s: %s agrees with float32 to %.5f on the example",
                bundle.name,
                served.precision,
                served.precision_agreement,
            )

    def model(self, name: str, version: str | None = None) -> Served:
        return self.versions.use(name, version)

    def calibrated(self, name: str, version: str | None = None) -> Served:
        """Returns the model once it has taken up any new calibration, which may take seconds."""
        served = self.model(name, version)
        if reading := self.notice_calibration(served):
            reading.result()
        return served

    def notice_calibration(self, served: Served) -> Future[None] | None:
        """Starts reading the model's calibration if it has changed, and returns that work."""
        return self.loader.submit(self._read_calibration, served) if served.calibration_changed() else None

    def _read_calibration(self, served: Served) -> None:
        if served.calibration_changed():
            served.read_calibration(self.scheduler.running)

    def profiles(self, served: Served) -> ProfileStore:
        bundle = served.bundle
        return ProfileStore(bundle, self._home / "registered" / bundle.name / bundle.fingerprint)

    def load(self, served: Served, cut: Cut, precision: str) -> Any:
        """Makes a tail, on the loader's thread. Returns None if `served` was let go while this waited for its turn."""
        if served not in self.versions.every:
            return None
        try:
            with self._making_room():
                return self._load_warm(served, cut, precision)
        except Exception as error:
            failure = classify(error, self.device)
            if isinstance(failure, DeviceBroken):
                self.scheduler.broken = failure
            raise failure from None

    @contextmanager
    def _making_room(self) -> Iterator[None]:
        """Drops each old version whose last engine the block evicts, so that two versions do not evict each other."""
        before = self.engines.holders()
        yield
        evicted = before - self.engines.holders()
        self._let_go(self.versions.drop_old(evicted.__contains__), "its memory is needed")

    def release(self, versions: Sequence[Served]) -> None:
        with self.scheduler.running:  # CUDA's cache must not be emptied during a graph capture
            self.engines.release(versions)

    def _let_go(self, versions: list[Served], why: str) -> None:
        for served in versions:
            log.info("%s: let go of version %s, as %s", served.bundle.name, served.bundle.fingerprint, why)
        if versions:
            self.release(versions)

    def release_all(self) -> None:
        self.release(self.versions.every)

    def reset_peak(self) -> None:
        self.engines.reset_peak()

    def unload(self, name: str) -> None:
        """Frees a model's engines, and lets its old versions go."""
        current, *old = self.versions.of(name)
        self._let_go(self.versions.drop_old(old.__contains__), "the model was unloaded")
        self.release([current])

    def _expire(self) -> None:
        def is_idle(served: Served) -> bool:
            return time.monotonic() - served.used_at > self.settings.keep_old_s

        while not self._closed.wait(_EXPIRY_STEP_S):
            self._let_go(self.versions.drop_old(is_idle), "it is idle")
            self._let_go(self.versions.drop_old(lambda old: old.bundle.is_lost()), "its copy was deleted")

    def _stage_one(self, served: Served) -> Served:
        try:
            self._warm_up(served)
        except BaseException:
            self.release([served])
            raise
        self.versions.staged = [*self.versions.staged, served]
        return served

    def stage(self, folders: Mapping[str, Path], reloaded: str | None = None) -> None:
        """Makes these versions ready, and answers requests that name them, so that other replicas may switch first."""

        def open_warm(folder: Path) -> Served:
            return self.loader.submit(self._stage_one, self._open(folder)).result()

        with self._reloading, self._making_room():
            newest = (*self.versions.current.values(), *self.versions.staged)
            ready = {one.bundle.name: one for one in newest if one.bundle.origin in folders.values()}
            open_each(folders, open_warm, ready, reloaded)

    def switch(self, folders: Mapping[str, Path]) -> None:
        """Makes these staged versions the current ones, and stops serving any model that is not among them."""
        with self._reloading:
            dropped = self.versions.switch(folders)
            self._let_go([one for one in dropped if one.bundle.name not in folders], "its folder is gone")
            if replaced := [one for one in dropped if one.bundle.name in folders]:
                self.release(replaced)

    def reload(self, name: str) -> bool:
        """Reads a model's folder again, and takes up the bundles that have come or gone. Returns False if it has gone.

        The old version serves until the new one is ready, and stays if the new one is damaged.
        """
        with self._reloading, self._making_room():
            known = self.versions.current.keys()
            found = self._folders.bundles(known)
            self.switch(found)  # the models that have gone make room first
            try:
                self.stage(found, name)
            finally:
                self.switch(found)
            return name not in known - found.keys() and bool(self.model(name))

    def close(self) -> None:
        self._closed.set()
        self.scheduler.close()
        self.loader.shutdown(wait=False)
        self.converters.close()


async def state_of(request: Request) -> State:
    return request.app.state.cutline


Server = Annotated[State, Depends(state_of)]
