"""Flattens nested arguments and results into tensors and a JSON description, and rebuilds them with their types.

A description is a JSON constant, or a map with one of the keys `leaf`, `dtype`, `device`, `float` or `kind`.
"""

from __future__ import annotations

import enum
import importlib
import math
import sys
import weakref
from collections import OrderedDict, namedtuple
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from shared.arrays import Tagged, dtype_name
from shared.errors import BadInput

Structure = Any
MAX_DEPTH = 16
_LEAVES = ("Tensor", "SymInt", "SymFloat", "SymBool")
_KINDS = {"ordered": OrderedDict, "dict": dict, "tuple": tuple, "list": list, "object": object}
# A description may come from the other end, so it can make this process import nothing but these.
# They need torch, so a process without it gets stand-ins.
_IMPORTABLE = ("transformers", "torchvision", "timm")
_seen_types: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def is_torch(value: Any, *classes: str) -> bool:
    """Whether the value is of one of torch's classes with these names. It never imports torch."""
    torch = sys.modules.get("torch")
    return torch is not None and any(isinstance(value, getattr(torch, name)) for name in classes)


def _constant(key: str, name: str) -> Any:
    """Rebuilds a float, a dtype or a device from its name. Without torch, a dtype or a device stays its name."""
    if key == "float":
        return float(name)
    if (torch := sys.modules.get("torch")) is None:
        return name
    if key == "device":
        return torch.device(name)
    return found if is_torch(found := vars(torch).get(name), key) else None


def flatten(value: Any, arrays: bool = False) -> tuple[list[Any], Structure]:
    """Returns a value's tensors and its description. NumPy arrays count as tensors with `arrays`, or are refused."""
    leaves: list[Any] = []
    return leaves, _describe(value, leaves, arrays, 0)


def _describe(value: Any, leaves: list[Any], arrays: bool, depth: int) -> Structure:
    if (arrays and isinstance(value, np.ndarray | Tagged)) or is_torch(value, *_LEAVES):
        if is_torch(value, "Tensor") and value.is_nested:
            raise BadInput("A nested tensor cannot pass into or out of a split model; pad it first.")
        leaves.append(value)
        return {"leaf": len(leaves) - 1}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if is_torch(value, "dtype"):
        return {"dtype": dtype_name(value)}
    if is_torch(value, "device"):
        return {"device": value.type}
    if isinstance(value, type):
        return {"kind": "class", "type": _register(value)}
    kind = next(kind for kind, base in _KINDS.items() if isinstance(value, base))
    opaque = kind == "object" and (
        callable(value) or isinstance(value, enum.Enum) or not hasattr(value, "__dict__")
    )
    if opaque or depth > MAX_DEPTH:
        what = f"A {type(value).__name__}" if opaque else f"Nesting over {MAX_DEPTH} deep"
        raise BadInput(
            f"{what} cannot pass into or out of a split model; use tensors, numbers and containers."
        )
    node: dict[str, Any] = {"kind": kind}
    if type(value) is not _KINDS[kind]:
        node["type"] = _register(type(value))
    if isinstance(value, dict):
        node["keys"] = [_describe(key, leaves, arrays, depth + 1) for key in value]
    if kind != "object":
        items = value.values() if isinstance(value, dict) else value
        node["items"] = [_describe(item, leaves, arrays, depth + 1) for item in items]
    if hasattr(value, "_fields"):
        node["fields"] = list(value._fields)
    if getattr(value, "__dict__", None):
        # A ModelOutput holds each entry twice, as an item and as an attribute.
        entries = dict(zip(value, node["items"], strict=True)) if isinstance(value, dict) else {}
        node["attributes"] = []
        for name, item in vars(value).items():
            is_entry = name in entries and value[name] is item
            described = entries[name] if is_entry else _describe(item, leaves, arrays, depth + 1)
            node["attributes"].append([name, described])
    return node


def _register(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    _seen_types[name] = cls
    return name


def unflatten(node: Structure, leaves: Sequence[Any]) -> Any:
    """Rebuilds a value from its description and its tensors. Objects are filled in without running a constructor."""
    if not isinstance(node, dict):
        return node
    if "kind" not in node:
        ((key, value),) = node.items()
        return leaves[value] if key == "leaf" else _constant(key, value)
    if node["kind"] == "class":
        return _find_type(node["type"])
    base: Any = _KINDS[node["kind"]]
    cls: Any = base
    if "type" in node:
        found = _find_type(node["type"])
        usable = found is not None and issubclass(found, base) and not hasattr(found, "__del__")
        cls = found if usable else _stand_in(node["type"], base, tuple(node.get("fields", ())))
    items = [unflatten(item, leaves) for item in node.get("items", ())]
    if base is tuple:
        is_torchs = cls.__module__.startswith("torch") and not hasattr(cls, "_make")  # such as `max` returns
        built = cls(items) if is_torchs else tuple.__new__(cls, items)
    else:
        built = object.__new__(cls) if base is object else cls.__new__(cls)
    if base is list:
        list.extend(built, items)
    elif issubclass(base, dict):
        for key, item in zip(node["keys"], items, strict=True):
            base.__setitem__(built, unflatten(key, leaves), item)
    for name, item in node.get("attributes", ()):
        is_entry = name in node.get("keys", ()) and node["items"][node["keys"].index(name)] == item
        vars(built)[name] = built[name] if is_entry else unflatten(item, leaves)
    return built


def _find_type(name: str) -> type | None:
    if name in _seen_types:
        return _seen_types[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    importable = sys.modules.get("torch") and module.partition(".")[0] in _IMPORTABLE
    if found is None and importable and "__main__" not in module:
        try:
            found = importlib.import_module(module)
        except ImportError:
            return None
    for part in path.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


@cache
def _stand_in(name: str, base: type, fields: tuple[str, ...]) -> type:
    """Makes a type of the same name and fields, for a device that lacks the model's code."""
    short = name.replace(":", ".").rpartition(".")[2]
    return namedtuple(short, fields) if fields else type(short, (base,), {})


def leaf_names(node: Structure, place: tuple[str, ...] = ()) -> dict[int, str]:
    """Names each leaf by its keys, fields and indices, joined by dots. A lone tensor is called `output`."""
    if not isinstance(node, dict):
        return {}
    if "leaf" in node:
        return {node["leaf"]: ".".join(place) or "output"}
    items = node.get("items", ())
    keys = node.get("keys") or node.get("fields") or range(len(items))
    names: dict[int, str] = {}
    for key, item in [*zip(keys, items, strict=True), *node.get("attributes", ())]:
        names = leaf_names(item, (*place, str(key))) | names
    return dict(sorted(names.items()))


def type_names(node: Any) -> set[str]:
    """Returns every class that a description, or a list of them, would instantiate."""
    if isinstance(node, list):
        return set().union(*map(type_names, node))
    if isinstance(node, dict):
        return type_names(list(node.values())) | ({str(node["type"])} if "type" in node else set())
    return set()


def tensors_in(value: Any, arrays: bool = False, depth: int = 0) -> Iterator[Any]:
    """Yields the tensors in nested tuples, lists and dicts, and skips everything else."""
    if is_torch(value, "Tensor") or (arrays and isinstance(value, np.ndarray)):
        yield value
    elif isinstance(value, tuple | list | dict) and depth < MAX_DEPTH:
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, arrays, depth + 1)
