"""Loads and runs one slice of the bundle's ONNX graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from dag.bundle.reader import Bundle
from dag.graph.sizes import Expression, Shapes, evaluate
from dag.values import is_tensor, to_numpy, to_tensor
from shared.errors import LayerFailed, Unusual, naming_shortages, one_line, shortage
from shared.heap import returning_large_blocks
from shared.messages import Engine

ort.disable_telemetry_events()  # for a program that imported ONNX Runtime before Cutline

UNUSUAL = "unusual"  # a slice's last output, if it watches for such values
PROBE_SIZE = 64

Place = tuple[str, int, str, Sequence[int]]  # a weight's layer file, offset, dtype and shape


class Program(NamedTuple):
    """A slice that is ready to load. Making one needs the slow import of `onnx`, and loading one does not."""

    model: bytes
    weights: dict[str, Place]  # those that the model leaves in the layer files
    given: list[str]
    wanted: list[str]
    feeds: dict[str, list[Expression] | None]  # its inputs: given values, and sizes with their expressions
    outputs: list[str]
    span: str  # its first and last layer, for errors
    by_row: bool  # each row of a batch is run alone, because int8 was calibrated on single samples
    precision: str
    int8_probe: bytes | None  # for `int8_saturates`, if the precision is int8


def weight_reader(bundle: Bundle) -> Callable[[Place], np.ndarray]:
    """Returns a function that gives the weight at a place. That function reads each layer file only once."""
    contents = cache(bundle.read)

    def read(place: Place) -> np.ndarray:
        file, offset, dtype, shape = place
        return np.frombuffer(contents(file), dtype, math.prod(shape), offset).reshape(shape)

    return read


@cache
def int8_saturates(probe: bytes) -> bool:
    """Runs a small product to see whether the quick int8 kernels overflow, as they do on an x86 without VNNI.

    The option that avoids those kernels is set only then, because it would slow a newer processor down too.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(probe, options, providers=["CPUExecutionProvider"])
    (product,) = session.run(None, {"a": np.full((PROBE_SIZE, PROBE_SIZE), 255, np.uint8)})
    return bool((product != 255 * 127 * PROBE_SIZE).any())


@naming_shortages()
@returning_large_blocks()
def cpu_session(
    bundle: Bundle, program: Program, threads: int, trace_to: Path | None = None
) -> ort.InferenceSession:
    """Loads a program on the CPU. With `trace_to`, the session records its kernels' times there."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle cores belong to the caller
    if program.int8_probe and int8_saturates(program.int8_probe):
        options.add_session_config_entry("session.x64quantprecision", "1")
    # ONNX Runtime copies these. Left to itself it would map the files, and see whatever is later written to them.
    arrays = map(weight_reader(bundle), program.weights.values())
    values = list(map(ort.OrtValue.ortvalue_from_numpy, arrays))
    options.add_external_initializers(list(program.weights), values)
    if trace_to:
        options.enable_profiling, options.profile_file_prefix = True, str(trace_to)
    return ort.InferenceSession(program.model, options, providers=["CPUExecutionProvider"])


class OnnxPart:
    """A part that runs a program on a session, which is ONNX Runtime's or has the same `run`."""

    def __init__(self, program: Program, session: Any, backend: str = "onnx") -> None:
        """Wraps a loaded program. `session` is None for a program that only passes its inputs on."""
        self._program, self.session = program._replace(model=b"", weights={}), session
        self._engine = Engine(backend, program.precision)

    def engine_for(self, shapes: Shapes) -> Engine:
        return self._engine

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        arrays = list(map(to_numpy, inputs))
        if self._program.by_row and (count := shapes[0][0]) > 1:
            single = [(1, *shape[1:]) for shape in shapes]
            rows = [self._run([leaf[row : row + 1] for leaf in arrays], single) for row in range(count)]
            made = [np.concatenate(column) for column in zip(*rows, strict=True)]
        else:
            made = self._run(arrays, shapes)
        return list(map(to_tensor, made)) if any(map(is_tensor, inputs)) else made

    def _run(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        program = self._program
        values = dict(zip(program.given, inputs, strict=True))
        for name, sizes in program.feeds.items():
            if sizes is not None:
                values[name] = np.array([evaluate(size, shapes) for size in sizes], np.int64)
        if self.session:
            try:
                results = self.session.run(program.outputs, {name: values[name] for name in program.feeds})
            except Exception as error:  # ONNX Runtime's errors share no base class
                message = f"One of the layers {program.span} failed: {one_line(error).rstrip('.')}. Check the input."
                raise shortage(error) or LayerFailed(message) from error
            values.update(zip(program.outputs, results, strict=True))
        if values.get(UNUSUAL):
            raise Unusual(Unusual.why)
        return [values[name] for name in program.wanted]
