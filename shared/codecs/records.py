"""Encodes and decodes a value's record, which has its dtype, shape, layout and packed data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import zstandard

from shared.arrays import NATIVE, STORAGE, Tagged
from shared.codecs.catalogue import CODECS, RAW, ZSTD, Codec, Fitted
from shared.errors import BadMessage, TooLarge, one_line

MAX_RANK = 16
MAX_DECODED_BYTES = 512 * 2**20
DECODER = "decoder"  # the key under which the receiver of a fitted record puts its own transform
_SMALL_ELEMENTS = 256  # headers outweigh any gain below this
_LAYOUT_KEYS = ("sparse", "channels_last", "scale")
_NAMES = {dtype: name for name, dtype in NATIVE.items()}
_MALFORMED = (LookupError, ArithmeticError, TypeError, ValueError, OSError, SyntaxError, RuntimeError)

Record = dict[str, Any]


def encoded_bytes(record: Record) -> int:
    return sum(len(part) for part in record.get("data", ()))


def encode(value: Any, codec: Codec) -> Record:
    """Makes a value's record. An array that `codec` does not suit gets an exact codec, and the record names that."""
    if isinstance(value, np.ndarray):
        value = Tagged(value, _NAMES[value.dtype])
    if not isinstance(value, Tagged):
        return {"value": value}
    array = np.asarray(value.array, order="C")
    if array.size < _SMALL_ELEMENTS:
        codec = RAW
    while (data := codec.pack(array, value.dtype)) is None:
        codec = codec.fallback
    header = {"dtype": value.dtype, "shape": list(array.shape), **value.layout}
    return header | {"codec": codec.name, "data": data}


def encode_reply(value: Any, codec: Codec) -> Record:
    """Makes a record for the reply to a request that used `codec`. Class scores return exactly at any batch size."""
    size_bytes, shape = getattr(value, "nbytes", 0), list(getattr(value, "shape", ()))
    if len(shape) == 2 and not codec.exact and codec.for_reply(size_bytes / max(shape[0], 1)).exact:
        codec = ZSTD
    return encode(value, codec.for_reply(size_bytes))


def decode(
    records: Any, max_bytes: int = MAX_DECODED_BYTES, convert: Callable[[Iterable[Any]], list[Any]] = list
) -> list[Any]:
    """Returns the values of untrusted records: arrays, tagged arrays and numbers, or what `convert` makes of them.

    The declared sizes are checked before anything is allocated. The records are blamed for what `convert` raises.
    """
    try:
        size_bytes = sum(map(declared_bytes, records))
        if size_bytes > max_bytes:
            raise TooLarge(
                f"The tensors would take {size_bytes:,} bytes; the limit is {max_bytes:,}. Send a smaller batch."
            )
        with np.errstate(all="ignore"):
            return convert(map(_decode_one, records))
    except (*_MALFORMED, zstandard.ZstdError) as error:
        raise BadMessage(f"A tensor record is malformed: {one_line(error)}.") from error


def _decode_one(record: Record) -> Any:
    if "value" in record:
        return record["value"]
    if record["codec"] not in CODECS:
        raise ValueError(f"unknown codec {record['codec']!r:.40}")
    dtype, layout = record["dtype"], {key: record[key] for key in _LAYOUT_KEYS if key in record}
    if isinstance(codec := CODECS[record["codec"]], Fitted):
        codec = codec.using(record.get(DECODER))
    array = codec.unpack(record["data"], dtype, tuple(record["shape"]))
    return array if dtype in NATIVE and not layout else Tagged(array, dtype, layout)


def declared_bytes(record: Any) -> int:
    """Checks a record's dtype and shape, and returns the most bytes that its value can take once it is decoded."""
    if isinstance(record, dict) and "value" in record:
        if not isinstance(record["value"], int | float):
            raise BadMessage("A record's value must be a number.")
        return 0
    if not (isinstance(record, dict) and isinstance(dtype := record.get("dtype"), str) and dtype in STORAGE):
        raise BadMessage("A tensor record names no known dtype.")
    is_list = isinstance(shape := record.get("shape", ()), list) and len(shape) <= MAX_RANK
    if not (is_list and all(type(size) is int and 0 <= size < 2**31 for size in shape)):
        raise BadMessage(f"A tensor's shape must be at most {MAX_RANK} sizes, none of them negative.")
    index_bytes = 8 * len(shape) if "sparse" in record else 0
    return math.prod(shape) * (STORAGE[dtype].itemsize + index_bytes)
