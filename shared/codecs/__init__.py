"""Arrays to msgpack-ready records and back. docs/formats.md specifies the bytes."""

from shared.codecs.catalogue import CODECS, PIXELS, RAW, SOURCE, ZSTD, Codec, codec_named
from shared.codecs.records import decode, encode, encode_reply, encoded_bytes

__all__ = [
    "CODECS",
    "PIXELS",
    "RAW",
    "SOURCE",
    "ZSTD",
    "Codec",
    "codec_named",
    "decode",
    "encode",
    "encode_reply",
    "encoded_bytes",
]
