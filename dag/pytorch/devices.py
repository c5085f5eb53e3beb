"""The cores and the torch device that this process may use, and the precision that it computes at."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from dag.pytorch.tensors import DTYPES
from shared.errors import BadOption


def usable_threads() -> int:
    """The least of torch's thread setting, the affinity mask and the container's CPU quota."""
    limits = [torch.get_num_threads()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota_file = Path("/sys/fs/cgroup/cpu.max")
    if quota_file.exists():
        quota, period = quota_file.read_text().split()
        if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise BadOption(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise BadOption(f"This machine has no CUDA device {name!r} that torch can use. Use the device cpu.")
    return torch.device("cuda", int(index or 0))


@contextmanager
def at_precision(name: str, device: torch.device) -> Iterator[None]:
    """torch allows TF32 in convolutions by default, which changes answers, so it is set either way."""
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = name == "tf32"
    try:
        if name in ("float16", "bfloat16"):
            # Cached casts would be freed behind a captured graph's back.
            with torch.autocast(device.type, DTYPES[name], cache_enabled=False):
                yield
        else:
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before
