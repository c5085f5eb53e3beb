"""Noticing that the user has changed their model since `connect`, cheaply enough to look before every call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from operator import is_, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dag.graph.structure import tensors_in
from dag.pytorch import private
from dag.pytorch.modules import is_plain, is_watcher
from dag.pytorch.state import Holder, contents, holders, is_dense

HOOKS = "the hooks on"
_WHOLE_BYTES, _SAMPLES = 4096, 64


class Setting(NamedTuple):
    """An attribute, or everything in a container."""

    held: list[Any]
    values: list[Any]  # the same, as they compare


Settings = dict[str, Setting]


def _sample(tensor: Any) -> np.ndarray:
    """A live view of some of a CPU tensor's bytes, which shows a write through `.data`."""
    if not (is_dense(tensor) and tensor.is_cpu and tensor.numel()) or tensor.is_conj() or tensor.is_neg():
        return np.empty(0)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided([span], [1]).view(torch.uint8).numpy().view(f"V{tensor.element_size()}")
    return flat if flat.nbytes <= _WHOLE_BYTES else flat[:: span // _SAMPLES | 1]


def _hooks(tables: list[dict[int, Any]]) -> list[Any]:
    return [hook for table in filter(None, tables) for hook in list(table.values()) if not is_watcher(hook)]


def _own_keys(holder: Holder) -> dict[str, Any]:
    """By name. Whether a module is in training mode makes no difference to Cutline."""
    keys = (key for key in list(holder.items) if key != "training" and key not in private.MODULE_TABLES)
    return {f"{holder.name}.{key}".lstrip("."): key for key in keys}


def _setting(values: Iterable[Any]) -> Setting:
    def comparable(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return ["tensor", list(value.shape), _sample(value).tobytes().hex()]
        return type(value) if isinstance(value, nn.Module | dict | list | set) else value

    return Setting(held := list(values), list(map(comparable, held)))


def settings_now(model: nn.Module) -> Settings:
    found = {f"{HOOKS} every module": _setting(_hooks(private.global_hook_tables()))}
    for path, module in model.named_modules():
        found[f"{HOOKS} {path or 'the model'}"] = _setting(_hooks(private.hook_tables(module)))
        found[f"the class of {path or 'the model'}"] = _setting([type(module)])
    for holder in holders(model):
        if holder.is_object:
            found |= {name: _setting([holder.items.get(key)]) for name, key in _own_keys(holder).items()}
        else:
            found[holder.name] = _setting(contents(holder.items))
    return found


def differing(old: Settings, new: Settings, or_rewritten: bool = False) -> list[str]:
    def same(a: Any, b: Any) -> bool:
        return a is b or (is_plain([a, b]) and a == b)

    pairs = ((name, old.get(name, Setting([], [])), new.get(name, Setting([], []))) for name in old | new)
    return [
        name
        for name, a, b in pairs
        if not _pairwise(same, a.values, b.values) or (or_rewritten and not _pairwise(is_, a.held, b.held))
    ]


def is_within(name: str, others: Collection[str]) -> bool:
    return name in others or ("." in name and is_within(name.rpartition(".")[0], others))


def with_tensors(settings: Settings) -> set[str]:
    """Those that hold a tensor, as a cache does."""
    return {name for name, setting in settings.items() if list(tensors_in(setting.held))}


class Watch:
    """The model at one moment, by the identity of what it holds. `ignored` settings are those that it writes itself."""

    def __init__(self, model: nn.Module, ignored: Collection[str]) -> None:
        modules = list(model.modules())
        owned = private.own_parameters, private.own_buffers, private.own_modules
        self._tables = [table.values() for module in modules for own in owned if (table := own(module))]
        self._hook_tables = [*private.global_hook_tables(), *chain(*map(private.hook_tables, modules))]
        self._readers: list[Callable[[], Any]] = [
            partial(map, type, modules),
            partial(_hooks, self._hook_tables),
        ]
        self._objects = []
        for holder in holders(model):
            if holder.is_object:
                self._objects.append(holder.items)
                if keys := [key for name, key in _own_keys(holder).items() if not is_within(name, ignored)]:
                    self._readers.append(partial(itemgetter(keys[0], *keys), holder.items))
            elif not is_within(holder.name, ignored):
                self._readers.append(partial(contents, holder.items))
        self._held, self._sizes, self._parts = (
            self._read(),
            list(map(len, self._objects)),
            list(chain(*self._tables)),
        )
        self._weights, self._others = _Tensors(self._parts), _Tensors(self._held)

    def _read(self) -> list[Any]:
        return list(chain.from_iterable([read() for read in self._readers]))

    def weights_changed(self) -> bool:
        """Or a module was replaced."""
        return not _pairwise(is_, list(chain(*self._tables)), self._parts) or self._weights.written()

    def settings_changed(self) -> bool:
        try:
            same = list(map(len, self._objects)) == self._sizes and _pairwise(is_, self._read(), self._held)
        except KeyError:
            return True
        return not same or self._others.written()


def _pairwise(same: Callable[[Any, Any], bool], first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


class _Tensors:
    def __init__(self, values: list[Any]) -> None:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self._dense, self._samples = list(filter(is_dense, tensors)), list(map(_sample, tensors))
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._seen = self._read()

    def _read(self) -> list[Any]:
        return [
            *map(private.write_count, self._counted),
            *map(torch.Tensor.data_ptr, self._dense),
            *map(np.ndarray.tobytes, self._samples),
        ]

    def written(self) -> bool:
        return self._read() != self._seen
