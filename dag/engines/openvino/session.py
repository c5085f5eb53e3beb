"""Compiles and runs one slice of the bundle's ONNX graph on OpenVINO."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import helper, numpy_helper

from dag.engines.onnxruntime.graph import Kernel, OnnxGraph
from dag.engines.onnxruntime.int8 import Ranges, mixes_rows, to_int8, uses_int8
from dag.engines.onnxruntime.session import OnnxPart
from dag.graph.nodes import Value
from shared.calibration import BFLOAT16, FLOAT32
from shared.errors import LayerFailed, naming_shortages

# Importing OpenVINO reports that to its makers, unless it cannot find the package that it reports with.
_before = sys.modules.get("openvino_telemetry")
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
try:
    import openvino as ov
finally:
    del sys.modules["openvino_telemetry"]
    sys.modules.update({"openvino_telemetry": _before} if _before else {})


@cache
def _core() -> ov.Core:
    return ov.Core()


def has_bfloat16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Session:
    """A compiled model with the `run` of ONNX Runtime's sessions. Several threads may call it."""

    def __init__(self, model: bytes, precision: str, threads: int) -> None:
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision == BFLOAT16 else "f32",  # its default is bf16
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
            "PERF_COUNT": True,
        }
        self._model = _core().compile_model(_core().read_model(model), "CPU", settings)
        self._idle: list[Any] = []  # requests, of which each takes one call at a time
        self.last_request: Any = None

    def run(self, outputs: Sequence[str], feed: dict[str, Any]) -> Sequence[Any]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._model.create_infer_request()
        results = request.infer(feed, share_inputs=False).to_tuple()
        self._idle.append(request)
        self.last_request = request
        return results


@naming_shortages()
def compile_part(
    graph: OnnxGraph,
    given: Sequence[Value],
    wanted: Sequence[Value],
    precision: str,
    ranges: Ranges | None,
    threads: int,
) -> OnnxPart:
    """Compiles the slice from `given` to `wanted`. Only int8 and int7 have `ranges`."""
    model, read = graph.slice(given, wanted), graph.reader()
    if ranges is not None:
        to_int8(model, ranges, read, precision)
        if mixes_rows(model):
            raise LayerFailed("OpenVINO has no matrix product in int8 that finds its own ranges.")
        precision = precision if uses_int8(model) else FLOAT32
        _spell_out_int8(model.graph)
    for weight in (weight for weight in model.graph.initializer if weight.external_data):
        weight.CopyFrom(numpy_helper.from_array(read(weight), weight.name))
    program = graph.program_of(model, given, wanted, precision if model.graph.node else FLOAT32)
    session = Session(program.model, precision, threads) if program.outputs else None
    return OnnxPart(program, session, "openvino")


def _spell_out_int8(graph: onnx.GraphProto) -> None:
    """Rewrites ONNX Runtime's int8 operators as float ones between conversions, which is the form that OpenVINO fuses."""
    weights, nodes = {weight.name: weight for weight in graph.initializer}, []
    for node in graph.node:
        if node.op_type not in ("QLinearConv", "QLinearAdd"):
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
            continue
        given, name, is_sum = list(node.input), node.output[0], node.op_type == "QLinearAdd"
        operands = [f"{name}_left", f"{name}_right"]
        nodes.append(helper.make_node("DequantizeLinear", given[:3], operands[:1]))
        nodes.append(helper.make_node("DequantizeLinear", given[3:6], operands[1:], axis=0))
        if not is_sum:
            step, weight_steps, sums = (numpy_helper.to_array(weights[given[at]]) for at in (1, 4, 8))
            shift = (sums * weight_steps * step).astype("float32")
            graph.initializer.append(numpy_helper.from_array(shift, f"{name}_shift"))
            operands.append(f"{name}_shift")
        nodes.append(helper.make_node("Add" if is_sum else "Conv", operands, [f"{name}_floats"], node.name))
        nodes[-1].attribute.extend(node.attribute)
        nodes.append(helper.make_node("QuantizeLinear", [f"{name}_floats", *given[6:8]], [name]))
    graph.ClearField("node")
    graph.node.extend(nodes)


def kernels_of(part: OnnxPart, inputs: Sequence[Any]) -> Iterator[Kernel]:
    """Runs a part once, and yields its kernels."""
    part(inputs, [leaf.shape for leaf in inputs])
    for kernel in part.session.last_request.profiling_info if part.session else ():
        is_heavy = "Convolution" in kernel.node_type or kernel.node_type == "FullyConnected"
        yield kernel.node_name, is_heavy, kernel.real_time.total_seconds() * 1000
