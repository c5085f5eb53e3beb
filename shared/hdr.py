"""Turning the colours of an HDR or wide-gamut video into those of an ordinary photo, which models are trained on."""

from __future__ import annotations

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

HDR_TRANSFERS = _PQ, _HLG = 16, 18  # FFmpeg's numbers for the transfer curves
_BT2020, _DISPLAY_P3 = 9, 12  # and for the primaries
_TO_BT709 = {
    _BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    _DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]],
}
_GAMMA = 2.4  # of an ordinary screen (BT.1886)
_WHITE_NITS = 203  # a white sheet in an HDR picture (BT.2408)
_WHITE, _KNEE = 0.9, 0.6  # that white's share of the full light; highlights are compressed from the knee up
_STEPS = 52  # of the table along each colour, which puts them 5 levels apart


def in_standard_colours(image: Image.Image, transfer: int, primaries: int) -> Image.Image:
    """The picture with BT.709's colours and range of light. An ordinary one is returned as it is."""
    if transfer in HDR_TRANSFERS:
        return image.filter(_table(transfer, _BT2020 if primaries == 2 else primaries))  # 2 is unspecified
    return image.filter(_table(1, primaries)) if primaries in _TO_BT709 else image


@cache
def _table(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    blue, green, red = np.mgrid[:_STEPS, :_STEPS, :_STEPS] / (_STEPS - 1)
    signal = np.stack([red, green, blue], -1)
    is_hdr = transfer in HDR_TRANSFERS
    light = _nits(signal, transfer) * (_WHITE / _WHITE_NITS) if is_hdr else signal**_GAMMA
    light = np.maximum(light @ np.transpose(_TO_BT709.get(primaries, np.eye(3))), 0)
    if is_hdr:
        highlights = _KNEE + (1 - _KNEE) * np.tanh((light - _KNEE) / (1 - _KNEE))
        light = np.where(light > _KNEE, highlights, light)
    # Whole levels, since x86 and Arm would round a fraction differently.
    levels = np.rint(255 * np.minimum(light, 1) ** (1 / _GAMMA))
    return ImageFilter.Color3DLUT(_STEPS, (levels / 255).astype(np.float32))


def _nits(signal: np.ndarray, transfer: int) -> np.ndarray:
    """The light that a screen of 1,000 nits gives for a signal, by the formulas of BT.2100."""
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        return 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    # The screen's gamma is applied to each channel, as FFmpeg's zscale does.
    return 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
