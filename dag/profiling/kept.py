"""Findings about this machine's engines, which are kept beside its profiles until the machine changes."""

from __future__ import annotations

import json
import os
import shutil
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dag.devices import usable_threads
from shared.machine import home, read_checked, write_checked
from shared.wire import checksum

_LIBRARIES = ("onnxruntime", "openvino", "torch")
_VARIABLES = ("CUDA_", "LD_LIBRARY_PATH", "ORT_", "VK_")


def libraries() -> list[str]:
    """Returns the folder names of the engines' installed packages, which hold their versions."""
    names = set()
    for entry in sys.path:
        with suppress(OSError):
            names |= {name for name in os.listdir(entry) if name.startswith(_LIBRARIES)}  # noqa: PTH208
    return sorted(names)


def machine_state() -> str:
    """Returns a checksum of the machine, its threads, the engines' packages and variables, and the usable GPUs."""
    variables = [item for item in os.environ.items() if item[0].startswith(_VARIABLES)]
    files = [*Path("/dev/dri").glob("render*"), *Path("/dev").glob("nvidia[0-9]*")]
    gpus = [str(path) for path in files if os.access(path, os.W_OK)]
    # uuid makes an address up, afresh in each process, where it finds none.
    address = 0 if uuid.getnode() >> 40 & 1 else uuid.getnode()
    return checksum(repr((address, usable_threads(), libraries(), sorted(variables), sorted(gpus))).encode())


def _folder() -> Path:
    return home() / "profiles" / "engines"


def forget() -> None:
    """Deletes all the findings, so that they are made again."""
    shutil.rmtree(_folder(), ignore_errors=True)


def kept(name: str, find: Callable[[], Any], again: bool = False) -> Any:
    """Returns the finding stored under `name`. If there is none, or with `again`, it stores the result of `find` first."""
    path = _folder() / f"{checksum(f'{name} {machine_state()}'.encode())}.json"
    if again or (data := read_checked(path)) is None:
        data = json.dumps(find()).encode()
        with suppress(OSError):
            write_checked(path, data)
    return json.loads(data)
