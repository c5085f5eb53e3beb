"""Judging a large tensor from a sample of its elements."""

from __future__ import annotations

from typing import Any

import torch

from dag.bundle.manifest import ValueInfo
from shared import codecs

_PACKED_SAMPLE = 2**18


def sample_of(tensor: torch.Tensor, count: int = 512) -> torch.Tensor:
    """Evenly spread elements: enough to tell two tensors apart without keeping them."""
    flat = tensor.detach().to_dense().reshape(-1)
    return flat[:: len(flat) // count | 1].clone()


def measure(info: ValueInfo, value: Any) -> None:
    """Record the value's size, raw and under each lossless codec."""
    if not isinstance(value, torch.Tensor):
        return
    info.size_bytes = value.numel() * value.element_size()
    sample = sample_of(value, _PACKED_SAMPLE)
    packed = codecs.encoded_bytes(codecs.encode(sample, "zstd"))
    info.packed_bytes = {"zstd": round(packed * value.numel() / max(len(sample), 1))}
    if info.exposes_input and (record := codecs.encode(value, "pixels"))["codec"] == "pixels":
        info.packed_bytes["pixels"] = codecs.encoded_bytes(record)
