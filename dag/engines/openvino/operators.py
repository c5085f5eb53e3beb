"""The operators with which OpenVINO may give exact answers. Its drafts may have any, since they are measured."""

from __future__ import annotations

from dag.bundle.reader import Bundle
from dag.engines.onnxruntime.graph import OnnxGraph

# What the data may pass through, by ONNX's names. None makes an integer, which OpenVINO would hold in 32 bits.
_TRUSTED = """Add AveragePool BatchNormalization Clip Concat Conv Div Erf Expand Flatten Gather Gelu Gemm HardSigmoid
HardSwish Identity LayerNormalization LeakyRelu MatMul MaxPool Mul ReduceMean Relu Reshape Sigmoid Slice Softmax Split
Squeeze Sub Tanh Transpose Unsqueeze"""


def objection(bundle: Bundle, graph: OnnxGraph) -> str | None:
    """Returns why OpenVINO may not give this model's exact answers, or None if it may."""
    varying = set(map(graph.name, bundle.inputs))
    for node in graph.slice(bundle.inputs, bundle.graph.outputs).graph.node:
        if node.op_type not in ("Shape", "Size") and varying.intersection(node.input):
            if node.op_type not in _TRUSTED.split() or (node.op_type == "Div" and node.input[1] in varying):
                return f"its operator {node.op_type} is not known to equal torch's there"
            varying.update(node.output)
    return None
