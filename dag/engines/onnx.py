"""The tuned CPU engine: a slice of the bundle's one ONNX graph, on ONNX Runtime.

The graph's weights are byte ranges of the `.pkl` files, so nothing is stored twice or unpickled.
"""

from __future__ import annotations

import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from dag.bundle.manifest import ONNX
from dag.bundle.reader import Bundle
from dag.engines.onnx_checks import UNUSUAL, add_checks
from dag.engines.onnx_int8 import Ranges, mixes_rows, to_int8, uses_int8
from dag.engines.onnx_tokens import drop_unread_tokens, inputs_of
from dag.graph.nodes import Value
from dag.graph.sizes import Shapes, evaluate
from shared.errors import LayerFailed, Unusual, one_line

_TAG = re.compile(r"L(\d+)_\d+")  # every ONNX value carries the position of its layer
_HEAVY = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@cache
def _int8_saturates() -> bool:
    """On an x86 without VNNI the quick kernels overflow. The option that avoids them would slow a newer one too."""
    helper, kinds, size = onnx.helper, onnx.TensorProto, 64
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["c"])],
        "probe",
        [helper.make_tensor_value_info("a", kinds.UINT8, [size, size])],
        [helper.make_tensor_value_info("c", kinds.INT32, [size, size])],
        [onnx.numpy_helper.from_array(np.full((size, size), 127, np.int8), "b")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return bool((session.run(None, {"a": np.full((size, size), 255, np.uint8)})[0] != 255 * 127 * size).any())


class OnnxGraph:
    """The whole model, indexed so that any part of it can be cut out in milliseconds."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.model = onnx.load_model_from_string(bundle.read(ONNX))
        index = json.loads(self.model.doc_string)
        self.names: dict[str, list[str]] = index[
            "values"
        ]  # per node; a layer that does nothing repeats a name
        self.sizes: dict[str, list[Any]] = index["sizes"]  # graph inputs that stand for a tensor's shape
        self._homes: dict[str, dict[str, int]] = index[
            "homes"
        ]  # per weight: its offset in each layer that holds it
        self._nodes = list(self.model.graph.node)
        self._producer = {name: i for i, node in enumerate(self._nodes) for name in node.output if name}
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
        inputs = {self.name(value): value for value in given}
        outputs = {self.name(value): value for value in wanted if self.name(value) not in inputs}
        used, picked = set(outputs), set()
        pending = list(outputs)
        while pending:
            name = pending.pop()
            if name not in inputs and name in self._producer and self._producer[name] not in picked:
                picked.add(self._producer[name])
                fresh = set(inputs_of(self._nodes[self._producer[name]])) - used
                used |= fresh
                pending += fresh
        part = onnx.ModelProto(ir_version=self.model.ir_version, opset_import=self.model.opset_import)
        part.graph.name = "part"
        part.graph.node.extend(self._nodes[index] for index in sorted(picked))
        part.graph.input.extend(self._declare(name, value) for name, value in inputs.items() if name in used)
        part.graph.output.extend(self._declare(name, value) for name, value in outputs.items())
        for name in sorted(used & self.sizes.keys()):
            part.graph.input.append(
                onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [len(self.sizes[name])])
            )
        layers = set(self.bundle.graph.between(given, wanted))
        part.graph.initializer.extend(
            self._weight(name, layers) for name in sorted(used & self._weights.keys())
        )
        drop_unread_tokens(part.graph, self._sequences)
        return part

    def _declare(self, name: str, value: Value) -> onnx.ValueInfoProto:
        info = self.bundle.info(value)
        dims = [size if isinstance(size, int) else json.dumps(size) for size in info.shape]
        return onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(info.dtype)), dims
        )

    def _weight(self, name: str, layers: Collection[str]) -> onnx.TensorProto:
        """A tied weight is read from a layer on this side of the cut."""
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

    def reader(self) -> Callable[[onnx.TensorProto], np.ndarray]:
        """Gives the values of a slice's weights, and reads each layer file once."""
        contents = cache(self.bundle.read)

        def read(weight: onnx.TensorProto) -> np.ndarray:
            if weight.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(weight)
            place = {entry.key: entry.value for entry in weight.external_data}
            dtype, count = onnx.helper.tensor_dtype_to_np_dtype(weight.data_type), math.prod(weight.dims)
            return np.frombuffer(contents(place["location"]), dtype, count, int(place["offset"])).reshape(
                weight.dims
            )

        return read

    def session(
        self, part: onnx.ModelProto, threads: int, trace_to: Path | None = None
    ) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = 4
        settings = {
            "force_spinning_stop": "1",  # idle cores belong to the application
            "x64quantprecision": str(int(uses_int8(part) and _int8_saturates())),
        }
        for name, value in settings.items():
            options.add_session_config_entry(f"session.{name}", value)
        # ONNX Runtime copies these. Left to itself it would map the files, and see whatever is later written to them.
        stored, read = [w for w in part.graph.initializer if w.data_location == w.EXTERNAL], self.reader()
        values = [ort.OrtValue.ortvalue_from_numpy(read(weight)) for weight in stored]
        options.add_external_initializers([weight.name for weight in stored], values)
        if trace_to:
            options.enable_profiling, options.profile_file_prefix = True, str(trace_to)
        return ort.InferenceSession(part.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def feed(self, names: Collection[str], values: Mapping[str, Any], shapes: Shapes) -> dict[str, Any]:
        """The inputs `names` of a slice: some of `values`, and the sizes that it asks for."""
        return {
            name: values[name]
            if name in values
            else np.array([evaluate(size, shapes) for size in self.sizes[name]], np.int64)
            for name in names
        }

    def layer_of(self, kernel: str, op_type: str) -> int | None:
        """The position of the layer that a kernel is charged to: a fused one goes to its convolution or product."""
        tag = _TAG.search(kernel)
        if tag is None:
            return None
        name = tag[0]
        for _ in range(4 if op_type.removeprefix("Fused") in _HEAVY else 0):
            node = self._nodes[self._producer[name]] if name in self._producer else None
            if node is None or not node.input:
                break
            if node.op_type in _HEAVY:
                return int(name[1:].partition("_")[0])
            name = node.input[0]
        return int(tag[1])


class OnnxPart:
    """Computes `wanted` from `given`, as the walker does, but from arrays to arrays."""

    def __init__(
        self,
        graph: OnnxGraph,
        given: Sequence[Value],
        wanted: Sequence[Value],
        threads: int,
        int8: Ranges | None = None,
        trace_to: Path | None = None,
    ) -> None:
        self._graph = graph
        self._given, self._wanted = [graph.name(v) for v in given], [graph.name(v) for v in wanted]
        nodes = graph.bundle.graph.between(given, wanted) or ["input"]
        self._span = f"{nodes[0]!r} to {nodes[-1]!r}"
        part = graph.slice(given, wanted)
        if int8 is not None:
            to_int8(part, int8, graph.reader())
        self.engine = "onnx-int8" if int8 is not None and uses_int8(part) else "onnx"
        self.mixes_rows = mixes_rows(part)
        self._feeds = {value.name for value in part.graph.input}
        self._outputs = [value.name for value in part.graph.output]
        self._outputs += [UNUSUAL] * (bool(self._outputs) and add_checks(part.graph, graph.sizes))
        if self._outputs:
            self.session = graph.session(part, threads, trace_to)

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        values = dict(zip(self._given, inputs, strict=True))
        if self._outputs:
            feed = self._graph.feed(self._feeds, values, shapes)
            try:
                results = self.session.run(self._outputs, feed)
            except Exception as error:  # ONNX Runtime's errors share no base class
                raise LayerFailed(f"One of the layers {self._span} failed: {one_line(error)}") from error
            values.update(zip(self._outputs, results, strict=True))
            if values.get(UNUSUAL):
                raise Unusual(Unusual.why)
        return [values[name] for name in self._wanted]


def kernel_times(
    graph: OnnxGraph, wanted: Sequence[Value], threads: int, runs: int, int8: Ranges | None = None
) -> list[dict[str, float]]:
    """Milliseconds per layer for each of `runs` runs of the example, from the kernels that really run after fusion.

    ONNX Runtime reports them only through a file, so on a full disk there are none.
    """
    inputs = graph.bundle.example_inputs()
    try:
        with tempfile.TemporaryDirectory() as folder:
            part = OnnxPart(graph, graph.bundle.inputs, wanted, threads, int8, Path(folder, "trace"))
            if not hasattr(part, "session"):
                return [{}] * runs
            for _ in range(runs):
                with suppress(Unusual):
                    part(inputs, [leaf.shape for leaf in inputs])
            events = json.loads(Path(part.session.end_profiling()).read_bytes())
    except (OSError, ValueError):
        return []
    nodes = list(graph.bundle.graph.args)
    times: list[dict[str, float]] = [defaultdict(float)]
    position = 1
    for event in events:
        if event["name"] == "model_run":
            times.append(defaultdict(float))
            position = 1
        elif event["name"].endswith("_kernel_time"):
            # A kernel that the optimiser added, such as a change of layout, goes to the layer before it.
            position = graph.layer_of(event["name"], event["args"]["op_name"]) or position
            times[-1][nodes[position]] += event["dur"] / 1000
    return times[:-1]
