"""Writes a bundle so that its folder ends up either whole and verified, or as it was. The user's files stay."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgpack

from dag.bundle.manifest import CALIBRATION, DAG, EXAMPLE, MANIFEST, FileInfo, Manifest
from dag.bundle.reader import Bundle, file_sha256
from dag.bundle.storages import shared_pieces
from dag.graph.dagfile import format_dag
from dag.graph.nodes import Graph
from shared import codecs
from shared.errors import BadBundle, BadOption, naming_shortages, one_line
from shared.scratch import replace_folder, scratch_folder

_WINDOWS_DEVICE = r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)"  # reserved, whatever follows the dot
_MAX_RESULT_BYTES = 4 * 2**20  # every device with its own model downloads the example's result


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `out` if the block ends well. Until then `out` is only read."""
    if out.exists() and not (out.is_dir() and (_is_bundle(out) or not any(out.iterdir()))):
        raise BadOption(f"{out} exists and is not a bundle, so it is left alone. Choose another folder.")
    out = out.resolve()
    try:
        with naming_shortages(out), scratch_folder(out.parent, out.name) as scratch:
            (draft := scratch / "new").mkdir()
            yield draft
            notices = _keep_user_files(out, draft) if out.exists() else []
            working = Path.cwd()
            replace_folder(out, draft)
            if working.is_relative_to(out):
                os.chdir(working)
    except OSError as error:
        raise BadOption(f"Cannot write {out}: {one_line(error)}. Choose another folder.") from error
    for notice in notices:
        logging.getLogger("cutline").warning("%s", notice)


def _is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / DAG).is_file()


def _written(folder: Path) -> dict[Path, str]:
    """Returns the checksums of the files that `prepare` put in the folder, in any version of the format."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        files = json.loads((folder / MANIFEST).read_bytes())["files"]
        listed = {folder / name: info["sha256"] for name, info in files.items()}
        return listed | {folder / MANIFEST: file_sha256(folder / MANIFEST)}
    return {}


def _keep_user_files(out: Path, draft: Path) -> list[str]:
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


def layer_file(name: str, taken: set[str]) -> str:
    """Returns a layer's file name, which is legal everywhere and unique even where letter case is ignored."""
    stem = quote(name, safe="@")
    if re.match(_WINDOWS_DEVICE, stem, re.IGNORECASE):
        stem = f"_{stem}"
    if len(stem) > 180 or stem.lower() in taken:
        stem = f"{stem[:180]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    taken.add(stem.lower())
    return f"layers/{stem}.pkl"


def write_example(folder: Path, inputs: Iterable[Any], result: Sequence[Any]) -> None:
    small = sum(getattr(leaf, "nbytes", 0) for leaf in result) <= _MAX_RESULT_BYTES
    records = {
        "inputs": [codecs.encode(leaf, codecs.PIXELS) for leaf in inputs],
        "result": [codecs.encode(leaf, codecs.ZSTD) for leaf in result] if small else None,
    }
    (folder / EXAMPLE).write_bytes(msgpack.packb(records))


def seal(folder: Path, graph: Graph, manifest: Manifest, programs: Mapping[str, str]) -> Bundle:
    """Writes the dag and the manifest, with the checksums of whatever the folder now holds, and opens the bundle.

    `programs` describes what each layer computes. The fingerprint takes that in place of the files'
    bytes, so that preparing one model twice gives one fingerprint.
    """
    (folder / DAG).write_bytes(format_dag(graph).encode())
    for name, node in manifest.nodes.items():
        before = {node: index for index, node in enumerate(graph.predecessors(name))}
        node.args = [(before[producer], index) for producer, index in graph.args[name]]
    manifest.aliases = graph.aliases
    new_layers = {node.file for node in manifest.nodes.values()} - manifest.files.keys()
    known, manifest.files = manifest.files, {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and (file := path.relative_to(folder).as_posix()) != MANIFEST:
            info = known.get(file) or FileInfo(sha256=file_sha256(path), size_bytes=path.stat().st_size)
            manifest.files[file] = info
    for file, pieces in shared_pieces({file: folder / file for file in new_layers if file}).items():
        manifest.files[file].pieces = pieces
    identity = [manifest.weights_digest, graph.args, programs, manifest.signature.identity()]
    identity += [f"{name} {norm:.6g} {product:.6g}" for name, (norm, product) in manifest.other_state.items()]
    manifest.fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    (folder / MANIFEST).write_bytes(manifest.model_dump_json(indent=1).encode())
    bundle = Bundle(folder)
    for file in manifest.files:
        bundle.trust(file)
    return bundle
