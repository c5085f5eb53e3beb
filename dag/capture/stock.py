"""Stock `torch.nn` layers stay themselves in a bundle, where they reproduce the traced values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dag.capture.lowering import Lowered
from dag.engines.pickles import STOCK_LAYERS
from dag.engines.walker.walk import Walker
from dag.graph.nodes import INPUT
from dag.graph.sizes import Shapes
from dag.pytorch import private
from dag.pytorch.compare import leaf_difference
from dag.pytorch.modules import is_plain

_MODULE_FIELDS = frozenset(vars(nn.Module()))


def _plain_copy(module: nn.Module) -> nn.Module | None:
    """A copy that holds nothing but settings and weights, or None if the module holds more."""
    fields = {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}
    hooked = any(private.hook_tables(module))
    if type(module) not in STOCK_LAYERS or hooked or not all(map(is_plain, fields.values())):
        return None
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    vars(copy).update(fields, **({"inplace": False} if "inplace" in fields else {}))
    for name, weight in private.own_parameters(module).items():
        copy.register_parameter(
            name, None if weight is None else nn.Parameter(_dense(weight), requires_grad=False)
        )
    for name, buffer in private.own_buffers(module).items():
        copy.register_buffer(name, None if buffer is None else _dense(buffer))
    for name, child in private.own_modules(module).items():
        if child is None or (inner := _plain_copy(child)) is None:
            return None
        copy.add_module(name, inner)
    return copy.eval()


def _dense(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().clone(memory_format=torch.contiguous_format)


def restore_stock_layers(
    model: nn.Module, lowered: Lowered, leaves: Sequence[Any], shapes: Shapes
) -> dict[str, nn.Module]:
    """Every layer of the bundle: the model's own class where that is possible, the traced one otherwise."""
    graph = lowered.graph
    layers: dict[str, nn.Module] = dict(lowered.layers)

    def try_stock(name: str, args: tuple[Any, ...], result: Any) -> None:
        stock = _plain_copy(model.get_submodule(lowered.whole_modules[name]))
        try:
            if stock is not None and leaf_difference([result], [stock(*args)], slack=0.05) is None:
                layers[name] = stock
        except (RuntimeError, ValueError, TypeError, IndexError):
            pass  # the call had other arguments than this one tensor, so the traced layer stands

    handles = [
        lowered.layers[name].register_forward_hook(
            lambda _, args, result, name=name: try_stock(name, args, result)
        )
        for name in lowered.whole_modules
        if len(graph.args[name]) == 1 and len(lowered.nodes[name].outputs) == 1
    ]
    inputs = [(INPUT, index) for index in range(len(leaves))]
    Walker(graph, inputs, graph.outputs, lowered.layers, torch.device("cpu"))(leaves, shapes)
    for handle in handles:
        handle.remove()
    return layers
