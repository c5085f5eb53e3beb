"""Rewrites a part's layers so that a GPU launches fewer kernels for the same answer."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from dag.graph.nodes import Graph, Value
from dag.pytorch.tensors import DTYPES


class _Linears(nn.Module):
    """Several linear layers that read one input, as one matrix product."""

    float32_inputs = None

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.sizes = [layer.out_features for layer in layers]
        self.weight = torch.cat([layer.weight for layer in layers])
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return nn.functional.linear(x, self.weight, self.bias).split(self.sizes, -1)


class _Same(nn.Identity):
    float32_inputs = None


def _rounded(layer: Any, dtype: torch.dtype) -> nn.Module:
    """Copies a layer into a lower precision. Autocast would round its weights again in every call."""
    return copy.deepcopy(layer).to(dtype, memory_format=torch.channels_last)


def fused(
    graph: Graph,
    wanted: Sequence[Value],
    originals: Mapping[str, nn.Module],
    precision: str,
    shared: MutableMapping[Any, nn.Module],
) -> tuple[Graph, dict[str, nn.Module]]:
    """Returns a graph and layers that give the same `wanted` as `originals`, which are not changed.

    A new layer is added to `shared`, or taken from it if another part has made the same.
    """
    args, layers = dict(graph.args), dict[str, Any](originals)
    uses = Counter([*wanted, *(value for node in layers for value in args[node])])

    def is_free(node: str, kind: type) -> bool:
        """Returns whether a layer is exactly this kind of stock layer, and may run at the precision."""
        layer = layers.get(node)
        is_kept = precision != "float32" and getattr(layer, "float32_inputs", ()) is not None
        return type(layer) is kind and not is_kept

    def made(key: Any, make: Callable[..., nn.Module], *operands: Any) -> nn.Module:
        return shared.get(key) or shared.setdefault(key, make(*operands))

    for node, norm in list(layers.items()):
        if is_free(node, nn.BatchNorm2d) and norm.track_running_stats:
            conv, _ = source = args[node][0]
            if uses[source] == 1 and is_free(conv, nn.Conv2d):
                layers[node] = made((conv, node), fuse_conv_bn_eval, layers.pop(conv), norm)
                args[node] = args[conv]
    for node, layer in layers.items():
        is_product = is_free(node, nn.Conv2d) or is_free(node, nn.Linear)
        if precision in ("float16", "bfloat16") and is_product and layer.weight.dtype == torch.float32:
            layers[node] = made((node, precision), _rounded, layer, DTYPES[precision])
    siblings: dict[Any, list[str]] = {}
    for node in (node for node in layers if is_free(node, nn.Linear)):
        siblings.setdefault((args[node], layers[node].bias is None), []).append(node)
    for first, *others in siblings.values():
        if others:
            linears = [layers[node] for node in (first, *others)]
            layers[first] = made((first, *others, linears[0].weight.dtype), _Linears, linears)
        for index, node in enumerate(others, 1):
            layers[node], args[node] = _Same(), ((first, index),)
    return Graph(args), layers
