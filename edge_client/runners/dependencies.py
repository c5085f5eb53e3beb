"""Finds what a model's answer may depend on: its attributes and classes, and the globals of the user's code."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from dag.pytorch.modules import is_own_code
from dag.pytorch.state import Holder, configuration, holders


class _Names(Mapping[str, Any]):
    """A live view of some names of a namespace."""

    def __init__(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        self._namespace, self._names = namespace, list(names)

    def __getitem__(self, name: str) -> Any:
        return self._namespace.get(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_read(inner)


def _attributes(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, FunctionType):
        own = is_own_code(value.__module__)
        return _Names(value.__globals__, _globals_read(value.__code__)) if own else None
    if isinstance(value, ModuleType):
        names = (name for name in vars(value) if not name.startswith("__"))
        return _Names(vars(value), names) if is_own_code(value.__name__) else None
    kind = value if isinstance(value, type) else type(value)
    if is_own_code(kind.__module__) and not isinstance(value, nn.Module | dict | list | set):
        return getattr(value, "__dict__", None)
    return configuration(value)


def within_reach(model: nn.Module) -> Iterator[Holder]:
    """Yields the model's holders, and those of its classes and of the user's code that they refer to."""
    roots = []
    for kind in dict.fromkeys(kind for module in model.modules() for kind in type(module).__mro__):
        attributes = _attributes(kind) or _Names(vars(kind), ["forward"])
        roots.append(Holder(f"{kind.__module__}.{kind.__name__}", attributes, True))
    return holders(model, _attributes, roots)
