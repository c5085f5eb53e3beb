"""Decides where `infer` writes each input's output and picture."""

from __future__ import annotations

import re
from pathlib import Path

from cutline.cli import show
from cutline.files.inputs import VIDEOS, is_video
from cutline.files.outputs import SUFFIXES
from shared.errors import BadOption
from shared.media.addresses import address_in, name_of

_WRITTEN_VIDEOS = (".mp4", ".mkv", ".mov")


def output_files(names: list[str], out: Path) -> dict[str, Path]:
    """Returns the file that `--out` means for each input."""
    if any(map(is_video, names)):
        raise BadOption(
            "For a video, --out takes one .npz file for an embedding model's vectors. Use --json for other answers."
        )
    if out.suffix.lower() in SUFFIXES:
        if len(names) > 1:
            raise BadOption(f"There are {len(names)} inputs, so --out must be a folder, not {out}.")
        return {names[0]: out}
    if out.is_file() or (out.suffix and not out.is_dir()):
        raise BadOption(
            f"--out takes a folder, or a file that ends in {', '.join(SUFFIXES)}; {out} is neither."
        )
    return _files_in(out, names, ".npz", "--out")


def picture_files(names: list[str], draw: Path) -> dict[str, Path]:
    """Returns the file that `--draw` means for each input."""
    if draw.suffix.lower() in VIDEOS and not draw.is_dir():
        if len(names) > 1 or not is_video(names[0]) or draw.suffix.lower() not in _WRITTEN_VIDEOS:
            raise BadOption(
                f"--draw takes a folder, or for one video a file that ends in {', '.join(_WRITTEN_VIDEOS)}."
            )
        show.refuse_overwrite(draw, Path(names[0]))
        return {names[0]: draw}
    if any(Path(name).resolve().parent == draw.resolve() and Path(name).exists() for name in names):
        raise BadOption(f"{draw} holds the inputs themselves. Choose another folder for --draw.")
    return _files_in(draw, names, ".jpg", "--draw")


def _files_in(folder: Path, names: list[str], suffix: str, flag: str) -> dict[str, Path]:
    targets: dict[str, Path] = {}
    inputs, taken = {Path(name).resolve() for name in names}, set()
    for number, name in enumerate(names):
        stem = re.sub(r"\W+", "-", name_of(name)) if address_in(name) else Path(name).stem
        stem = stem if stem.lower() not in taken else f"{stem}-{number}"
        taken.add(stem.lower())
        targets[name] = folder / f"{stem}{'.mp4' if is_video(name) else suffix}"
        if targets[name].resolve() in inputs:
            raise BadOption(f"{targets[name]} is an input, so it is not overwritten. Choose another {flag}.")
    return targets
