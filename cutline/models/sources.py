"""Loads a model from its name on the command line."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import nn

from cutline.models import from_file, from_hf, from_timm, from_torchvision
from cutline.models.request import Request, Source
from shared.errors import BadOption, UnknownModel, suggest

_FAMILIES = {"torchvision": from_torchvision.load, "timm": from_timm.load, "hf": from_hf.load}


def load_model(spec: str, **loading: Any) -> Source:
    """Loads `torchvision:NAME`, `timm:NAME`, `hf:REPO` or `file.py:factory`, in eval mode.

    The keywords are the fields of `Loading`. Whatever is random is seeded, so a device and a server that load the
    same spec get the same model.
    """
    request = Request(spec=spec, **loading)
    if request.weights and request.random_weights:
        raise BadOption("--weights and --random-weights contradict each other. Give only one of them.")
    if request.num_classes is not None and request.num_classes < (not spec.startswith("timm:")):
        raise BadOption(
            f"--num-classes must be 1 or more, or 0 for the embedding of a timm model, not {request.num_classes}."
        )
    family, _, name = spec.partition(":")
    if family in _FAMILIES and name:
        load = _FAMILIES[family]
    elif spec.endswith(".py") or ".py:" in spec:
        load, name = from_file.load, spec
    else:
        hint = f" {suggest(family, _FAMILIES)}" if name else ""
        raise UnknownModel(
            f"{spec!r} is not of the form torchvision:NAME, timm:NAME, hf:REPO or file.py:factory.{hint}"
        )

    # Stdout carries the command's result, which may be JSON.
    with torch.random.fork_rng(devices=[]), redirect_stdout(sys.stderr):
        torch.default_generator.manual_seed(0)
        source = load(name, request)
        if request.random_weights:
            _balance(source.model)
            source.is_random = True
            source.notes.insert(0, "The weights are random: timings are real, but the answers mean nothing.")
    source.model.eval()
    return source


def _balance(model: nn.Module) -> None:
    """Sets an untrained model's weights so that its activations neither vanish nor explode in eval mode.

    Initialisers count on batch statistics, which eval mode does not use. Measuring them with a forward
    pass would give each kind of CPU slightly different weights.
    """
    for module in model.modules():
        if type(module).__name__ in ("BasicBlock", "Bottleneck"):
            last_norm = getattr(module, "bn3", getattr(module, "bn2", None))
            if last_norm is not None and getattr(last_norm, "weight", None) is not None:
                nn.init.constant_(last_norm.weight, 0.25)
        elif type(module) in (nn.Conv2d, nn.Conv3d):
            conv: Any = module
            nn.init.kaiming_normal_(conv.weight, nonlinearity="relu" if conv.groups == 1 else "linear")
        elif type(module) is nn.Linear and not module.weight.any():
            module.reset_parameters()
