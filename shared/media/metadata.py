"""Strips everything but the picture from a photo's file or a video's packet.

Only what is known to be needed is kept, so a kind of metadata that is unknown here is left out too.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

PHOTO_FORMATS = ("JPEG", "PNG", "WEBP")
_MAX_SCANS = 100  # a progressive JPEG has about ten, and each takes a pass over the picture

_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_START_OF_SCAN, _END, _JFIF, _ADOBE = 0xDA, 0xD9, 0xE0, 0xEE
_PNG_PICTURE = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_START_CODE = b"\0\0\1"
_PARAMETER_UNITS = {"h264": (7, 8), "hevc": (32, 33, 34)}
_PICTURE_UNITS = {"h264": (1, 2, 3, 4, 5, 10), "hevc": (*range(22), 36)}
_RECOVERY_POINT = re.compile(rb"(?s)\x06\x06[\x01-\x04].{1,4}\x80")  # marks a keyframe that is no IDR


def bare_photo(file: bytes) -> bytes:
    """Strips a photo's metadata. Raises ValueError unless it is a whole JPEG or PNG, or a WebP of one plain picture."""
    try:
        if file.startswith(b"\xff\xd8"):
            return b"".join(_jpeg_segments(file))
        if file.startswith(b"\x89PNG"):
            return file[:8] + b"".join(_png_chunks(file))
        if file[8:12] == b"WEBP":
            return _bare_webp(file)
    except struct.error as error:
        raise ValueError("it is cut off") from error
    raise ValueError("it is not a JPEG, PNG or WebP file")


def _jpeg_segments(file: bytes) -> Iterator[bytes]:
    yield file[:2]
    at, scans, in_scan = 2, 0, False
    while found := _JPEG_MARKER.search(file, at):
        start, marker = found.start(), found[0][1]
        if in_scan:
            yield file[at:start]
        if marker == _END:
            yield found[0]
            return
        at = start + 2 + struct.unpack_from(">H", file, start + 2)[0]
        segment, in_scan = file[start:at], marker == _START_OF_SCAN
        if (scans := scans + in_scan) > _MAX_SCANS:
            raise ValueError(f"it has over {_MAX_SCANS} scans")
        if marker < _JFIF:
            yield segment
        elif marker == _JFIF and segment[4:9] == b"JFIF\0":  # these two say how the colours are coded
            yield b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
        elif marker == _ADOBE and segment[4:9] == b"Adobe" and len(segment) >= 16:
            yield b"\xff\xee\0\x0e" + segment[4:16]
    raise ValueError("it is cut off")


def _png_chunks(file: bytes) -> Iterator[bytes]:
    at, kind = 8, b""
    while kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", file, at)
        if kind in _PNG_PICTURE:
            yield file[at : at + size + 12]
        at += size + 12


def _bare_webp(file: bytes) -> bytes:
    at = 12
    while True:
        kind, size = struct.unpack_from("<4sI", file, at)
        chunk, at = file[at : at + 8 + size + size % 2], at + 8 + size + size % 2
        if kind in (b"ALPH", b"ANIM"):
            raise ValueError("it is not one plain picture")
        if kind in (b"VP8 ", b"VP8L"):
            return b"RIFF" + struct.pack("<I", len(chunk) + 4) + b"WEBP" + chunk


def bare_packet(codec: str, packet: bytes) -> tuple[dict[int, bytes], bytes]:
    """The parameter sets, by their kind, and the coded picture of an H.264 or H.265 packet, which has start codes."""
    parameters, picture = dict[int, bytes](), []
    for unit in filter(None, (part.rstrip(b"\0") for part in packet.split(_START_CODE)[1:])):
        kind = unit[0] & 31 if codec == "h264" else unit[0] >> 1 & 63
        if kind in _PARAMETER_UNITS[codec]:
            parameters[kind] = parameters.get(kind, b"") + _START_CODE + unit
        elif kind in _PICTURE_UNITS[codec] or (codec == "h264" and _RECOVERY_POINT.fullmatch(unit)):
            picture.append(_START_CODE + unit)
    return parameters, b"".join(picture)
