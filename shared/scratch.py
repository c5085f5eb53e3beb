"""Working folders that do not outlive their process for long, even if it is killed."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_LOCK = "cutline-scratch.lock"


@contextmanager
def scratch_folder(parent: Path, name: str) -> Iterator[Path]:
    """A hidden folder in `parent`. Making one removes those there whose processes are gone."""
    parent.mkdir(parents=True, exist_ok=True)
    for path in list(parent.glob(f".*/{_LOCK}")):
        with suppress(OSError):
            with FileLock(path, timeout=0):
                pass
            shutil.rmtree(path.parent)
    folder, pid = Path(tempfile.mkdtemp(dir=parent, prefix=f".{name}.")), os.getpid()
    lock = FileLock(folder / _LOCK, thread_local=False)
    try:
        lock.acquire()
        yield folder
    finally:
        if os.getpid() == pid:
            lock.release()
            shutil.rmtree(folder, ignore_errors=True)
