"""The tuned CPU backend: slices of the bundle's ONNX graph on ONNX Runtime, in float32 or int8.

Its modules are imported when they are first used, since importing ONNX Runtime can abort a Jetson.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np

from dag.bundle.manifest import ONNX
from dag.engines.backend import Backend, Part, Runs
from dag.engines.compared import ComparedPart
from dag.engines.walker import WalkerBackend
from dag.graph.nodes import Value
from dag.graph.sizes import Shapes, evaluate, holds
from shared.calibration import FLOAT32, INT7, INT8
from shared.errors import CutlineError, EngineFailed, LayerFailed, Unusual, one_line
from shared.messages import Engine
from shared.wire import checksum

if TYPE_CHECKING:
    from dag.engines.onnxruntime.graph import OnnxGraph
    from dag.engines.onnxruntime.int8 import Ranges
    from dag.engines.onnxruntime.session import Program

log = logging.getLogger("cutline")


@cache
def _slicing_code() -> str:
    """Returns a checksum of this package's code, so that a kept slice is made again when the code changes."""
    return checksum(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py*"))))


class OnnxBackend(Backend):
    name, title, files = "onnx", "ONNX Runtime", (ONNX,)

    def obstacle(self) -> str | None:
        return self.bundle.manifest.no_onnx or super().obstacle()

    @property
    def draft_precisions(self) -> Sequence[str]:
        """The lower precisions to try. int7 is noisier, so it is offered only where int8's quick kernels overflow."""
        from dag.engines.onnxruntime.graph import saturates

        return (INT8, INT7) if saturates() else (INT8,)

    @cached_property
    def graph(self) -> OnnxGraph:
        from dag.engines.onnxruntime.graph import OnnxGraph

        return OnnxGraph(self.bundle)

    @cached_property
    def _walker(self) -> WalkerBackend:
        return WalkerBackend(self.bundle)

    def stand_in(self, given: Sequence[Value], wanted: Sequence[Value], why: str) -> Part:
        """Makes the walker's part for the same layers, and logs `why` it is needed."""
        self._walker.check_installed(why)
        log.warning("The walker runs part of %s, because %s.", self.bundle.name, why)
        return self._walker.part(given, wanted)

    def _ranges(self, precision: str) -> Ranges | None:
        return self.calibration.ranges if self.calibration and precision in (INT8, INT7) else None

    def _make_part(self, given: Sequence[Value], wanted: Sequence[Value], precision: str) -> Part:
        try:
            return _WithinGuards(self, given, wanted, self._trusted_session(given, wanted, precision))
        except CutlineError:
            raise
        except Exception as error:  # the library here may be older than the one that `prepare` tried
            return self.stand_in(given, wanted, f"{self.title} refused it ({one_line(error)})")

    def _trusted_session(self, given: Sequence[Value], wanted: Sequence[Value], precision: str) -> Part:
        """Makes a part that ONNX Runtime on the CPU runs or checks. Only that was tested operator by operator."""
        if self.is_trusted:
            return self.unchecked_part(given, wanted, precision)
        trusted = OnnxBackend(self.bundle, "cpu", self.calibration)
        trusted.graph, trusted.threads = self.graph, self.threads
        make_trusted = partial(trusted.unchecked_part, given, wanted)
        example = [leaf.shape for leaf in self.example()]
        try:
            return ComparedPart(partial(self.unchecked_part, given, wanted), make_trusted, precision, example)
        except EngineFailed as error:
            log.warning("The CPU runs part of %s in place of %s: %s.", self.bundle.name, self.name, error)
            return make_trusted(FLOAT32)

    def unchecked_part(self, given: Sequence[Value], wanted: Sequence[Value], precision: str) -> Part:
        from dag.engines.onnxruntime.session import OnnxPart, Program

        ranges = self._ranges(precision)
        checks_bounds = not self.is_trusted  # a GPU's kernels would not refuse an index that is too large
        digest = self.calibration.digest if self.calibration and ranges is not None else None
        packed = self.bundle.derived(
            repr((_slicing_code(), tuple(given), tuple(wanted), precision, digest, checks_bounds)),
            lambda: msgpack.packb(self.graph.program(given, wanted, precision, ranges, checks_bounds)),
        )
        program = Program(*msgpack.unpackb(packed))
        del packed  # in int8 it holds the weights
        return OnnxPart(program, self._session(program) if program.outputs else None, self.name)

    def _session(self, program: Program) -> Any:
        from dag.engines.onnxruntime.session import cpu_session

        return cpu_session(self.bundle, program, self.threads)

    def serving_part(self, given: Sequence[Value], wanted: Sequence[Value], precision: str) -> Part:
        """Runs the new part once on zeros, since ONNX Runtime allocates in its first run. That never loads the walker."""
        part, shapes = self.part(given, wanted, precision), [leaf.shape for leaf in self.example()]
        infos = map(self.bundle.info, given)
        zeros = [np.zeros([evaluate(size, shapes) for size in info.shape], info.dtype) for info in infos]
        if isinstance(part, _WithinGuards):
            with suppress(LayerFailed):
                part.session(zeros, shapes)
        return part

    def time_layers(self, wanted: Sequence[Value], precision: str, runs: int) -> Runs:
        from dag.engines.onnxruntime.graph import kernel_times

        program = self.graph.program(self.bundle.inputs, wanted, precision, self._ranges(precision))
        return kernel_times(self.graph, program, self.threads, runs + 1)[1:]  # the first run is slow

    def calibrate(self, samples: Sequence[Sequence[Any]]) -> Sequence[str]:
        from dag.engines.onnxruntime.ranges import int8_ranges

        assert self.calibration is not None
        ranges = int8_ranges(self.graph, samples, self.threads)
        self.calibration.ranges = ranges or {}
        return () if ranges is None else (INT8, INT7)


class _WithinGuards:
    """Runs ONNX Runtime on the sizes and values that its graph is right for, and loads the walker for any others."""

    def __init__(
        self, backend: OnnxBackend, given: Sequence[Value], wanted: Sequence[Value], session: Part
    ) -> None:
        self._backend, self._span, self.session = backend, (given, wanted), session
        self._walker: Part | None = None

    def _admits(self, shapes: Shapes) -> bool:
        return all(holds(guard, shapes) for guard in self._backend.bundle.manifest.onnx_guards)

    def engine_for(self, shapes: Shapes) -> Engine:
        return self.session.engine_for(shapes) if self._admits(shapes) else Engine(WalkerBackend.name)

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        try:
            if self._admits(shapes):
                return self.session(inputs, shapes)
            why = f"the ONNX graph does not hold for the shapes {shapes}"
        except Unusual:
            why = Unusual.why
        self._walker = self._walker or self._backend.stand_in(*self._span, why)
        return self._walker(inputs, shapes)


BACKEND = OnnxBackend
