"""The reference backend: torch, layer by layer. It runs every bundle, on any device."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from dag.devices import device_kind, has_torch
from dag.engines.backend import Backend, Part, Runs
from dag.graph.nodes import Value
from dag.profiling.stopwatch import Stopwatch
from dag.values import to_tensor
from shared.calibration import BFLOAT16, FLOAT16, FLOAT32
from shared.errors import MissingExtra, require

if TYPE_CHECKING:
    from torch import nn

    from dag.engines.walker.walk import Walker


class WalkerBackend(Backend):
    name, title = "walker", "the walker"
    device_kinds, compiles = ("cpu", "cuda", "mps"), False

    def check_installed(self, why: str) -> None:
        if not has_torch():
            raise MissingExtra(
                f"Only the walker can run this, because {why}. The walker needs torch. "
                'In the Cutline checkout, run: pip install ".[torch]"'
            )

    @property
    def draft_precisions(self) -> Sequence[str]:
        """The half precisions, on CUDA. TF32 is no draft, since torch sets it for the whole process."""
        return (FLOAT16, BFLOAT16) if device_kind(self.device) == "cuda" else ()

    def _make_part(self, given: Sequence[Value], wanted: Sequence[Value], precision: str) -> Part:
        if device_kind(self.device) != "cuda" or not (layers := self._layers_between(given, wanted)):
            return self.walker(given, wanted, precision)
        from dag.engines.walker.cuda import GpuPart

        return GpuPart(self.bundle, given, wanted, layers, self._layers, self.device, precision)

    def walker(self, given: Sequence[Value], wanted: Sequence[Value], precision: str = FLOAT32) -> Walker:
        """Makes a part that runs each layer as it is stored, so that a caller can watch them one by one."""
        walk, layers = require("dag.engines.walker.walk", "torch"), self._layers_between(given, wanted)
        return walk.Walker(self.bundle.graph, given, wanted, layers, self.device, precision)

    def _layers_between(self, given: Sequence[Value], wanted: Sequence[Value]) -> dict[str, nn.Module]:
        return {node: self._layer(node) for node in self.bundle.graph.between(given, wanted)}

    @cached_property
    def _layers(self) -> WeakValueDictionary[Any, nn.Module]:
        """The loaded layers. Parts share them, and each is freed with the last part that uses it."""
        return WeakValueDictionary()

    def _layer(self, node: str) -> nn.Module:
        from dag.engines.pickles import bundle_layer

        layer = self._layers.get(node)
        if layer is None:
            (file,) = self.bundle.layer_files([node])
            started = time.perf_counter()
            layer = self._layers[node] = bundle_layer(self.bundle, file).to(self.device)
            self.load_ms[node] = (time.perf_counter() - started) * 1000
        return layer

    def calibrate(self, samples: Sequence[Sequence[Any]]) -> Sequence[str]:
        """Offers float16 on CUDA, if the bundle's layers say which of them must stay in float32."""
        from dag.layers import knows_precision

        first = map(self._layer, self.bundle.graph.layers[:1])
        return [FLOAT16] * (FLOAT16 in self.draft_precisions and all(map(knows_precision, first)))

    def example(self) -> list[Any]:
        return list(map(to_tensor, super().example()))

    def time_layers(self, wanted: Sequence[Value], precision: str, runs: int) -> Runs:
        walker, inputs, times = self.walker(self.bundle.inputs, wanted, precision), self.example(), []
        for _ in range(runs):
            watch = Stopwatch(self.device)
            walker(inputs, [leaf.shape for leaf in inputs], watch.lap)
            times.append(watch.read())
        return times


BACKEND = WalkerBackend
