"""Finds the weights' bytes in layer files, so that ONNX Runtime can use them and a device fetches tied ones once."""

from __future__ import annotations

import hashlib
import struct
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path, PurePosixPath

from dag.bundle.manifest import Content

_WORTH_A_REQUEST_BYTES = 2**14


def _entries(path: Path, over_bytes: int) -> Iterator[tuple[int, int, int]]:
    """Yields the offset, size and CRC of each larger tensor in a torch file, which is an uncompressed zip."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for entry in archive.infolist():
            if entry.file_size > over_bytes and PurePosixPath(entry.filename).parent.name == "data":
                file.seek(entry.header_offset + 26)  # the local header ends with two lengths
                offset = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                yield offset, entry.file_size, entry.CRC


def _content(path: Path, offset: int, size_bytes: int) -> Content:
    with path.open("rb") as file:
        file.seek(offset)
        return Content(sha256=hashlib.sha256(file.read(size_bytes)).hexdigest(), size_bytes=size_bytes)


def offsets_by_digest(path: Path, over_bytes: int) -> dict[str, int]:
    """Maps the SHA-256 of each tensor of more than `over_bytes` to its offset in the file."""
    return {_content(path, offset, size).sha256: offset for offset, size, _ in _entries(path, over_bytes)}


def shared_pieces(layers: Mapping[str, Path]) -> dict[str, list[Content]]:
    """Splits each file that shares a weight with another into pieces, so that the weight is a piece of its own."""
    entries = {file: list(_entries(path, _WORTH_A_REQUEST_BYTES)) for file, path in layers.items()}
    copies = Counter(entry[1:] for held in entries.values() for entry in held)
    pieces = {}
    for file, held in entries.items():
        edges = {edge for at, size, crc in held if copies[size, crc] > 1 for edge in (at, at + size)}
        if edges:
            bounds = sorted({0, *edges, layers[file].stat().st_size})
            pieces[file] = [_content(layers[file], start, end - start) for start, end in pairwise(bounds)]
    return pieces
