"""Tensors to msgpack-ready records and back. docs/formats.md specifies the bytes."""

from shared.codecs.records import decode, encode, encoded_bytes, reply_codec, speed_family

__all__ = ["decode", "encode", "encoded_bytes", "reply_codec", "speed_family"]
