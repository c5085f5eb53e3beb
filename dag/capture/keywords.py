"""Finds the keywords that a call may add or leave out without changing the answer, and the longest text."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from dag.bundle.manifest import Neutral, Signature
from dag.capture import probes
from dag.capture.example import Case, Example
from dag.graph.sizes import holds
from dag.graph.structure import flatten, unflatten
from dag.pytorch.compare import difference
from shared.errors import BadInput

# An example cannot show that an unknown flag changes no other input's answer. So beyond the declared defaults, only
# these conventions of Hugging Face are tried: flags that shape the result, and tensors with a usual value.
_FLAGS = {"return_dict": True, "output_attentions": False, "output_hidden_states": False, "use_cache": False}
_TENSORS = {"attention_mask": 1, "pixel_mask": 1, "token_type_ids": 0}
_MAX_TRIED_TOKENS = 2048
_STRICT = 0.05  # of the usual tolerance


def _try_call(example: Example, named: Mapping[str, Any]) -> Case | None:
    """Runs the model with these arguments in place of the example's, and returns None if it refuses them."""
    signature, count = example.signature, example.signature.by_position
    by_name = [name for name in named if name not in signature.arguments["keys"][:count]]
    if len(named) - len(by_name) < count:  # one that the example passed by position is left out
        count, by_name = 0, list(named)
    changed = Example(example.model, list(named.values())[:count], {name: named[name] for name in by_name})
    changed.signature.autocast, changed.signature.outputs = signature.autocast, signature.outputs
    return changed.try_run(changed.leaves)


def _gives(example: Example, expected: Case, named: Mapping[str, Any]) -> bool:
    got = _try_call(example, named)
    return got is not None and not difference(expected.answer, got.answer, _STRICT)


def _without(named: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in named.items() if key != name}


def find_harmless_keywords(signature: Signature, example: Example, case: Case) -> None:
    """Fills in the signature's `defaults` and `neutrals`. `case` has the example's answer."""
    parameters = inspect.signature(example.model.forward).parameters
    named, first = unflatten(signature.arguments, case.leaves), case.leaves[0]
    for name, parameter in parameters.items():
        with suppress(BadInput):
            if parameter.default is not parameter.empty:
                leaves, structure = flatten(parameter.default)
                signature.defaults |= {} if leaves else {name: [structure]}
    if not hasattr(example.model, "config"):
        return
    takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    flags = {name: value for name, value in _FLAGS.items() if takes_any or name in parameters}
    given = [name for name in flags if name in named]
    usable = [name for name in flags if name not in given or _gives(example, case, _without(named, name))]
    for values in ({name: flags[name] for name in usable}, dict.fromkeys(usable)):
        all_at_once = values and _gives(example, case, named | values)
        for name, value in values.items():
            known = signature.defaults.setdefault(name, [])
            if value not in known and (all_at_once or _gives(example, case, named | {name: value})):
                known.append(value)
    # A tokenizer's tensors may reach a text model that has no use for them.
    is_text = takes_any and not first.is_floating_point()
    for name in _TENSORS:
        is_taken = name in parameters or (is_text and name != "pixel_mask")
        if is_taken and name != signature.names[0] and named.get(signature.names[0]) is first:
            _find_neutral(signature, example, named, name)


def _find_neutral(signature: Signature, example: Example, named: dict[str, Any], name: str) -> None:
    first = named[signature.names[0]].clone()
    if not first.is_floating_point() and first.ndim == 2:  # a model may make its mask from the padding
        pad = getattr(example.model.config, "pad_token_id", None)
        first[:, -1] = pad if isinstance(pad, int) else 0
    call = _without(named, name) | {signature.names[0]: first}
    every = list(range(first.ndim))
    axes = every if first.ndim <= 2 else [0, *every[2:]]  # a picture's or a spectrum's mask has no channels
    prepared = named.get(name)
    shape, dtype = [first.shape[axis] for axis in axes], getattr(prepared, "dtype", torch.int64)
    if isinstance(prepared, torch.Tensor) and (list(prepared.shape) != shape or dtype == torch.bfloat16):
        return
    expected, usual = _try_call(example, call), torch.full(shape, _TENSORS[name]).to(dtype)
    if expected and _gives(example, expected, call | {name: usual}):
        half = usual.clone()
        half[..., shape[-1] // 2 :] = 1 - _TENSORS[name]
        ignored = all(_gives(example, expected, call | {name: mask}) for mask in (half, half.flip(-1)))
        signature.neutrals[name] = Neutral(value=None if ignored else _TENSORS[name], axes=axes)
        signature.defaults.setdefault(name, [None])


def limit_text_length(signature: Signature, example: Example) -> None:
    """Adds a guard for the longest text that the model's table of positions allows, which a trace does not show."""
    most = getattr(getattr(example.model, "config", None), "max_position_embeddings", None)
    leaves, first = example.leaves, example.leaves[0]
    if not isinstance(most, int) or most > _MAX_TRIED_TOKENS or first.is_floating_point() or first.ndim != 2:
        return

    def takes(length: int) -> bool:
        shapes = [[1, length] if leaf.shape == first.shape else leaf.shape for leaf in leaves]
        return example.try_run(probes.resized(leaves, shapes)) is not None

    # RoBERTa's first two positions are reserved.
    if not takes(most + 1) and (longest := next(filter(takes, (most, most - 2)), None)):
        longer = [[len(leaf), longest + 1] if leaf.shape == first.shape else leaf.shape for leaf in leaves]
        if all(holds(guard, longer) for guard in signature.guards):
            signature.guards.append(["<=", ["dim", 0, 1], longest])
