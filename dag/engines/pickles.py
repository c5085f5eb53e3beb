"""Loads layer files, which are whole modules that torch saved, without running any code that they name."""

from __future__ import annotations

import io
import re
import threading
from pathlib import Path

import torch
from torch import nn

from dag.bundle.reader import Bundle
from dag.layers import OpLayer
from shared.errors import BadBundle, one_line, shortage

_STOCK_NAMES = """
    AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d
    AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d
    AvgPool1d AvgPool2d AvgPool3d MaxPool1d MaxPool2d MaxPool3d
    Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d Linear Embedding
    BatchNorm1d BatchNorm2d BatchNorm3d GroupNorm LayerNorm LocalResponseNorm
    InstanceNorm1d InstanceNorm2d InstanceNorm3d
    CELU ELU GELU GLU Hardsigmoid Hardswish Hardtanh LeakyReLU LogSoftmax Mish PReLU ReLU ReLU6 SELU SiLU
    Sigmoid Softmax Softplus Softsign Tanh
    Dropout Dropout1d Dropout2d Dropout3d Identity Flatten Unflatten PixelShuffle PixelUnshuffle Upsample
    ConstantPad2d ReflectionPad2d ReplicationPad2d ZeroPad2d Sequential
"""
STOCK_LAYERS: tuple[type[nn.Module], ...] = tuple(getattr(nn, name) for name in _STOCK_NAMES.split())

_allowlist_lock = threading.Lock()


class ForeignClass(BadBundle):
    """A pickle that names something outside the allowlist."""


def bundle_layer(bundle: Bundle, file: str) -> nn.Module:
    data = bundle.read(file)
    try:
        return load_layer(data, bundle.folder / file)
    except BadBundle as error:
        raise BadBundle(f"{str(error).rstrip('.')}. Make the bundle again with cutline prepare.") from error


def load_layer(data: bytes, path: Path) -> nn.Module:
    """Loads the module in `data` onto the CPU. `path` names the file in errors."""
    try:
        # torch's allowlist is process-wide, so it is widened for this load only.
        with _allowlist_lock:
            before = torch.serialization.get_safe_globals()
            torch.serialization.add_safe_globals([*STOCK_LAYERS, OpLayer, set])
            try:
                layer = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            finally:
                torch.serialization.clear_safe_globals()
                torch.serialization.add_safe_globals(before)
    except Exception as error:  # a damaged pickle can fail in any way
        if named := re.search(r"GLOBAL ([\w.<>]+)", str(error)):
            raise ForeignClass(f"{path} names {named[1]}, which is not an allowed layer class.") from None
        raise shortage(error) or BadBundle(f"{path} is not a readable layer: {one_line(error)}") from error
    if not isinstance(layer, nn.Module):
        raise BadBundle(f"{path} holds a {type(layer).__name__}, not a layer.")
    try:
        for module in layer.modules():
            if isinstance(module, OpLayer):
                module.check()
        return layer.eval().requires_grad_(False)
    except Exception as error:  # an allowed class can still be given any state
        raise BadBundle(f"{path} is refused: {one_line(error)}.") from error
