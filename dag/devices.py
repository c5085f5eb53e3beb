"""Finds the cores and the accelerator that this process may use. A device has torch's name, such as `cuda:0`."""

from __future__ import annotations

import ctypes
import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from shared.arrays import dtype_name
from shared.errors import BadOption, one_line, require

GPU = "gpu"  # the device of an engine on a provider of ONNX Runtime, which takes and gives tensors on the CPU


def has_torch() -> bool:
    return find_spec("torch") is not None


def device_kind(device: Any) -> str:
    return str(device).partition(":")[0]


def usable_threads() -> int:
    """Returns how many threads to compute on: torch's setting, within the affinity mask and the CPU quota."""
    torch, asked = sys.modules.get("torch"), os.environ.get("OMP_NUM_THREADS", "")
    default = (asked.isdecimal() and int(asked)) or psutil.cpu_count(logical=False) or os.cpu_count() or 1
    limits = [torch.get_num_threads() if torch else default]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min([*limits, *cpu_quotas()])


def cpu_quotas(process: Path = Path("/proc/self")) -> Iterator[int]:
    """Yields the CPU quota, in cores, of the process's control group and of each one above it, in cgroup v1 and v2."""
    with suppress(OSError):
        groups = [line.split(":", 2) for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines()]
        for mount in map(str.split, os.fsdecode((process / "mountinfo").read_bytes()).splitlines()):
            root, point, kind = mount[3], Path(mount[4]), mount[-3]
            if kind == "cgroup2":
                controller, files = "", ["cpu.max"]
            elif kind == "cgroup" and "cpu" in mount[-1].split(","):
                controller, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            for group in (Path(path) for _, names, path in groups if controller in names.split(",")):
                # In a container, the mount may begin at the process's own group.
                below = group.relative_to(root) if group.is_relative_to(root) else Path()
                for folder in (below, *below.parents):
                    with suppress(OSError, ValueError):  # no quota is "max" in v2, and -1 in v1
                        words = " ".join((point / folder / file).read_text() for file in files).split()
                        quota, period = map(int, words)
                        if quota > 0:
                            yield math.ceil(quota / period)


@cache
def _nvidia_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def has_nvidia_gpu() -> bool:
    """Returns whether an NVIDIA GPU seems to be there. It never imports torch, which takes seconds."""
    torch, is_hidden = sys.modules.get("torch"), os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and bool(_nvidia_driver() or (torch and torch.cuda.is_available()))


def cuda_obstacle(index: int = 0) -> str | None:
    """Returns why torch cannot use this GPU, or None. It runs a kernel, since torch offers GPUs that it has none for."""
    if (driver := _nvidia_driver()) and (status := driver.cuInit(0)):
        return (
            f"NVIDIA's driver fails to start, with the error {status}. "
            "On a Jetson, the user must be in the groups video and render"
        )
    torch = require("torch", "torch")
    if not torch.version.cuda and not torch.cuda.is_available():
        return "this torch has no CUDA"
    # torch counts the GPUs of a driver that is too old for it.
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        return f"torch finds no such GPU. It is for CUDA {torch.version.cuda}, which the driver must support"
    try:
        torch.ones(2, device=f"cuda:{index}").sum().item()
    except RuntimeError as error:
        return f"torch cannot run on it ({one_line(error)}). Install a torch that was built for this GPU"
    return None


def pick_device(name: str) -> str:
    """Turns a user's name for a device into torch's, and raises BadOption if torch cannot use that device."""
    kind, _, index = name.partition(":")
    if name == "auto":
        if not (has_nvidia_gpu() and has_torch()):
            return "cpu"
        if obstacle := cuda_obstacle():
            logging.getLogger("cutline").warning("The GPU is not used: %s.", obstacle)
        return "cpu" if obstacle else "cuda:0"
    if name == "cpu":
        return name
    if kind not in ("cuda", "mps") or not (index or "0").isdecimal():
        raise BadOption(
            f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:N, mps on a client, "
            "or with the engine auto or onnx a provider that cutline profile lists."
        )
    torch = require("torch", "torch")
    if kind == "mps":
        if not torch.backends.mps.is_available():
            raise BadOption("This machine has no MPS device that torch can use. Use the device cpu.")
        return kind
    if obstacle := cuda_obstacle(int(index or 0)):
        raise BadOption(
            f"This machine has no CUDA device {name!r} that torch can use: {obstacle}. Use the device cpu."
        )
    return f"cuda:{int(index or 0)}"


def settle(device: Any) -> None:
    """Waits until a GPU has done the work that it was given."""
    if (kind := device_kind(device)) == "cuda":
        sys.modules["torch"].cuda.current_stream(device).synchronize()
    elif kind == "mps":
        sys.modules["torch"].mps.synchronize()


def current_autocast(kind: str = "cpu") -> str | None:
    """Returns the dtype that torch's autocast uses on this kind of device, or None if it is off."""
    torch = sys.modules.get("torch")
    with suppress(RuntimeError):  # this torch has no autocast for that kind of device
        if torch and torch.is_autocast_enabled(kind):
            return dtype_name(torch.get_autocast_dtype(kind))
    return None


def as_captured(device: str) -> AbstractContextManager[Any]:
    """Turns autocast and TF32 off while a bundle's layers run, since those hold the model's own casts."""
    kind = device_kind(device)
    if kind != "cuda" and not current_autocast(kind):
        return nullcontext()
    return require("dag.pytorch.devices", "torch").plain_arithmetic(kind)
