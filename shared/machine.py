"""The folder in which this machine keeps what Cutline stores."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path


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
