"""Turns arrays into records that msgpack can hold, and back. docs/reference/formats.md specifies the bytes."""

from shared.codecs.catalogue import (
    CODECS,
    FITTED,
    PIXELS,
    RATES,
    RAW,
    SOURCE,
    ZSTD,
    Codec,
    Fitted,
    codec_named,
)
from shared.codecs.records import decode, encode, encode_reply, encoded_bytes

__all__ = [
    "CODECS",
    "FITTED",
    "PIXELS",
    "RATES",
    "RAW",
    "SOURCE",
    "ZSTD",
    "Codec",
    "Fitted",
    "codec_named",
    "decode",
    "encode",
    "encode_reply",
    "encoded_bytes",
]
