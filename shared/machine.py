"""The folders in which this machine keeps what Cutline stores, and safe ways to write files."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from xxhash import xxh3_64_hexdigest

_PAUSES_S = (0.01, 0.05, 0.2)
_OTHER_HOME: ContextVar[Path | None] = ContextVar("home", default=None)


def _named_home() -> Path | None:
    named = os.environ.get("CUTLINE_HOME")
    return _OTHER_HOME.get() or (Path(named) if named else None)


def home() -> Path:
    """Returns the folder for what can be made again, such as fetched layers and profiles."""
    return _named_home() or Path.home() / ".cache" / "cutline"


def state_home() -> Path:
    """Returns the folder for what cannot be made again, such as tokens.

    It ignores XDG_STATE_HOME, which a shell may set and a service lack: the two would then see different tokens.
    """
    return _named_home() or Path.home() / ".local" / "state" / "cutline"


@contextmanager
def using_home(folder: Path) -> Iterator[None]:
    """Stores everything in `folder` for a while, on this thread alone. It is for work that should leave nothing behind."""
    before = _OTHER_HOME.set(folder)
    try:
        yield
    finally:
        _OTHER_HOME.reset(before)


@contextmanager
def if_possible(what: str) -> Iterator[None]:
    """Logs a failure to store `what`, and goes on. It is for things that only save time later."""
    try:
        yield
    except OSError as error:
        logging.getLogger("cutline").warning("Cannot keep %s under %s: %s.", what, home(), error.strerror)


def write_checked(path: Path, data: bytes) -> None:
    """Writes a file that only saves time later, with its checksum on the first line."""
    write_atomically(path, f"{xxh3_64_hexdigest(data)}\n".encode() + data)


def read_checked(path: Path) -> bytes | None:
    """Returns what `write_checked` wrote, or None if the file is missing or damaged."""
    with suppress(OSError), path.open("rb") as file:
        stored, data = file.readline(), file.read()
        if stored.strip() == xxh3_64_hexdigest(data).encode():
            return data
    return None


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file so that readers, and a restart after a crash, see the old one or the new one and never a part."""
    if path.exists() and not path.is_file():  # such as a pipe
        path.write_bytes(data)
        return
    path = Path(os.path.realpath(path))  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(path, draft)
        for pause_s in _PAUSES_S:  # Windows refuses to replace a file while another process reads it
            with suppress(PermissionError):
                draft.replace(path)
                return
            time.sleep(pause_s)
        draft.replace(path)
