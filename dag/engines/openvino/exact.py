"""Whether OpenVINO may give a model's exact answers. Its drafts need none of this, since they are measured."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dag.bundle.reader import Bundle
from dag.engines.backend import Part
from dag.engines.onnxruntime.graph import OnnxGraph

# What the data may pass through, by ONNX's names. None makes an integer, which OpenVINO would hold in 32 bits.
_TRUSTED = """Add AveragePool BatchNormalization Clip Concat Conv Div Erf Expand Flatten Gather Gelu Gemm HardSigmoid
HardSwish Identity LayerNormalization LeakyRelu MatMul MaxPool Mul ReduceMean Relu Reshape Sigmoid Slice Softmax Split
Squeeze Sub Tanh Transpose Unsqueeze"""
_TOLERANCE = 2e-4  # of a tensor's largest value


def objection(bundle: Bundle, graph: OnnxGraph, make_whole: Callable[[], Part]) -> str | None:
    varying = set(map(graph.name, bundle.inputs))
    for node in graph.slice(bundle.inputs, bundle.graph.outputs).graph.node:
        if node.op_type not in ("Shape", "Size") and varying.intersection(node.input):
            if node.op_type not in _TRUSTED.split() or (node.op_type == "Div" and node.input[1] in varying):
                return f"its operator {node.op_type} is not known to equal torch's there"
            varying.update(node.output)
    inputs, expected = bundle.example_inputs(), bundle.example_outputs()
    if expected is None:
        return "its answer to the example was too large to keep, so there is nothing to check against"
    for made, wanted in zip(make_whole()(inputs, [leaf.shape for leaf in inputs]), expected, strict=True):
        if made.shape != wanted.shape or not np.allclose(
            made, wanted, _TOLERANCE, _TOLERANCE * np.abs(wanted).max(initial=0)
        ):
            return "it does not give the stored answer to the example"
    return None
