"""Finds the keywords that a call may add or leave out without changing the answer, and the longest text."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from dag.bundle.manifest import Neutral, Signature
from dag.capture import probes
from dag.capture.probes import Leaves
from dag.graph.sizes import holds
from dag.graph.structure import flatten, unflatten
from dag.pytorch.calls import sign
from dag.pytorch.compare import difference
from shared.errors import BadInput

# An example cannot show that an unknown flag changes no other input's answer. So beyond the declared defaults, only
# these conventions of Hugging Face are tried: flags that shape the result, and tensors with a usual value.
_FLAGS = {"return_dict": True, "output_attentions": False, "output_hidden_states": False, "use_cache": False}
_TENSORS = {"attention_mask": 1, "pixel_mask": 1, "token_type_ids": 0}
_MAX_TRIED_TOKENS = 2048
_STRICT = 0.05  # of the usual tolerance


class _Model:
    def __init__(self, model: nn.Module, signature: Signature) -> None:
        self._model, self._signature = model, signature

    def answer(self, named: Mapping[str, Any]) -> tuple[Any] | None:
        count = self._signature.by_position
        by_name = [name for name in named if name not in self._signature.arguments["keys"][:count]]
        if len(named) - len(by_name) < count:  # one that the example passed by position is left out
            count, by_name = 0, list(named)
        args, kwargs = list(named.values())[:count], {name: named[name] for name in by_name}
        changed, leaves = sign(self._model, args, kwargs)
        changed.autocast, changed.outputs = self._signature.autocast, self._signature.outputs
        return probes.try_model(self._model, changed, leaves)

    def gives(self, expected: tuple[Any] | None, named: Mapping[str, Any]) -> bool:
        got = expected and self.answer(named)
        return bool(got) and not difference(expected, got, _STRICT)


def _without(named: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in named.items() if key != name}


def find_harmless_keywords(model: nn.Module, signature: Signature, example: Leaves, answer: Any) -> None:
    """Fills in the signature's `defaults` and `neutrals`. `answer` is the model's result for the example."""
    parameters, trial = inspect.signature(model.forward).parameters, _Model(model, signature)
    named = unflatten(signature.arguments, example)
    for name, parameter in parameters.items():
        with suppress(BadInput):
            if parameter.default is not parameter.empty:
                leaves, structure = flatten(parameter.default)
                signature.defaults |= {} if leaves else {name: [structure]}
    if not hasattr(model, "config"):
        return
    takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    flags = {name: value for name, value in _FLAGS.items() if takes_any or name in parameters}
    given = [name for name in flags if name in named]
    usable = [name for name in flags if name not in given or trial.gives((answer,), _without(named, name))]
    for values in ({name: flags[name] for name in usable}, dict.fromkeys(usable)):
        all_at_once = values and trial.gives((answer,), named | values)
        for name, value in values.items():
            known = signature.defaults.setdefault(name, [])
            if value not in known and (all_at_once or trial.gives((answer,), named | {name: value})):
                known.append(value)
    # A tokenizer's tensors may reach a text model that has no use for them.
    is_text = takes_any and not example[0].is_floating_point()
    for name in _TENSORS:
        is_taken = name in parameters or (is_text and name != "pixel_mask")
        if is_taken and name != signature.names[0] and named.get(signature.names[0]) is example[0]:
            _find_neutral(trial, signature, named, name, getattr(model.config, "pad_token_id", None))


def _find_neutral(
    trial: _Model, signature: Signature, named: dict[str, Any], name: str, pad: int | None
) -> None:
    first = named[signature.names[0]].clone()
    if not first.is_floating_point() and first.ndim == 2:  # a model may make its mask from the padding
        first[:, -1] = pad if isinstance(pad, int) else 0
    call = _without(named, name) | {signature.names[0]: first}
    every = list(range(first.ndim))
    axes = every if first.ndim <= 2 else [0, *every[2:]]  # a picture's or a spectrum's mask has no channels
    prepared = named.get(name)
    shape, dtype = [first.shape[axis] for axis in axes], getattr(prepared, "dtype", torch.int64)
    if isinstance(prepared, torch.Tensor) and (list(prepared.shape) != shape or dtype == torch.bfloat16):
        return
    expected, usual = trial.answer(call), torch.full(shape, _TENSORS[name]).to(dtype)
    if trial.gives(expected, call | {name: usual}):
        half = usual.clone()
        half[..., shape[-1] // 2 :] = 1 - _TENSORS[name]
        ignored = all(trial.gives(expected, call | {name: mask}) for mask in (half, half.flip(-1)))
        signature.neutrals[name] = Neutral(value=None if ignored else _TENSORS[name], axes=axes)
        signature.defaults.setdefault(name, [None])


def limit_text_length(model: nn.Module, signature: Signature, example: Leaves) -> None:
    """Adds a guard for the longest text that the model's table of positions allows, which a trace does not show."""
    most, first = getattr(getattr(model, "config", None), "max_position_embeddings", None), example[0]
    if not isinstance(most, int) or most > _MAX_TRIED_TOKENS or first.is_floating_point() or first.ndim != 2:
        return

    def takes(length: int) -> bool:
        shapes = [[1, length] if leaf.shape == first.shape else leaf.shape for leaf in example]
        return probes.try_model(model, signature, probes.resized(example, shapes)) is not None

    # RoBERTa's first two positions are reserved.
    if not takes(most + 1) and (longest := next(filter(takes, (most, most - 2)), None)):
        longer = [[len(leaf), longest + 1] if leaf.shape == first.shape else leaf.shape for leaf in example]
        if all(holds(guard, longer) for guard in signature.guards):
            signature.guards.append(["<=", ["dim", 0, 1], longest])
