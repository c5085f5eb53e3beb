"""Stores stock `torch.nn` layers as their own classes, where those reproduce the traced values."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import nn

from dag.bundle.manifest import ModuleCall, When
from dag.capture.example import Leaves
from dag.capture.lowering import Lowered
from dag.capture.probes import shapes_of
from dag.engines.pickles import STOCK_LAYERS
from dag.engines.walker.walk import Walker
from dag.graph.nodes import INPUT
from dag.pytorch import private
from dag.pytorch.compare import leaf_difference
from dag.pytorch.modules import is_plain, watching
from dag.pytorch.tensors import dense_copy


def _plain_copy(module: nn.Module) -> nn.Module | None:
    """Returns a copy that holds nothing but settings and weights, or None if the module holds more."""
    fields = {name: value for name, value in vars(module).items() if name not in private.MODULE_TABLES}
    hooked = any(private.hook_tables(module))
    if type(module) not in STOCK_LAYERS or hooked or not all(map(is_plain, fields.values())):
        return None
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    vars(copy).update(fields, **({"inplace": False} if "inplace" in fields else {}))
    for name, weight in private.own_parameters(module).items():
        frozen = None if weight is None else nn.Parameter(dense_copy(weight), requires_grad=False)
        copy.register_parameter(name, frozen)
    for name, buffer in private.own_buffers(module).items():
        copy.register_buffer(name, None if buffer is None else dense_copy(buffer))
    for name, child in private.own_modules(module).items():
        if child is None or (inner := _plain_copy(child)) is None:
            return None
        copy.add_module(name, inner)
    return copy.eval()


def restore_stock_layers(model: nn.Module, lowered: Lowered, leaves: Leaves) -> dict[str, nn.Module]:
    """Returns every layer of the bundle: the model's own class where that is possible, the traced one otherwise."""
    graph, given = lowered.graph, list[Any]()
    layers: dict[str, nn.Module] = dict(lowered.layers)
    paths = {group.name: group.call[0] for group in lowered.groups if group.closed}

    def try_stock(call: ModuleCall, when: When, seen: Any) -> None:
        if when == "in":
            given[:] = seen
        elif (stock := _plain_copy(model.get_submodule(paths[call[0]]))) is not None:
            # It fails if the module's call had other arguments than this one tensor.
            with suppress(RuntimeError, ValueError, TypeError, IndexError):
                if leaf_difference([seen], [stock(*given)], slack=0.05) is None:
                    layers[call[0]] = stock

    simple = [name for name in paths if len(graph.args[name]) == len(lowered.nodes[name].outputs) == 1]
    inputs = [(INPUT, index) for index in range(len(leaves))]
    with watching([(name, layers[name]) for name in simple], try_stock):
        Walker(graph, inputs, graph.outputs, lowered.layers, "cpu")(leaves, shapes_of(leaves))
    return layers
