"""Exports the traced graph to ONNX once, in a form that can be sliced at any cut.

Every layer's output is a named value, and the ONNX optimiser is left off: slicing after it fails.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

from dag.bundle.manifest import ONNX
from dag.bundle.reader import Bundle
from dag.bundle.storages import offsets_by_digest
from dag.capture.export import Traced, quietly
from dag.capture.lowering import Lowered
from dag.capture.onnx_operators import check_suitable
from dag.capture.onnx_rewrites import become, rewrite
from dag.capture.onnx_translations import TRANSLATIONS
from dag.graph.nodes import INPUT, Value
from dag.pytorch import private
from shared.errors import CaptureError

_OPSET = 18  # old enough for the ONNX Runtime of a Python 3.10 device
_INLINE_BYTES = 256  # ONNX Runtime's shape inference needs small constants in the graph itself


def write_onnx(bundle: Bundle, traced: Traced, lowered: Lowered) -> None:
    """Writes the bundle's `graph.onnx`. It changes `traced`, which cannot be used afterwards."""
    check_suitable(bundle, traced)
    nodes = lowered.traced_nodes
    values = [(layer, index) for layer in nodes if layer != INPUT for index in range(len(nodes[layer]))]
    model = export_values(traced, [nodes[layer][index] for layer, index in values])
    graph = model.graph
    named = dict(zip([*bundle.inputs, *values], [*graph.inputs, *graph.outputs], strict=True))
    graph.outputs.clear()
    sizes = _feed_shapes(graph, bundle, named)
    users = _assign_layers(graph, bundle, named, set(sizes))
    homes = _point_at_layer_files(graph, bundle, users)
    names = {layer: [named[layer, index].name for index in range(len(nodes[layer]))] for layer in nodes}
    fed = {value.name: size for value, size in sizes.items()}
    model.doc_string = json.dumps({"values": names, "sizes": fed, "homes": homes})
    graph.outputs.extend(dict.fromkeys(named[value] for value in bundle.graph.outputs))
    proto = ir.to_proto(model)
    del proto.graph.value_info[:], proto.graph.metadata_props[:]
    (bundle.folder / ONNX).write_bytes(proto.SerializeToString())


def export_values(traced: Traced, outputs: list[torch.fx.Node]) -> ir.Model:
    """Exports and rewrites a graph whose outputs are these nodes' values."""
    program = traced.program
    program.graph.output_node().args = (tuple(outputs),)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    specs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in outputs]
    program.graph_signature.output_specs = specs
    program.module_call_graph[0].signature.out_spec = private.tree_structure(tuple(range(len(outputs))))
    try:
        with quietly():
            exported = torch.onnx.export(
                program,
                dynamo=True,
                optimize=False,
                opset_version=_OPSET,
                verbose=False,
                custom_translation_table=TRANSLATIONS,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise cause from None
    assert exported is not None
    model = InlinePass()(exported.model).model
    rewrite(model.graph)
    return model


def _feed_shapes(graph: ir.Graph, bundle: Bundle, named: dict[Value, ir.Value]) -> dict[ir.Value, list[Any]]:
    """Makes each read of a layer's shape a graph input, since that layer may be across a cut. Returns those inputs."""
    fed: dict[str, ir.Value] = {}
    for value, tensor in named.items():
        for node in tensor.consumers():
            if node.op_type == "Shape" and node.graph is graph:
                start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", None)
                sizes = bundle.info(value).shape[start:end]
                if all(isinstance(size, int) for size in sizes):
                    become(node, "Constant", value=ir.tensor(sizes, dtype=ir.DataType.INT64))
                    continue
                key = json.dumps(sizes)
                if key not in fed:
                    fed[key] = ir.val(f"size{len(fed)}", ir.DataType.INT64, [len(sizes)])
                    graph.inputs.append(fed[key])
                become(node, "Identity", fed[key])
    return {tensor: json.loads(key) for key, tensor in fed.items()}


def _operands(node: ir.Node) -> Iterator[ir.Value]:
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph():
                yield from (value for value in _operands(inner) if value.graph is node.graph)


def _assign_layers(
    graph: ir.Graph, bundle: Bundle, named: dict[Value, ir.Value], sizes: set[ir.Value]
) -> dict[ir.Value, list[str]]:
    """Names each ONNX node after its layer, and drops the rest. Returns the layers that use each weight.

    A layer that reaches back past its own arguments could not be sliced, so that is an error.
    """
    varying = {tensor for value, tensor in named.items() if value[0] not in bundle.graph.constant}
    users: dict[ir.Value, list[str]] = {}
    kept: set[ir.Node] = set()
    for layer, position in bundle.graph.position.items():
        own = [named[layer, index] for index in range(len(bundle.manifest.nodes[layer].outputs))]
        seen = {named[value] for value in bundle.graph.args[layer]} | sizes
        pending = [] if layer == INPUT else list(own)
        while pending:
            tensor = pending.pop()
            if tensor in seen:
                continue
            seen.add(tensor)
            node = tensor.producer()
            if tensor in varying and (tensor not in own or node is None):
                raise CaptureError(f"the ONNX form of the layer {layer!r} reaches across the cut before it")
            if node is None:
                users.setdefault(tensor, []).append(layer)
                continue
            pending += _operands(node)
            if node not in kept:
                kept.add(node)
                for index, output in enumerate(node.outputs):
                    output.name = output.name and f"L{position}_{len(kept)}" + f"o{index}" * (index > 0)
                node.name = f"L{position}_{len(kept)}"
                node.metadata_props.clear()  # stack traces, with this machine's paths
    graph.remove([node for node in graph if node not in kept])
    return users


def _point_at_layer_files(
    graph: ir.Graph, bundle: Bundle, users: dict[ir.Value, list[str]]
) -> dict[str, dict[str, int]]:
    """Replaces large weights by their places in the layer files. Returns each one's offset in each layer's file."""
    homes: dict[str, dict[str, int]] = {}
    offsets = cache(lambda layer: offsets_by_digest(bundle.path(*bundle.layer_files([layer])), _INLINE_BYTES))
    for name, weight in list(graph.initializers.items()):
        tensor = weight.const_value
        if weight not in users or tensor is None:
            del graph.initializers[name]
            continue
        weight.metadata_props.clear()
        if tensor.nbytes <= _INLINE_BYTES:
            continue
        digest = hashlib.sha256(tensor.tobytes()).hexdigest()
        if found := {layer: offsets(layer)[digest] for layer in users[weight] if digest in offsets(layer)}:
            homes[name] = found
            layer, offset = next(iter(found.items()))
            file = bundle.layer_files([layer])[0]
            weight.const_value = ir.ExternalTensor(
                file, offset, tensor.nbytes, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
            )
    return homes
