"""Removes the in-place writes from a traced graph, so that any cut can copy its values.

torch's own functionalisation traces the model a second time, which is half of what `prepare` costs, and breaks
some in-place activations into a dozen primitives. Most models only overwrite tensors that nothing else can
see, and for those renaming the operator is enough.
"""

from __future__ import annotations

import re

import torch
from torch import fx
from torch.export import ExportedProgram

from dag.pytorch import private

_IN_PLACE = re.compile(
    r"aten\.(relu6?|leaky_relu|hardswish|hardsigmoid|hardtanh|silu|mish|elu|add|mul)_\.(\w+)"
)
_MAKES_NEW_TENSOR = re.compile(r"aten\.(conv\dd|linear|(batch|group|layer)_norm|add|mul)\.\w+")
# Their schemas do not show that they write to their running statistics, which this argument turns on.
_UPDATES_STATISTICS = {"aten.batch_norm.default": 5, "aten.instance_norm.default": 5}


def functionalised(program: ExportedProgram) -> ExportedProgram:
    for node in program.graph.nodes:
        if str(node.target) == "aten.dropout_.default" and node.args[2] is False:
            node.target = torch.ops.aten.dropout.default
        elif (found := _IN_PLACE.fullmatch(str(node.target))) and _overwrites_unseen(node):
            node.target = getattr(getattr(torch.ops.aten, found[1]), found[2])
    _fill_from_tensors(program.graph)
    program.graph_module.recompile()
    return program if all(map(_is_functional, program.graph.nodes)) else program.run_decompositions({})


def _fill_from_tensors(graph: fx.Graph) -> None:
    """Turns `torch.full(size, tensor)` into an expand. It is traced through a Python number, which ONNX cannot hold."""
    aten = torch.ops.aten
    for node in list(graph.nodes):
        if node.target not in (aten.full.default, aten.new_full.default):
            continue
        size, number = node.args[-2:]
        if getattr(number, "target", None) is aten.item.default:
            source, filled = number.args[0], node.meta["val"]
            if source.meta["val"].ndim == 0 and source.meta["val"].dtype == filled.dtype:
                node.target, node.args, node.kwargs = aten.expand.default, (source, size), {}
                if not number.users:
                    graph.erase_node(number)


def _overwrites_unseen(node: fx.Node) -> bool:
    """Whether an in-place operator writes to a new tensor that nothing else uses, with operands of the same dtype."""
    target, *others = node.all_input_nodes
    return (
        bool(_MAKES_NEW_TENSOR.fullmatch(str(target.target)))
        and all(user is node or str(user.target) == "cutline.mark.default" for user in target.users)
        and all(getattr(other.meta["val"], "dtype", None) == target.meta["val"].dtype for other in others)
    )


def _is_functional(node: fx.Node) -> bool:
    if not private.is_operator(node.target):
        return not private.is_higher_order(node.target)
    if not str(node.target).startswith(("aten.", "cutline.")):
        return False
    flag = _UPDATES_STATISTICS.get(str(node.target))
    updates = flag is not None and node.args[flag] and node.args[3] is not None
    return not private.schema_of(node.target).is_mutable and not updates
