"""What a model's answer may depend on: its attributes and classes, and the objects and globals of the user's code."""

from __future__ import annotations

import dis
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from dag.pytorch.state import Holder, configuration, holders

_INSTALLED = tuple(sysconfig.get_path(place) for place in ("stdlib", "purelib", "platlib"))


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


@cache
def _is_own(module: str) -> bool:
    """A library's objects, such as loggers, change all the time and say nothing of the answer."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    built_in = module in sys.builtin_module_names
    return not (built_in or file.startswith(_INSTALLED) or "-packages" in file)


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_read(inner)


def _attributes(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, FunctionType):
        own = _is_own(value.__module__)
        return _Names(value.__globals__, _globals_read(value.__code__)) if own else None
    if isinstance(value, ModuleType):
        names = (name for name in vars(value) if not name.startswith("__"))
        return _Names(vars(value), names) if _is_own(value.__name__) else None
    kind = value if isinstance(value, type) else type(value)
    if _is_own(kind.__module__) and not isinstance(value, nn.Module | dict | list | set):
        return getattr(value, "__dict__", None)
    return configuration(value)


def within_reach(model: nn.Module) -> Iterator[Holder]:
    kinds = dict.fromkeys(kind for module in model.modules() for kind in type(module).__mro__)
    roots = [
        Holder(
            f"{kind.__module__}.{kind.__name__}", _attributes(kind) or _Names(vars(kind), ["forward"]), True
        )
        for kind in kinds
    ]
    return holders(model, _attributes, roots)
