"""Writes a bundle so that its folder ends up either whole and verified, or as it was."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgpack

from dag.bundle.manifest import DAG, EXAMPLE, MANIFEST, FileInfo, Manifest
from dag.bundle.reader import Bundle, file_sha256
from dag.bundle.storages import shared_pieces
from dag.bundle.user_files import keep_user_files
from dag.graph.dagfile import format_dag
from dag.graph.nodes import Graph
from shared import codecs
from shared.errors import BadOption, naming_shortages, one_line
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
            notices = keep_user_files(out, draft) if out.exists() else []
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
