"""Cuts the slice that one side of a cut runs out of the bundle's one ONNX graph.

The graph's weights are byte ranges of the `.pkl` files, so nothing is stored twice or unpickled.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from dag.bundle.manifest import ONNX
from dag.bundle.reader import Bundle
from dag.engines.onnxruntime import session
from dag.engines.onnxruntime.checks import add_checks
from dag.engines.onnxruntime.half import to_half
from dag.engines.onnxruntime.int8 import Ranges, mixes_rows, to_int8, uses_int8
from dag.engines.onnxruntime.session import OnnxPart, Place, Program, cpu_session, weight_reader
from dag.engines.onnxruntime.unread_tokens import drop_unread_tokens
from dag.engines.onnxruntime.uses import HEAVY, Reader, needed_for
from dag.graph.nodes import Value
from shared.calibration import FLOAT16, FLOAT32, INT8
from shared.errors import Unusual

_TAG = re.compile(r"L(\d+)_\d+")  # every ONNX value carries the position of its layer

Kernel = tuple[str, bool, float]  # its name, whether it is a convolution or a product, and its milliseconds


def _int8_probe() -> bytes:
    helper, kinds, size = onnx.helper, onnx.TensorProto, session.PROBE_SIZE
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["c"])],
        "probe",
        [helper.make_tensor_value_info("a", kinds.UINT8, [size, size])],
        [helper.make_tensor_value_info("c", kinds.INT32, [size, size])],
        [onnx.numpy_helper.from_array(np.full((size, size), 127, np.int8), "b")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    return model.SerializeToString()


def saturates() -> bool:
    """Returns whether ONNX Runtime's quick int8 kernels overflow on this processor."""
    return session.int8_saturates(_int8_probe())


def _place(weight: onnx.TensorProto) -> Place:
    entries = {entry.key: entry.value for entry in weight.external_data}
    dtype = onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).name
    return entries["location"], int(entries["offset"]), dtype, list(weight.dims)


