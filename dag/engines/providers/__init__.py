"""The backend for accelerators: slices of the bundle's ONNX graph on any other provider of ONNX Runtime than the CPU's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from dag.bundle.reader import Bundle
from dag.devices import GPU
from dag.engines.backend import Runs
from dag.engines.onnxruntime import OnnxBackend
from dag.engines.providers.catalogue import SETTINGS, Provider, Settings
from dag.engines.providers.process import Session, Worker
from dag.graph.nodes import Value
from dag.profiling.kept import machine_state
from shared.calibration import FLOAT16, FLOAT32, Calibration
from shared.errors import EngineFailed

if TYPE_CHECKING:
    from dag.engines.onnxruntime.session import Program

_CPU_RUNS = 3

_workers: WeakValueDictionary[tuple[str, str], Worker] = WeakValueDictionary()  # models share a GPU's context


class ProviderBackend(OnnxBackend):
    device_kinds, is_trusted = (GPU,), False

    def __init__(
        self, bundle: Bundle, name: str, provider: Provider, calibration: Calibration | None = None
    ) -> None:
        """Sets up a provider's backend. `name` is its short name, which may end in a GPU's number, as in `cuda:1`."""
        super().__init__(bundle, GPU, calibration)
        self.name, _, index = name.partition(":")
        self.title, self._index = f"the provider {self.name}", int(index or 0)
        self.provider, self.settings = provider, SETTINGS.get(self.name, Settings())
        self._worker: Worker | None = None

    @property
    def draft_precisions(self) -> Sequence[str]:
        return (FLOAT16,)

    def _session(self, program: Program) -> Session:
        from dag.engines.onnxruntime.session import weight_reader

        provider, key = self.provider, (self.name, machine_state())
        if provider.obstacle:
            raise EngineFailed(provider.obstacle)
        worker = _workers.get(key)
        if not (worker and worker.is_alive):
            worker = _workers[key] = Worker(provider.plugin, self.settings.patience_s)
        self._worker = worker
        read, options = weight_reader(self.bundle), dict(self.settings.options)
        weights = {name: read(place) for name, place in program.weights.items()}
        return Session(worker, program.model, weights, self.threads, provider.full_name, self._index, options)

    def time_layers(self, wanted: Sequence[Value], precision: str, runs: int) -> Runs:
        """Times the layers on the CPU, for their shares. A provider fuses its kernels or runs them in the background."""
        return super().time_layers(wanted, FLOAT32, min(runs, _CPU_RUNS))

    def calibrate(self, samples: Sequence[Sequence[object]]) -> Sequence[str]:
        return self.draft_precisions
