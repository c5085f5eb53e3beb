"""A second CPU backend: slices of the same ONNX graph on OpenVINO, which has bfloat16 where the processor does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from dag.engines.backend import Part, Runs
from dag.engines.onnxruntime import OnnxBackend
from dag.graph.nodes import Value
from shared.calibration import BFLOAT16, FLOAT32, INT7, INT8
from shared.errors import BadOption, require

if TYPE_CHECKING:
    from dag.engines.onnxruntime.session import OnnxPart

_MAX_WEIGHT_BYTES = 2_000_000_000  # it is handed one protobuf message
# What the data may pass through, by ONNX's names. None makes an integer, which OpenVINO would hold in 32 bits.
_TRUSTED = """Add AveragePool BatchNormalization Clip Concat Conv Div Erf Expand Flatten Gather Gelu Gemm HardSigmoid
HardSwish Identity LayerNormalization LeakyRelu MatMul MaxPool Mul ReduceMean Relu Reshape Sigmoid Slice Softmax Split
Squeeze Sub Tanh Transpose Unsqueeze"""


class OpenVinoBackend(OnnxBackend):
    name, title, is_trusted = "openvino", "OpenVINO", False

    def obstacle(self) -> str | None:
        bundle = self.bundle
        if not find_spec("openvino"):
            return 'it is not installed. In the Cutline checkout, run: pip install ".[openvino]"'
        if any(bundle.info(value).dtype != FLOAT32 for value in bundle.inputs):
            return "it takes only float32 inputs, since it would not refuse an index that is out of range"
        if sum(node.weight_bytes for node in bundle.manifest.nodes.values()) > _MAX_WEIGHT_BYTES:
            return "its weights take over 2 GB"
        return super().obstacle()

    @property
    def draft_precisions(self) -> Sequence[str]:
        """The lower precisions to try. int8 is left out where int7 is offered, since OpenVINO's would overflow there."""
        offered = [BFLOAT16] if require("dag.engines.openvino.session", "openvino").has_bfloat16() else []
        if self.calibration and self.calibration.ranges:
            offered.append(INT7 if INT7 in super().draft_precisions else INT8)
        return offered

    @cached_property
    def _parts(self) -> WeakValueDictionary[Any, OnnxPart]:
        """The parts in use, which are reused for timing layers. A second copy would take seconds to compile."""
        return WeakValueDictionary()

    @cached_property
    def _why_inexact(self) -> str | None:
        """Why OpenVINO may not give this model's exact answers. Its drafts may have any operator, as they are measured."""
        bundle = self.bundle
        varying = set(map(self.graph.name, bundle.inputs))
        for node in self.graph.slice(bundle.inputs, bundle.graph.outputs).graph.node:
            if node.op_type not in ("Shape", "Size") and varying.intersection(node.input):
                divides_by_data = node.op_type == "Div" and node.input[1] in varying
                if divides_by_data or node.op_type not in _TRUSTED.split():
                    return f"its operator {node.op_type} is not known to equal torch's there"
                varying.update(node.output)
        return None

    def _make_part(self, given: Sequence[Value], wanted: Sequence[Value], precision: str) -> Part:
        if precision == FLOAT32 and (why := self._why_inexact):
            raise BadOption(f"{self.bundle.name} cannot run on OpenVINO: {why}. Use the engine auto.")
        return super()._make_part(given, wanted, precision)

    def unchecked_part(self, given: Sequence[Value], wanted: Sequence[Value], precision: str) -> OnnxPart:
        from dag.engines.openvino.session import compile_part

        ranges = self._ranges(precision)
        key = tuple(given), tuple(wanted), precision, ranges and self.calibration and self.calibration.digest
        if (part := self._parts.get(key)) is None:
            part = self._parts[key] = compile_part(self.graph, given, wanted, precision, ranges, self.threads)
        return part

    def time_layers(self, wanted: Sequence[Value], precision: str, runs: int) -> Runs:
        from dag.engines.openvino.session import kernels_of

        part, inputs = self.unchecked_part(self.bundle.inputs, wanted, precision), self.example()
        return [self.graph.layer_times(kernels_of(part, inputs)) for _ in range(runs)]

    def calibrate(self, samples: Sequence[Sequence[Any]]) -> Sequence[str]:
        """Offers only bfloat16. OpenVINO's int8 is ONNX Runtime's, so that backend's calibration holds for both."""
        return [BFLOAT16] * (BFLOAT16 in self.draft_precisions)


BACKEND = OpenVinoBackend