class OnnxGraph:
    """The whole model, indexed so that any part of it can be cut out in milliseconds."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.model = onnx.load_model_from_string(bundle.read(ONNX))
        index = json.loads(self.model.doc_string)
        # The ONNX names of each layer's outputs. A layer that does nothing repeats its input's name.
        self.names: dict[str, list[str]] = index["values"]
        self.sizes: dict[str, list[Any]] = index["sizes"]  # graph inputs that stand for a tensor's shape
        # Per weight: its offset in each layer that holds it.
        self._homes: dict[str, dict[str, int]] = index["homes"]
        self._nodes = list(self.model.graph.node)
        self._producer = {name: node for node in self._nodes for name in node.output if name}
        self._weights = {weight.name: weight for weight in self.model.graph.initializer}
        self._sequences = {
            name
            for node, names in self.names.items()
            for index, name in enumerate(names)
            if len(bundle.info((node, index)).shape) == 3
        }

    def name(self, value: Value) -> str:
        return self.names[value[0]][value[1]]

    def slice(self, given: Sequence[Value], wanted: Sequence[Value]) -> onnx.ModelProto:
        """Returns a model of just the nodes and weights that make `wanted` from `given`."""
        inputs = {self.name(value): value for value in given}
        outputs = {self.name(value): value for value in wanted if self.name(value) not in inputs}
        nodes, used = needed_for(outputs, self._nodes, inputs)
        part = onnx.ModelProto(ir_version=self.model.ir_version, opset_import=self.model.opset_import)
        part.graph.name = "part"
        part.graph.node.extend(nodes)
        part.graph.input.extend(self._declare(name, value) for name, value in inputs.items() if name in used)
        part.graph.output.extend(self._declare(name, value) for name, value in outputs.items())
        for name in sorted(used & self.sizes.keys()):
            rank = len(self.sizes[name])
            part.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [rank]))
        layers, weights = set(self.bundle.graph.between(given, wanted)), sorted(used & self._weights.keys())
        part.graph.initializer.extend(self._weight(name, layers) for name in weights)
        drop_unread_tokens(part.graph, self._sequences)
        return part

    def _declare(self, name: str, value: Value) -> onnx.ValueInfoProto:
        info = self.bundle.info(value)
        dims = [size if isinstance(size, int) else json.dumps(size) for size in info.shape]
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(info.dtype))
        return onnx.helper.make_tensor_value_info(name, kind, dims)

    def _weight(self, name: str, layers: Collection[str]) -> onnx.TensorProto:
        """Returns a weight's entry. One that several layers share points into the file of one of `layers`."""
        weight = self._weights[name]
        if weight.data_location != onnx.TensorProto.EXTERNAL:
            return weight
        homes = self._homes[name]
        layer = next((layer for layer in homes if layer in layers), next(iter(homes)))
        (file,) = self.bundle.layer_files([layer])
        placed = onnx.TensorProto()
        placed.CopyFrom(weight)
        for entry in placed.external_data:
            entry.value = {"location": file, "offset": str(homes[layer])}.get(entry.key, entry.value)
        return placed

    def reader(self) -> Reader:
        """Returns a function that gives the values of a slice's weights."""
        read = weight_reader(self.bundle)
        return lambda one: read(_place(one)) if one.external_data else onnx.numpy_helper.to_array(one)

    def program(
        self,
        given: Sequence[Value],
        wanted: Sequence[Value],
        precision: str,
        ranges: Ranges | None,
        checks_bounds: bool = False,
    ) -> Program:
        """Makes the slice from `given` to `wanted` at a precision, with its checks. Only int8 and int7 have `ranges`."""
        part, read = self.slice(given, wanted), self.reader()
        if ranges is not None:
            to_int8(part, ranges, read, precision)
        if part.graph.output:
            add_checks(part.graph, self.sizes, read, checks_bounds)
        is_rounded = to_half(part.graph) if precision == FLOAT16 else uses_int8(part)
        return self.program_of(part, given, wanted, precision if is_rounded else FLOAT32)

    def program_of(
        self, part: onnx.ModelProto, given: Sequence[Value], wanted: Sequence[Value], precision: str = FLOAT32
    ) -> Program:
        """Packs a slice that has been rewritten as it needs to be."""
        nodes = self.bundle.graph.between(given, wanted) or ["input"]
        return Program(
            model=part.SerializeToString(),
            weights={one.name: _place(one) for one in part.graph.initializer if one.external_data},
            given=list(map(self.name, given)),
            wanted=list(map(self.name, wanted)),
            feeds={value.name: self.sizes.get(value.name) for value in part.graph.input},
            outputs=[value.name for value in part.graph.output],
            span=f"{nodes[0]!r} to {nodes[-1]!r}",
            by_row=mixes_rows(part) and self.bundle.by_row([*given, *wanted]),
            precision=precision,
            int8_probe=_int8_probe() if precision == INT8 else None,
        )

    def layer_times(self, kernels: Iterable[Kernel]) -> dict[str, float]:
        """Returns each layer's milliseconds in one run, from that run's kernels in order."""
        nodes, position, times = list(self.bundle.graph.args), 1, defaultdict[str, float](float)
        for name, is_heavy, time_ms in kernels:
            # A kernel that the engine added or renamed, such as a change of layout, goes to the layer before it.
            position = self._layer_of(name, is_heavy) or position
            times[nodes[position]] += time_ms
        return times

    def _layer_of(self, kernel: str, is_heavy: bool) -> int | None:
        """Returns the position of a kernel's layer. A heavy kernel that was fused counts for its convolution or product."""
        if not (tag := _TAG.search(kernel)):
            return None
        name = tag[0]
        for _ in range(4 if is_heavy else 0):
            node = self._producer.get(name)
            if node is None or not node.input:
                break
            if node.op_type in HEAVY:
                return int(name[1:].partition("_")[0])
            name = node.input[0]
        return int(tag[1])


def kernel_times(graph: OnnxGraph, program: Program, threads: int, runs: int) -> list[dict[str, float]]:
    """Runs the example `runs` times, and returns each run's milliseconds per layer, from the kernels after fusion.

    ONNX Runtime reports them only through a file, so on a full disk there are none.
    """
    if not program.outputs:
        return [{}] * runs
    inputs = graph.bundle.example_inputs()
    try:
        with tempfile.TemporaryDirectory() as folder:
            traced = cpu_session(graph.bundle, program, threads, Path(folder, "trace"))
            part = OnnxPart(program._replace(by_row=False), traced)  # each run must be one event
            for _ in range(runs):
                with suppress(Unusual):
                    part(inputs, [leaf.shape for leaf in inputs])
            events = json.loads(Path(traced.end_profiling()).read_bytes())
    except (OSError, ValueError):
        return []
    kernels: list[list[Kernel]] = [[]]
    for event in events:
        if event["name"] == "model_run":
            kernels.append([])
        elif event["name"].endswith("_kernel_time"):
            is_heavy = event["args"]["op_name"].removeprefix("Fused") in HEAVY
            kernels[-1].append((event["name"], is_heavy, event["dur"] / 1000))
    return list(map(graph.layer_times, kernels[:-1]))
