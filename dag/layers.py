"""Defines the layer that stores operator calls as data, for whatever is not a stock `torch.nn` module.

Stored bundles name `dag.layers.OpLayer`, so that path must always resolve.
"""

from __future__ import annotations

import importlib
import json
import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from dag.graph.sizes import Shapes, evaluate
from dag.pytorch import private

# Arithmetic on numbers that were read from a tensor, and picking one of an operator's results.
PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(operator.getitem, operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv),
        *(operator.mod, operator.neg, operator.pos, operator.and_, operator.or_, operator.eq, operator.ne),
        *(operator.lt, operator.le, operator.gt, operator.ge, math.floor, math.ceil, math.trunc),
        *(torch.sym_max, torch.sym_min, torch.sym_float, torch.sym_int, torch.sym_not),
    )
}
_NAMESPACES = ("aten", "prims", "torchvision")
_OUTSIDE_WORLD = ("from_file", "save", "load", "print", "_print", "warn", "manual_seed", "seed", "backward")
# A view holds only for the strides of the trace. These give the same values for any.
_ANY_STRIDES = {"aten.view_as.default": "aten.reshape_as.default"}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)

Argument = Callable[[list[Any], Shapes, torch.device], Any]


def find_operator(name: str) -> Callable[..., Any]:
    """Returns the operator of this name. Raises ValueError for one that writes to its arguments or touches files."""
    if name in PYTHON_OPERATORS:
        return PYTHON_OPERATORS[name]
    namespace, packet, overload = name.split(".")
    if namespace not in _NAMESPACES or packet in _OUTSIDE_WORLD:
        raise ValueError(f"the operator {name} is not allowed in a layer")
    if namespace == "torchvision":
        importlib.import_module("torchvision")
    found = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if not private.is_operator(found) or private.schema_of(found).is_mutable:
        raise ValueError(f"the operator {name} is not allowed in a layer")
    return found


def _argument(node: Any, read: set[int]) -> Argument:
    """Returns a function that gives a stored argument's value, and adds the slots that it needs to `read`."""
    if isinstance(node, list):
        items = [_argument(item, read) for item in node]
        return lambda *scope: [item(*scope) for item in items]
    if not isinstance(node, dict):
        return lambda *_: node
    ((kind, value),) = node.items()
    if kind == "slot":
        read.add(value)
        return lambda slots, *_: slots[value]
    if kind == "dim":
        read.add(value[0])
        return lambda slots, *_: slots[value[0]].shape[value[1]]
    if kind == "size":
        return lambda _, shapes, __: evaluate(value, shapes)
    if kind == "device":
        return lambda _, __, device: device
    constant = complex(*value) if kind == "complex" else getattr(torch, value)
    if not isinstance(constant, (complex, *_TORCH_CONSTANTS)):
        raise ValueError(f"torch.{value} is not a constant")
    return lambda *_: constant


@lru_cache(maxsize=16384)
def _compile(program: str) -> tuple[list[Any], list[int]]:
    """Returns each step's operator, its arguments and the slots that are freed after it, and the results' slots."""
    parsed = json.loads(program)
    steps: list[Any] = []
    last_use: dict[int, int] = {}
    for index, (name, args, kwargs) in enumerate(parsed["steps"]):
        read: set[int] = set()
        keywords = {key: _argument(arg, read) for key, arg in kwargs.items()}
        steps.append((find_operator(_ANY_STRIDES.get(name, name)), _argument(args, read), keywords, []))
        last_use.update(dict.fromkeys(read, index))
    for slot in last_use.keys() - parsed["results"]:
        steps[last_use[slot]][-1].append(slot)
    return steps, parsed["results"]


def knows_precision(layer: nn.Module) -> bool:
    """Whether the layer says if it may run at a lower precision. Those of Cutline 0.1 do not.

    It says so in `float32_inputs`: None if it may, and otherwise which of its inputs are float32.
    """
    return hasattr(layer, "float32_inputs")


class OpLayer(nn.Module):
    """Runs `program`, a JSON list of operator calls, over numbered slots.

    The slots are the layer's inputs, then its weights, then each step's result. A layer that needs a size
    which its own inputs do not show takes the shapes of the model's inputs as `shapes`.
    """

    anchor: torch.Tensor

    def __init__(self, program: str, weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.program = program
        # Follows .to(), so new tensors land on the right device.
        self.register_buffer("anchor", torch.empty(0))
        for index, weight in enumerate(weights):
            self.register_buffer(f"weight{index}", weight)

    def check(self) -> None:
        """Raises ValueError if the program uses an operator that is missing here or is not allowed."""
        try:
            _compile(self.program)
        except (AttributeError, LookupError, TypeError, ImportError, RuntimeError) as error:
            raise ValueError(f"its program cannot run here ({error})") from error

    def forward(self, *inputs: Any, shapes: Shapes = ()) -> Any:
        steps, results = _compile(self.program)
        slots = [*inputs, *list(private.own_buffers(self).values())[1:]]
        scope = (slots, shapes, self.anchor.device)
        for function, args, kwargs, freed in steps:
            slots.append(function(*args(*scope), **{key: arg(*scope) for key, arg in kwargs.items()}))
            for slot in freed:
                slots[slot] = None
        return slots[results[0]] if len(results) == 1 else tuple(slots[slot] for slot in results)

    def extra_repr(self) -> str:
        return ", ".join(step[0] for step in json.loads(self.program)["steps"])
