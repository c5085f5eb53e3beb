"""What every backend provides, and the list of them."""

from __future__ import annotations

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from typing import Any, ClassVar, Protocol

from dag.bundle.reader import Bundle
from dag.devices import device_kind, pick_device, usable_threads
from dag.graph.nodes import Value
from dag.graph.sizes import Shapes
from shared.calibration import FLOAT32, Calibration
from shared.errors import BadOption
from shared.messages import Engine

# In the order that `auto` tries them. Each package has a `BACKEND`, and imports its library only when that is first used.
BACKENDS = {
    "onnx": "dag.engines.onnxruntime",
    "walker": "dag.engines.walker",
    "openvino": "dag.engines.openvino",
}

Runs = list[dict[str, float]]  # milliseconds per layer, for each run


class Part(Protocol):
    """One side of one cut, ready to run. Tensors in give tensors out, and arrays give arrays."""

    def engine_for(self, shapes: Shapes) -> Engine:
        """Returns the engine that really runs inputs of these shapes, which may be one that has stepped in."""

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]: ...


class Backend(ABC):
    """Makes and times the parts of one bundle, on one device."""

    name: str
    title: str  # for messages
    is_trusted: ClassVar[bool] = True  # the answers of any other are compared with a trusted one's
    device_kinds: ClassVar[tuple[str, ...]] = ("cpu",)
    files: ClassVar[tuple[str, ...]] = ()  # the bundle's files that it reads besides the layers
    # A compiled part fuses layers, has its own threads, and keeps the memory of its largest run.
    compiles: ClassVar[bool] = True

    def __init__(self, bundle: Bundle, device: Any = "cpu", calibration: Calibration | None = None) -> None:
        self.bundle, self.device, self.calibration = bundle, str(device), calibration
        self.threads = usable_threads()
        self.making_ms = 0.0  # the longest that making one of its parts has taken
        self.load_ms: dict[str, float] = {}  # of each layer, if it loads them one by one
        self.peers: list[Backend] = []  # the other backends that can run the bundle here, for drafts

    def __str__(self) -> str:
        return f"{self.name} on {self.device}"

    def with_calibration(self, calibration: Calibration | None) -> Backend:
        """Returns a copy that has another calibration, and shares whatever this backend has loaded."""
        other = copy.copy(self)
        other.calibration = calibration
        other.peers = [peer.with_calibration(calibration) for peer in self.peers]
        return other

    def obstacle(self) -> str | None:
        """Returns why this backend cannot run its bundle on its device, or None if it can."""
        if device_kind(self.device) in self.device_kinds:
            return None
        return f"it is used on the {' or '.join(map(str.upper, self.device_kinds))} only"

    def check_installed(self, why: str) -> None:  # noqa: B027 (the base install may be enough)
        """Raises MissingExtra if the backend's library is missing. `why` says why this backend is needed."""

    @property
    @abstractmethod
    def draft_precisions(self) -> Sequence[str]:
        """The lower precisions that are worth checking and timing here, if they were calibrated."""

    def part(self, given: Sequence[Value], wanted: Sequence[Value], precision: str = FLOAT32) -> Part:
        """Makes the part that computes `wanted` from `given`. Several threads may call that part at once."""
        started = time.perf_counter()
        part = self._make_part(given, wanted, precision)
        self.making_ms = max(self.making_ms, (time.perf_counter() - started) * 1000)
        return part

    @abstractmethod
    def _make_part(self, given: Sequence[Value], wanted: Sequence[Value], precision: str) -> Part: ...

    def unchecked_part(self, given: Sequence[Value], wanted: Sequence[Value], precision: str) -> Part:
        """Makes a part that no other engine checks or steps in for."""
        return self.part(given, wanted, precision)

    def serving_part(self, given: Sequence[Value], wanted: Sequence[Value], precision: str) -> Part:
        """Makes a part for a server, which has done whatever would make its first call slow."""
        return self.part(given, wanted, precision)

    @abstractmethod
    def time_layers(self, wanted: Sequence[Value], precision: str, runs: int) -> Runs:
        """Runs the example up to `wanted`, `runs` times, and returns each run's milliseconds per layer."""

    def example(self) -> list[Any]:
        """Returns the example's inputs, in the form that this backend's parts take without converting."""
        return self.bundle.example_inputs()

    @abstractmethod
    def calibrate(self, samples: Sequence[Sequence[Any]]) -> Sequence[str]:
        """Adds what its drafts need to the backend's calibration, and returns the precisions of those drafts."""


def backend_named(name: str) -> type[Backend]:
    if name not in BACKENDS:
        known = ", ".join(BACKENDS)
        raise BadOption(f"The engine {name[:40]!r} cannot run a bundle's layers. Use auto, {known}.")
    return import_module(BACKENDS[name]).BACKEND


def open_backend(
    bundle: Bundle, name: str = "auto", device: Any = "cpu", calibration: Calibration | None = None
) -> Backend:
    """Opens the named backend, or for `auto` the first that can run the bundle on this device. It times nothing."""
    kinds = [backend_named(one) for one in (BACKENDS if name == "auto" else [name])]
    if device == "auto":
        device = pick_device("auto") if any("cuda" in kind.device_kinds for kind in kinds) else "cpu"
    backends = [kind(bundle, device, calibration) for kind in kinds]
    if not (usable := [one for one in backends if not one.obstacle()]):
        title, why = backends[0].title, backends[0].obstacle()
        raise BadOption(f"{bundle.name} cannot run on {title}: {why}. Use the engine auto.")
    usable[0].peers = usable[1:]
    return usable[0]
