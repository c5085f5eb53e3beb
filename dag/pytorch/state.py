"""Finds what a model holds besides its code, puts that back as it was, and compares it between machines."""

from __future__ import annotations

import dataclasses
import math
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dag.graph.structure import tensors_in
from dag.pytorch import private

_MAX_DEPTH, _MAX_ITEMS = 3, 4096  # anything larger is a vocabulary or a dataset
_SKETCH_TOLERANCE = 1e-5  # a table that the model computes differs in its last bits between processors

Sketch = tuple[float, float]  # a tensor's norm, and its product with a fixed pattern


class Holder(NamedTuple):
    """A named place where a model keeps values: an object's attributes, or a container."""

    name: str
    items: Any  # a mapping, list, set or deque
    is_object: bool  # it is the attributes of a module or of a configuration

    def entries(self) -> list[tuple[Any, Any]]:
        return list(self.items.items() if isinstance(self.items, Mapping) else enumerate(self.items))


def configuration(value: Any) -> Mapping[str, Any] | None:
    """Returns the attributes of a value that looks like a configuration, and otherwise None."""
    named = isinstance(value, Namespace | SimpleNamespace) or "Config" in type(value).__name__
    is_one = (named or dataclasses.is_dataclass(value)) and not callable(value)
    return getattr(value, "__dict__", None) if is_one else None


def holders(
    model: nn.Module,
    attributes: Callable[[Any], Mapping[str, Any] | None] = configuration,
    others: Iterable[Holder] = (),
) -> Iterator[Holder]:
    """Yields each module's attributes, and the containers and objects among them. `attributes` opens an object."""
    seen: dict[int, Any] = {}

    def within(holder: Holder, depth: int) -> Iterator[Holder]:
        if id(holder.items) in seen or len(holder.items) > _MAX_ITEMS:
            return
        seen[id(holder.items)] = holder.items
        yield holder
        for key, value in holder.entries() if depth < _MAX_DEPTH else ():
            name = f"{holder.name}.{key}".lstrip(".")
            if (inner := attributes(value)) is not None:
                yield from within(Holder(name, inner, True), depth + 1)
            elif isinstance(value, dict | list | set | deque) and key not in private.MODULE_TABLES:
                yield from within(Holder(name, value, False), depth + 1)

    for path, module in model.named_modules():
        yield from within(Holder(path, vars(module), True), 0)
    for other in others:
        yield from within(other, 0)


def is_dense(value: Any) -> bool:
    """Whether the value is an ordinary tensor: not a subclass, and not sparse, quantised, nested or meta."""
    if type(value) not in (torch.Tensor, nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_meta or value.is_nested)


@contextmanager
def preserved_values(tensors: Iterable[Any]) -> Iterator[None]:
    """Undoes whatever the block writes to these tensors, without autograd seeing a write."""
    kept = [(one, one.data, one.data.clone()) for one in dict.fromkeys(filter(is_dense, tensors))]
    try:
        yield
    finally:
        for tensor, data, copy in kept:
            with torch.inference_mode(data.is_inference()):
                if not tensor.is_set_to(data) and tensor.numel():
                    tensor.data = data
                if not torch.equal(data, copy):
                    data.copy_(copy)


@contextmanager
def preserved(model: nn.Module, parameters: bool = True) -> Iterator[None]:
    """Undoes whatever the block does to the model's attributes, buffers and hooks, and optionally its parameters."""
    tables = [vars(module).get(name) for module in model.modules() for name in private.MODULE_TABLES]
    found = [holder.items for holder in holders(model)]
    found += [table for table in tables if isinstance(table, dict | set)]
    kept = [(items, dict(items) if isinstance(items, dict) else list(items)) for items in found]
    values = [value for _, copy in kept for value in (copy.values() if isinstance(copy, dict) else copy)]
    arrays = [(one, one.copy()) for one in values if isinstance(one, np.ndarray) and one.flags.writeable]
    try:
        with preserved_values(one for one in values if parameters or not isinstance(one, nn.Parameter)):
            yield
    finally:
        for array, before in arrays:
            array[...] = before
        for items, copy in kept:
            if list(map(id, contents(items))) != list(map(id, contents(copy))):
                items.clear()
                (items.update if isinstance(items, dict | set) else items.extend)(copy)


def contents(items: Any) -> list[Any]:
    return [*items, *items.values()] if isinstance(items, dict) else list(items)


def _tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.ScriptObject):
        value = private.unpacked(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.astype(float))
    if isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _tensors(f"{name}.{index}", item)
    elif is_dense(value) or (isinstance(value, torch.Tensor) and value.is_quantized):
        yield name, value


class TensorsRead(torch.overrides.TorchFunctionMode):
    """Notes each tensor that the code inside it uses."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tensors_in((args, kwargs))))
        return func(*args, **(kwargs or {}))


def other_state(model: nn.Module, read: TensorsRead | None = None) -> dict[str, Sketch]:
    """Sketches each tensor that is neither a parameter nor a buffer, such as a quantised layer's packed weights.

    The keys are names and shapes. With `read`, tensors that it did not see in use are left out, such as an old loss.
    """
    sketches = {}
    for holder in holders(model):
        for key, value in holder.entries():
            unread = read and (ids := set(map(id, tensors_in(value)))) and ids.isdisjoint(read.ids)
            if unread or isinstance(value, list):  # which is a holder itself
                continue
            for name, tensor in _tensors(f"{holder.name}.{key}".lstrip("."), value):
                plain = (tensor.dequantize() if tensor.is_quantized else tensor.detach()).cpu()
                flat = (plain.real + 2 * plain.imag if plain.is_complex() else plain).double().flatten()
                flat = flat.nan_to_num(1).asinh()  # or a mask's values would drown the others
                pattern = torch.arange(1, len(flat) + 1, dtype=torch.float64).square().sin()
                sketches[f"{name} {list(tensor.shape)}"] = flat.norm().item(), (flat @ pattern).item()
    return sketches


def first_difference(ours: Mapping[str, Sketch], theirs: Mapping[str, Sketch]) -> str | None:
    """Returns the name of the first tensor that differs. One that only one side has at that size is taken for a cache."""
    for name, (norm, product) in ours.items():
        pairs = zip((norm, product), theirs.get(name, ()), strict=False)
        if not all(math.isclose(a, b, abs_tol=_SKETCH_TOLERANCE * norm) for a, b in pairs):
            return name.rpartition(" [")[0]
    return None
