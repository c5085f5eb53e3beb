"""Choosing an engine for a bundle on this machine, and making the parts that it runs."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np

from dag.bundle.reader import Bundle
from dag.devices import has_torch, usable_threads
from dag.engines.rows import row_by_row
from dag.graph.nodes import Value
from dag.graph.sizes import Expression, Shapes, evaluate, holds
from dag.values import is_tensor, to_numpy, to_tensor
from shared.calibration import Int8
from shared.errors import BadOption, CutlineError, LayerFailed, MissingExtra, Unusual, one_line, require
from shared.wire import checksum

# Each engine's library is imported when it is first used; ONNX Runtime's can abort a Jetson.
if TYPE_CHECKING:
    from torch import nn

    from dag.engines.onnx import OnnxGraph
    from dag.engines.runtime import OnnxPart
    from dag.engines.walker import Walker

log = logging.getLogger("cutline")


class Part(Protocol):
    """One side of one cut, ready to run. Tensors in give tensors out, and arrays give arrays. Thread-safe."""

    def engine_for(self, shapes: Shapes) -> str:
        """The engine that runs inputs of these shapes."""

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]: ...


def choose_engine(bundle: Bundle, engine: str, device: str) -> str:
    if engine not in ("auto", "onnx", "walker"):
        raise BadOption(f"The engine {engine!r} cannot run a bundle's layers. Use auto, onnx or walker.")
    obstacle = bundle.manifest.no_onnx or (None if device == "cpu" else "it is used on the CPU only")
    if engine == "onnx" and obstacle:
        raise BadOption(f"{bundle.name} cannot run on ONNX Runtime: {obstacle}. Use the engine walker.")
    return "walker" if engine == "walker" or obstacle else "onnx"


@cache
def _slicing_code() -> str:
    """A kept slice must not outlive the code that made it, and a checkout changes without a new version number."""
    return checksum(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py*"))))


def need_walker(why: str) -> None:
    if not has_torch():
        raise MissingExtra(
            f"Only the walker can run this, because {why}. The walker needs torch. "
            'In the Cutline checkout, run: pip install ".[torch]"'
        )


class Passing(NamedTuple):
    """A part with no layers, such as the head of the `input` cut."""

    given: Sequence[Value]
    wanted: Sequence[Value]

    def engine_for(self, shapes: Shapes) -> str:
        return "walker"

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        return [inputs[self.given.index(value)] for value in self.wanted]


class OnRuntime:
    """An ONNX part, for arrays or tensors."""

    def __init__(self, part: OnnxPart, by_row: bool = False) -> None:
        self._part, self._by_row = part, by_row

    def engine_for(self, shapes: Shapes) -> str:
        return self._part.engine

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        arrays, alone = list(map(to_numpy, inputs)), self._by_row and shapes[0][0] > 1
        made = row_by_row(self._part, arrays, shapes) if alone else self._part(arrays, shapes)
        return list(map(to_tensor, made)) if any(map(is_tensor, inputs)) else made


class _WithinGuards:
    """ONNX Runtime for the sizes and values that its graph holds for, and the walker, loaded on demand, for others."""

    def __init__(self, part: Part, guards: Sequence[Expression], make_walker: Callable[[], Part]) -> None:
        self._part, self._guards, self._make_walker = part, guards, make_walker
        self._walker: Part | None = None

    def engine_for(self, shapes: Shapes) -> str:
        admitted = all(holds(guard, shapes) for guard in self._guards)
        return self._part.engine_for(shapes) if admitted else "walker"

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        try:
            if self.engine_for(shapes) != "walker":
                return self._part(inputs, shapes)
            why = f"the ONNX graph does not hold for the shapes {shapes}"
        except Unusual:
            why = Unusual.why
        if self._walker is None:
            need_walker(why)
            log.warning("The walker runs inputs like this one, because %s.", why)
            self._walker = self._make_walker()
        return self._walker(inputs, shapes)


class Engine:
    """Makes parts of one bundle. Walkers share their layers, which are freed with the last one to use them."""

    def __init__(self, bundle: Bundle, engine: str = "auto", device: Any = "cpu") -> None:
        self.bundle = bundle
        self.device = str(device)
        self.name = choose_engine(bundle, engine, self.device)
        self.threads = usable_threads()
        self.load_ms: dict[str, float] = {}
        self._layers: WeakValueDictionary[str, nn.Module] = WeakValueDictionary()

    @cached_property
    def onnx_graph(self) -> OnnxGraph:
        from dag.engines.onnx import OnnxGraph

        return OnnxGraph(self.bundle)

    def part(
        self, given: Sequence[Value], wanted: Sequence[Value], int8: Int8 | None = None, warm: bool = False
    ) -> Part:
        """ONNX Runtime's first run allocates, so `warm` makes one on zeros. The walker ignores that, and `int8`."""
        if self.name == "onnx":
            try:
                part, guards = self._onnx_part(given, wanted, int8), self.bundle.manifest.onnx_guards
                if warm:
                    self._run_on_zeros(part, given)
                return _WithinGuards(part, guards, lambda: self.walker(given, wanted))
            except CutlineError:
                raise
            except Exception as error:  # this ONNX Runtime may be older than the one that checked it
                need_walker(f"ONNX Runtime refused it ({one_line(error)})")
                log.warning(
                    "ONNX Runtime refused part of %s, so the walker runs it: %s",
                    self.bundle.name,
                    one_line(error),
                )
        return self.walker(given, wanted)

    def _run_on_zeros(self, part: Part, given: Sequence[Value]) -> None:
        shapes = [leaf.shape for leaf in self.bundle.example_inputs()]
        zeros = [
            np.zeros([evaluate(size, shapes) for size in info.shape], info.dtype)
            for info in map(self.bundle.info, given)
        ]
        with suppress(LayerFailed):
            part(zeros, shapes)

    def _onnx_part(self, given: Sequence[Value], wanted: Sequence[Value], int8: Int8 | None) -> Part:
        """A session loads as a whole, so its load time is shared out by weight."""
        from dag.engines.runtime import OnnxPart, Program

        def make() -> bytes:
            return self.onnx_graph.program(given, wanted, int8.ranges if int8 else None).packed()

        started = time.perf_counter()
        name = repr((_slicing_code(), tuple(given), tuple(wanted), int8 and int8.digest))
        part = OnnxPart(self.bundle, Program.unpacked(self.bundle.derived(name, make)), self.threads)
        elapsed_ms = (time.perf_counter() - started) * 1000
        sizes = {
            node: self.bundle.manifest.nodes[node].weight_bytes
            for node in self.bundle.graph.between(given, wanted)
        }
        total = sum(sizes.values()) or 1
        self.load_ms.update({node: elapsed_ms * size / total for node, size in sizes.items()})
        # Calibration saw each sample alone, so a batch must not round more coarsely.
        return OnRuntime(part, by_row=part.mixes_rows and self.bundle.by_row([*given, *wanted]))

    def walker(self, given: Sequence[Value], wanted: Sequence[Value]) -> Walker:
        walker = require("dag.engines.walker", "torch")
        layers = {node: self._layer(node) for node in self.bundle.graph.between(given, wanted)}
        return walker.Walker(self.bundle.graph, given, wanted, layers, self.device)

    def _layer(self, node: str) -> nn.Module:
        from dag.engines.pickles import bundle_layer

        layer = self._layers.get(node)
        if layer is None:
            (file,) = self.bundle.layer_files([node])
            started = time.perf_counter()
            layer = self._layers[node] = bundle_layer(self.bundle, file).to(self.device)
            self.load_ms[node] = (time.perf_counter() - started) * 1000
        return layer
