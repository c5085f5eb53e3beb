"""Describes the forward hooks on a user's model, so that `prepare` and a device can compare theirs."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from dag.pytorch import private
from dag.pytorch.modules import is_plain, watching

HOOKS = "the hooks on"
GLOBAL_HOOKS = f"{HOOKS} every module"
Table = dict[int, Any]

# Cutline's own; those that compute a weight from others, which the weights' names show; and those that
# transformers leaves behind, which act only in a call that asks for hidden states.
_HARMLESS = (watching.__module__, "torch.nn.utils.", "transformers.utils.output_capturing")


class _Muted(NamedTuple):
    hook: Callable[..., Any]
    thread: int

    def __call__(self, *seen: Any) -> Any:
        return None if threading.get_ident() == self.thread else self.hook(*seen)


def tables_of(model: nn.Module) -> dict[str, list[Table]]:
    """Returns torch's tables of hooks, the global ones and each module's, under names that a message can show."""
    own = {f"{HOOKS} {path or 'the model'}": private.hook_tables(one) for path, one in model.named_modules()}
    return {GLOBAL_HOOKS: private.global_hook_tables(), **own}


def _entries(tables: list[Table]) -> Iterator[tuple[Table, int, Any]]:
    for table in filter(None, tables):
        for key, entry in list(table.items()):
            hook = entry.hook if isinstance(entry, _Muted) else entry
            if not str(getattr(hook, "__module__", "")).startswith(_HARMLESS):
                yield table, key, hook


def hooks_in(tables: list[Table]) -> list[Any]:
    """Returns the hooks in these tables that may change an answer."""
    return [hook for _, _, hook in _entries(tables)]


def _traits(hook: Any) -> list[Any]:
    """Returns a hook's name, and the names and constants in it. Its bytecode would differ between Pythons."""
    if isinstance(hook, partial):
        return [*_traits(hook.func), *filter(is_plain, [*hook.args, *hook.keywords.items()])]
    if code := getattr(hook, "__code__", None):
        constants = [one for one in code.co_consts if one not in (None, hook.__doc__)]
        cells = [cell.cell_contents for cell in hook.__closure__ or ()]
        return [code.co_name, code.co_names, *filter(is_plain, [*constants, *cells, hook.__defaults__])]
    return [type(hook).__name__, *filter(is_plain, getattr(hook, "__dict__", {}).items())]


def _digest(hook: Any) -> str:
    return hashlib.sha256(repr(_traits(hook)).encode()).hexdigest()[:16]


def hook_digests(model: nn.Module) -> dict[str, list[str]]:
    found = {name: hooks_in(tables) for name, tables in tables_of(model).items()}
    return {name: list(map(_digest, hooks)) for name, hooks in found.items() if hooks}


@contextmanager
def only_hooks(model: nn.Module, digests: Mapping[str, list[str]]) -> Iterator[None]:
    """Mutes, on this thread and within the block, each hook of the model that is not among `digests`."""
    muted = []
    for name, tables in tables_of(model).items():
        wanted = list(digests.get(name, ()))
        for table, key, hook in _entries(tables):
            if _digest(hook) in wanted:
                wanted.remove(_digest(hook))
            else:
                table[key] = _Muted(hook, threading.get_ident())
                muted.append((table, key, hook))
    try:
        yield
    finally:
        for table, key, hook in muted:
            if key in table:
                table[key] = hook
