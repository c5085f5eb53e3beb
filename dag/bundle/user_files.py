"""Keeps the user's own files in a bundle's folder when `prepare` replaces the bundle."""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from dag.bundle.manifest import CALIBRATION, MANIFEST
from dag.bundle.reader import Bundle, file_sha256
from shared.errors import BadBundle, BadOption


def _written(folder: Path) -> dict[Path, str]:
    """Returns the checksums of the files that `prepare` put in the folder, in any version of the format."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        files = json.loads((folder / MANIFEST).read_bytes())["files"]
        listed = {folder / name: info["sha256"] for name, info in files.items()}
        return listed | {folder / MANIFEST: file_sha256(folder / MANIFEST)}
    return {}


def keep_user_files(out: Path, draft: Path) -> list[str]:
    """Copies the user's files from `out` into its replacement `draft`. Returns a notice for each that was renamed."""
    written, notices = _written(out), []

    def set_aside(source: Path, target: Path, why: str) -> Path:
        names = (f"{source.stem}.old{number or ''}{source.suffix}" for number in count())
        name = next(n for n in names if not any(os.path.lexists(p.with_name(n)) for p in (source, target)))
        notices.append(f"{source} is kept as {name}. {why}")
        return target.with_name(name)

    def keep(source: Path, target: Path) -> None:
        is_folder = source.is_dir() and not source.is_symlink()
        if is_folder and source.is_mount():
            raise BadOption(f"{source} is a mount point, so {out} cannot be replaced. Choose another folder.")
        if source.is_file() and not source.is_symlink() and (source in written or target.is_file()):
            same = {written.get(source), target.is_file() and file_sha256(target)}
            if file_sha256(source) in same:
                return
        if target.exists() and not (is_folder and target.is_dir()):
            target = set_aside(source, target, "The new bundle needs its name.")
        if is_folder:
            target.mkdir(exist_ok=True)
            for child in sorted(source.iterdir()):
                keep(child, target / child.name)
            shutil.copystat(source, target)
            return
        try:
            os.link(source, target, follow_symlinks=False)
        except (OSError, NotImplementedError):  # not every file system has hard links
            shutil.copy2(source, target, follow_symlinks=False)

    keep(out, draft)
    try:
        if (draft / CALIBRATION).exists():
            Bundle(draft).calibration()
    except BadBundle:
        why = "It does not hold for the new bundle, so run cutline calibrate again."
        (draft / CALIBRATION).rename(set_aside(out / CALIBRATION, draft / CALIBRATION, why))
    return notices
