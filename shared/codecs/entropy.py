"""zstd with a bounded output, and the lossless `zstd` codec built on it."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np
import zstandard

# Tensors hold few repeated strings, so nearly all the gain is zstd's Huffman stage: search as little as it can.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    compression_level=1, strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=8, window_log=17
)


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def squeeze(array: np.ndarray) -> bytes:
    return _contexts.compressor.compress(np.ascontiguousarray(array).data)


def squeeze_blocks(blocks: Sequence[np.ndarray]) -> bytes:
    """Compresses the blocks into one frame, in which each block is coded by its own statistics."""
    stream = _contexts.compressor.compressobj(sum(map(len, blocks)))
    *firsts, last = blocks
    coded = [stream.compress(one.data) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for one in firsts]
    return b"".join([*coded, stream.compress(last.data), stream.flush()])


def expand_up_to(frame: bytes, most_bytes: int) -> np.ndarray:
    declared = zstandard.frame_content_size(frame)
    if not 0 <= declared <= most_bytes:
        raise ValueError(f"a zstd frame holds {declared} bytes where its shape allows {most_bytes}")
    return expand(frame, declared)


def expand(frame: bytes, size_bytes: int) -> np.ndarray:
    """Decompresses a frame. It must declare exactly `size_bytes`, which is checked before anything is allocated."""
    declared = zstandard.frame_content_size(frame)
    if declared != size_bytes:
        raise ValueError(f"a zstd frame holds {declared} bytes where its shape needs {size_bytes}")
    return np.frombuffer(_contexts.decompressor.decompress(frame), np.uint8)


def pack_words(data: np.ndarray, width: int) -> list[bytes]:
    """Compresses a bitmap of the non-zero words, and each byte plane of those words, since exponents compress well."""
    words = data.view(f"u{width}")
    present = words != 0
    if not present.all():
        words = np.compress(present, words)
    planes = words.view(np.uint8).reshape(-1, width)
    return [squeeze(np.packbits(present)), *(squeeze(planes[:, plane]) for plane in range(width))]


def unpack_words(parts: list[bytes], size_bytes: int, width: int) -> np.ndarray:
    count = size_bytes // width
    bitmap, *frames = parts
    present = np.unpackbits(expand(bitmap, (count + 7) // 8), count=count).view(bool)
    kept = int(np.count_nonzero(present))
    planes = np.empty((kept, width), np.uint8)
    for plane, frame in zip(range(width), frames, strict=True):
        planes[:, plane] = expand(frame, kept)
    if kept == count:
        return planes.reshape(-1)
    words = np.zeros(count, f"u{width}")
    words[np.flatnonzero(present)] = planes.view(f"u{width}").reshape(-1)
    return words.view(np.uint8)
