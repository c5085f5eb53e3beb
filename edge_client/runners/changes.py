"""Notices that the user has changed their model since `connect`, cheaply enough to look before every call."""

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
from dag.pytorch.hooks import hooks_in, tables_of
from dag.pytorch.modules import is_plain
from dag.pytorch.state import Holder, contents, is_dense
from edge_client.runners.checksums import checksum
from edge_client.runners.dependencies import within_reach

# Python adds the last two.
_BOOKKEEPING = private.MODULE_TABLES | {"training", "__slotnames__", "__annotations__"}


class Setting(NamedTuple):
    """The value of one attribute, or everything in one container."""

    held: list[Any]
    values: list[Any]  # what is compared of each: a tensor's checksum, a container's type, or the value


Settings = dict[str, Setting]


def _own_keys(holder: Holder) -> dict[str, Any]:
    """Maps the full name of each of an object's attributes to its key, leaving out torch's and Python's own."""
    keys = (key for key in list(holder.items) if key not in _BOOKKEEPING)
    return {f"{holder.name}.{key}".lstrip("."): key for key in keys}


def _setting(values: Iterable[Any]) -> Setting:
    def comparable(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            return checksum([value])
        if isinstance(value, tuple):
            return list(map(comparable, value))
        return type(value) if isinstance(value, nn.Module | dict | list | set) else value

    return Setting(held := list(values), list(map(comparable, held)))


def settings_now(model: nn.Module) -> Settings:
    """Returns everything but the weights that the model's answer may depend on, by name."""
    found = {name: _setting(hooks_in(tables)) for name, tables in tables_of(model).items()}
    for path, module in model.named_modules():
        found[f"the class of {path or 'the model'}"] = _setting([type(module)])
    for holder in within_reach(model):
        if holder.is_object:
            found |= {name: _setting([holder.items.get(key)]) for name, key in _own_keys(holder).items()}
        else:
            found[holder.name] = _setting(contents(holder.items))
    return found


def differing(old: Settings, new: Settings, or_rewritten: bool = False) -> list[str]:
    """Returns the names of the settings that differ. With `or_rewritten`, an equal but new object differs too."""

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
    """Whether the dotted name is one of `others`, or lies below one of them."""
    return name in others or ("." in name and is_within(name.rpartition(".")[0], others))


def caches(old: Settings, new: Settings, read: Collection[int]) -> set[str]:
    """Returns the settings that look like a table that the model has grown, or like the length kept beside one.

    `read` has the ids of the tensors that the example now uses. A new tensor among them is no cache, since
    the example ran without it before.
    """

    def sizes(settings: Settings, name: str) -> int:
        held = settings[name].held if name in settings else []
        return sum(one.numel() for one in tensors_in(held) if one.numel() > 1)

    def is_needed(name: str) -> bool:
        return not sizes(old, name) and any(id(one) in read for one in tensors_in(new[name].held))

    grown = {name for name in new if sizes(new, name) > sizes(old, name) and not is_needed(name)}
    owners = {name.rpartition(".")[0] for name in grown}
    lengths = (name for name, setting in new.items() if list(map(type, setting.held)) == [int])
    return grown | {name for name in lengths if name.rpartition(".")[0] in owners}


class Watch:
    """A snapshot of which objects the model holds. It skips the `ignored` settings, which the model writes itself."""

    def __init__(self, model: nn.Module, ignored: Collection[str]) -> None:
        modules = list(model.modules())
        owned = private.own_parameters, private.own_buffers, private.own_modules
        self._tables = [table.values() for module in modules for own in owned if (table := own(module))]
        self._readers: list[Callable[[], Any]] = [
            partial(map, type, modules),
            partial(hooks_in, list(chain(*tables_of(model).values()))),
        ]
        self._objects = []
        for holder in within_reach(model):
            if holder.is_object:
                self._objects.append(holder.items)
                if keys := [key for name, key in _own_keys(holder).items() if not is_within(name, ignored)]:
                    self._readers.append(partial(itemgetter(keys[0], *keys), holder.items))
            elif not is_within(holder.name, ignored):
                self._readers.append(partial(contents, holder.items))
        self._held, self._parts = self._read(), list(chain(*self._tables))
        self._sizes = list(map(len, self._objects))
        self._weights, self._others = _Tensors(self._parts), _Tensors(self._held)
        self._checksum = checksum(self._others.values)

    def _read(self) -> list[Any]:
        return list(chain.from_iterable([read() for read in self._readers]))

    def weights_changed(self) -> bool:
        """Whether a weight was written, or a weight or module replaced. `Weights` finds writes that torch misses."""
        return not _pairwise(is_, list(chain(*self._tables)), self._parts) or self._weights.written()

    def settings_changed(self) -> bool:
        try:
            same = list(map(len, self._objects)) == self._sizes and _pairwise(is_, self._read(), self._held)
        except KeyError:
            return True
        return not same or self._others.written() or checksum(self._others.values) != self._checksum


def _pairwise(same: Callable[[Any, Any], bool], first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


class _Tensors:
    def __init__(self, values: list[Any]) -> None:
        values = values + [item for value in values if isinstance(value, tuple) for item in value]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self._dense = list(filter(is_dense, tensors))
        self._counted = [one for one in tensors if not one.is_inference()]
        # Holding the storages keeps a new tensor from getting an old one's address.
        self._storages = [tensor.untyped_storage() for tensor in self._dense]
        self.values = [value for value in values if isinstance(value, torch.Tensor | np.ndarray)]
        self._places = self._read_places()

    def _read_places(self) -> list[int]:
        return [*map(private.write_count, self._counted), *map(torch.Tensor.data_ptr, self._dense)]

    def written(self) -> bool:
        return self._read_places() != self._places
