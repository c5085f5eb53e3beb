"""Reads one of pytorchtool's `.pkl` files, which is a whole module that a much older torch may have pickled."""

from __future__ import annotations

import inspect
import warnings
from pathlib import Path

import torch
from torch import nn

from cutline.models.legacy_format import as_zip
from dag.engines.pickles import STOCK_LAYERS, ForeignClass, load_layer
from shared.errors import BadBundle, BadInput, one_line


def read_layer(path: Path, trust_code: bool) -> nn.Module:
    """Returns the layer on the CPU and in eval mode. It never works in place, since others may read its input."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # old files warn that each class's source has changed
        layer = _load_trusted(path) if trust_code else _load_restricted(path)
    for module in layer.modules():
        vars(module).pop("_backend", None)
        if getattr(module, "inplace", False):
            vars(module)["inplace"] = False
        if type(module) in STOCK_LAYERS:  # settings that torch has added since, such as GELU's `approximate`
            for name, parameter in inspect.signature(type(module)).parameters.items():
                is_setting = name in getattr(module, "__constants__", ())
                if is_setting and not hasattr(module, name) and parameter.default is not parameter.empty:
                    setattr(module, name, parameter.default)
    return layer.eval().requires_grad_(False)


def _load_trusted(path: Path) -> nn.Module:
    try:
        layer = torch.load(path, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise BadInput(
            f"{path} needs a class that cannot be imported ({one_line(error)}). Put its module "
            f"in the working directory or in {path.parent}; a script's class must move to a module first."
        ) from error
    except Exception as error:  # a damaged pickle can fail in any way
        raise BadInput(f"{path} is not a readable layer ({one_line(error)}). Save it again.") from error
    if not isinstance(layer, nn.Module):
        raise BadInput(f"{path} holds a {type(layer).__name__}, not a layer. Save the whole module in it.")
    return layer


def _load_restricted(path: Path) -> nn.Module:
    try:
        with path.open("rb") as file:
            return load_layer(as_zip(file).read(), path)
    except (OSError, ValueError) as error:
        raise BadInput(f"{path} is not a file from torch.save ({one_line(error)}). Save it again.") from error
    except BadBundle as error:
        if isinstance(error, ForeignClass):
            advice = "Loading it runs code, so add --trust-code if you trust these files"
        else:
            advice = "Save the whole module again with torch.save"
        raise BadInput(f"{str(error).rstrip('.')}. {advice}.") from error
