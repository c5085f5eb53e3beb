"""What the benchmarks share: cached bundles, photos, and two machines made of two cores."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from cutline.server_process import ServerProcess
from shared.machine import home

GRID_MODELS = {
    "ResNet-18": "timm:resnet18.a1_in1k",
    "ResNet-50": "timm:resnet50.a1_in1k",
    "ViT-B/16": "hf:google/vit-base-patch16-224",
}
# The benchmarks need Linux, but the tests that import their helpers do not.
_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
SERVER_CORE, DEVICE_CORE = _CORES[0], _CORES[-1]

# Real time, so that it keeps its rhythm while the server's core is busy. It needs root; without, it just tries.
_THROTTLE = """
import os, signal, sys, time
pid, core = map(int, sys.argv[1:])
os.sched_setaffinity(0, {core})
try:
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
except PermissionError:
    pass
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
try:
    while True:
        start = time.perf_counter()
        time.sleep(0.001)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(max(start + 0.005 - time.perf_counter(), 0))
        os.kill(pid, signal.SIGCONT)
finally:
    os.kill(pid, signal.SIGCONT)
"""


def command(*arguments: Any) -> str:
    """What `cutline` prints for these arguments."""
    line = [sys.executable, "-m", "cutline", *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def bundle_for(spec: str, random_weights: bool = False, size: int | None = None) -> Path:
    """Prepared once, and kept under CUTLINE_HOME. Delete `benchmarks` there to start afresh."""
    folder = home() / "benchmarks" / re.sub(r"\W+", "-", spec.rpartition("/")[2].rpartition(":")[2])
    folder = folder.with_name(f"{folder.name}-{size}") if size else folder
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            command(
                "prepare",
                spec,
                "--out",
                folder,
                *["--random-weights"] * random_weights,
                *["--size", size] * bool(size),
            )
    return folder


def photos(folder: Path, bundle: Path, count: int) -> list[Any]:
    from cutline.files.inputs import read_samples
    from dag.bundle.reader import Bundle
    from dag.values import to_tensor

    return [to_tensor(args[0]) for args, _ in read_samples(folder, Bundle(bundle).manifest.preprocess, count)]


def become_device() -> None:
    """Pin this process to the device's core. Call it before torch starts its threads."""
    import torch

    os.sched_setaffinity(0, {DEVICE_CORE})
    torch.set_num_threads(1)


def one_core_server(*arguments: Any, **options: Any) -> ServerProcess:
    return ServerProcess(*arguments, preexec_fn=partial(os.sched_setaffinity, 0, {SERVER_CORE}), **options)


@contextmanager
def slowed() -> Iterator[None]:
    """Stop this process for 4 ms in every 5, from outside. A shell would report that as a stopped job,
    so run such a benchmark through `python -m benchmarks`."""
    throttle = subprocess.Popen([sys.executable, "-I", "-c", _THROTTLE, str(os.getpid()), str(DEVICE_CORE)])
    try:
        yield
    finally:
        throttle.terminate()
        throttle.wait()


def print_table(headers: list[str], rows: list[list[Any]]) -> None:
    """As Markdown, ready for docs/benchmarks.md."""
    for row in (headers, ["---"] * len(headers), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def verdict(name: str, figure: str, met: bool) -> bool:
    print(f"{'met' if met else 'MISSED'}: {name}: {figure}", flush=True)
    return met
