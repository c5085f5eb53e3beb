"""What this process may use: cores, a torch device, and a folder for what it keeps."""

from __future__ import annotations

import math
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from shared.errors import BadOption

if TYPE_CHECKING:
    import torch


def home() -> Path:
    return Path(os.environ.get("CUTLINE_HOME") or Path.home() / ".cache" / "cutline")


def write_atomically(path: Path, data: bytes) -> None:
    """Readers, and a restart after a crash, see the old file or the new one and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def usable_threads() -> int:
    """The least of torch's thread setting, the affinity mask and the container's CPU quota."""
    import torch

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
    import torch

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
