"""Working folders that do not outlive their process for long, even if it is killed."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_LOCK = "cutline-scratch.lock"
_DISPLACED = "old"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def replace_folder(folder: Path, draft: Path) -> None:
    """Swaps `draft` with `folder`, in one step on Linux. `draft` must lie in a scratch folder of `folder`'s name."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if swap and swap(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE) == 0:
        return
    displaced = draft.with_name(_DISPLACED)
    if existed := folder.exists():
        folder.rename(displaced)
    draft.rename(folder)
    if existed:
        displaced.rename(draft)


def _remove(scratch: Path) -> None:
    """Deletes a scratch folder. A folder that was being replaced goes back first, and if it cannot, nothing is deleted."""
    with suppress(OSError):
        if (scratch / _DISPLACED).exists():
            (scratch / _DISPLACED).rename(scratch.with_name(scratch.stem[1:]))
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def scratch_folder(parent: Path, name: str) -> Iterator[Path]:
    """Gives a hidden folder in `parent` for a while. It first deletes those there whose processes are gone."""
    parent.mkdir(parents=True, exist_ok=True)
    for path in list(parent.glob(f".*/{_LOCK}")):
        with suppress(OSError):
            with FileLock(path, timeout=0):
                pass
            _remove(path.parent)
    folder, pid = Path(tempfile.mkdtemp(dir=parent, prefix=f".{name}.")), os.getpid()
    lock = FileLock(folder / _LOCK, thread_local=False)
    try:
        lock.acquire()
        yield folder
    finally:
        if os.getpid() == pid:
            lock.release()
            _remove(folder)
