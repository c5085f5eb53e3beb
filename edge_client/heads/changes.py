"""Noticing that the user has changed their model since `connect`, cheaply enough to look before every call."""

from __future__ import annotations

import ctypes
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


def _sample(values: Any) -> np.ndarray:
    """A view of some of the bytes of an array or a CPU tensor, which shows a write through `.data`.

    A tensor's is valid only while its address stays. `numpy()` would be safe, but stops it from ever being resized.
    """
    if isinstance(values, np.ndarray):
        flat = values.ravel("K")
    elif is_dense(values) and values.is_cpu and values.numel() and values.data_ptr():
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True)
        )
        memory = (ctypes.c_char * (span * values.element_size())).from_address(values.data_ptr())
        flat = np.frombuffer(memory, f"V{values.element_size()}")
    else:
        return np.empty(0)
    return flat if flat.nbytes <= _WHOLE_BYTES else flat[:: len(flat) // _SAMPLES | 1]


def _hooks(tables: list[dict[int, Any]]) -> list[Any]:
    return [hook for table in filter(None, tables) for hook in list(table.values()) if not is_watcher(hook)]


def _own_keys(holder: Holder) -> dict[str, Any]:
    """By name. Whether a module is in training mode makes no difference to Cutline."""
    keys = (key for key in list(holder.items) if key != "training" and key not in private.MODULE_TABLES)
    return {f"{holder.name}.{key}".lstrip("."): key for key in keys}


def _setting(values: Iterable[Any]) -> Setting:
    def comparable(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            return [str(value.shape), _sample(value).tobytes().hex()]
        if isinstance(value, tuple):
            return list(map(comparable, value))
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
        if isinstance(a, list) and isinstance(b, list):
            return _pairwise(same, a, b)
        return a is b or (is_plain([a, b]) and a == b)

    pairs = ((name, old.get(name, Setting([], [])), new.get(name, Setting([], []))) for name in old | new)
    return [
        name
        for name, a, b in pairs
        if not _pairwise(same, a.values, b.values) or (or_rewritten and not _pairwise(is_, a.held, b.held))
    ]


def is_within(name: str, others: Collection[str]) -> bool:
    return name in others or ("." in name and is_within(name.rpartition(".")[0], others))


def caches(old: Settings, new: Settings) -> set[str]:
    """The settings that look like a table that the model has grown, or like the length that it keeps beside one."""

    def sizes(settings: Settings, name: str) -> int:
        return (
            sum(one.numel() for one in tensors_in(settings[name].held) if one.numel() > 1)
            if name in settings
            else 0
        )

    grown = {name for name in new if sizes(new, name) > sizes(old, name)}
    owners = {name.rpartition(".")[0] for name in grown}
    lengths = (name for name, setting in new.items() if list(map(type, setting.held)) == [int])
    return grown | {name for name in lengths if name.rpartition(".")[0] in owners}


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
        values = values + [item for value in values if isinstance(value, tuple) for item in value]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self._dense, self._counted = (
            list(filter(is_dense, tensors)),
            [one for one in tensors if not one.is_inference()],
        )
        # So that no address is used again.
        self._storages = [tensor.untyped_storage() for tensor in self._dense]
        self._samples = [_sample(value) for value in values if isinstance(value, torch.Tensor | np.ndarray)]
        self._places, self._bytes = self._read_places(), self._read_bytes()

    def _read_places(self) -> list[int]:
        return [*map(private.write_count, self._counted), *map(torch.Tensor.data_ptr, self._dense)]

    def _read_bytes(self) -> list[bytes]:
        return list(map(np.ndarray.tobytes, self._samples))

    def written(self) -> bool:
        return self._read_places() != self._places or self._read_bytes() != self._bytes
