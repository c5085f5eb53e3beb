import io
import struct

import numpy as np
import pytest
from PIL import Image, features

from shared.errors import BadInput
from shared.media.photos import read_photo

LEVELS = np.arange(0, 256, 17, dtype=np.uint8).reshape(2, 8)
BLOCKS = np.kron(np.arange(6).reshape(2, 3) * 50, np.ones((16, 16))).astype(np.uint8)
# What a camera stores for each orientation, so that a viewer shows BLOCKS.
STORED = {
    1: BLOCKS,
    2: BLOCKS[:, ::-1],
    3: BLOCKS[::-1, ::-1],
    4: BLOCKS[::-1],
    5: BLOCKS.T,
    6: np.rot90(BLOCKS),
    7: BLOCKS[::-1, ::-1].T,
    8: np.rot90(BLOCKS, -1),
}
BYTE, TEXT, SHORT, LONG, RATIONAL, FLOAT = 1, 2, 3, 4, 5, 11


def directory(entries, order="<", data=b""):
    """A TIFF header, `data` at offset 8, and entries of (tag, type, count, bytes)."""
    start = 8 + len(data)
    table, rest = struct.pack(order + "H", len(entries)), b""
    for tag, kind, count, value in sorted(entries):
        if len(value) > 4:
            value, rest = struct.pack(order + "I", start + 6 + 12 * len(entries) + len(rest)), rest + value
        table += struct.pack(order + "HHI4s", tag, kind, count, value)
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, start)
    return header + data + table + bytes(4) + rest


def tiff(values, bits, order="<", tags=None):
    if bits == 16:
        data = values.astype(order + "u2").tobytes()
    else:
        data = np.packbits(values.astype(int)[..., None] >> np.arange(bits)[::-1] & 1).tobytes()
    colour = values.ndim == 3
    fields = {256: values.shape[1], 257: len(values), 258: bits, 259: 1, 262: 1 + colour, 273: 8}
    fields |= {277: 1 + 2 * colour, 278: len(values), 279: len(data)} | (tags or {})
    return directory([(tag, SHORT, 1, struct.pack(order + "H", n)) for tag, n in fields.items()], order, data)


def saved(pixels, kind, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def jpeg(pixels, exif):
    """As cameras write it, with no JFIF header to give the resolution."""
    plain, exif = saved(pixels, "JPEG", quality=95), b"Exif\0\0" + exif
    return plain[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + plain[20:]


def in_bits(bits):
    return np.rint(LEVELS * ((2**bits - 1) / 255)).astype(np.uint16)


def assert_shows(photo, grey, atol=0):
    np.testing.assert_allclose(np.asarray(read_photo(photo), int), np.dstack([grey] * 3), atol=atol)


DEEP = {
    "12 bits": tiff(in_bits(12), 12),
    "12 bits, big-endian": tiff(in_bits(12), 12, ">"),
    "10 bits in 16": tiff(in_bits(10), 16, tags={281: 1023}),
    "12 bits in 16": tiff(in_bits(12), 16, tags={281: 4095}),
    "14 bits in 16": tiff(in_bits(14), 16, ">", {281: 16383}),
    "16 bits": tiff(in_bits(16), 16, ">"),
    "16 bits, zero is white": tiff(65535 - in_bits(16), 16, tags={262: 0}),
    "16-bit colour": tiff(np.dstack([in_bits(16)] * 3), 16),
    "16 bits, compressed": saved(in_bits(16), "TIFF", compression="tiff_lzw"),
    "16-bit PNG": saved(in_bits(16), "PNG"),
    "12-bit PGM": b"P5 8 2 4095\n" + in_bits(12).astype(">u2").tobytes(),
    "floats that overshoot": saved((LEVELS / 254.9 - 1e-4).astype(np.float32), "TIFF"),
}


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_photo_is_scaled_by_the_depth_that_it_states(name):
    assert_shows(DEEP[name], LEVELS)


def test_a_dark_photo_is_not_brightened():
    assert_shows(tiff(in_bits(16) // 3, 16, tags={281: 21845}), np.rint(LEVELS / 3))
    assert_shows(saved((LEVELS // 17).astype(np.uint16) * 257, "PNG"), LEVELS // 17)


UNCLEAR = {
    "12 bits.png": (saved(in_bits(12), "PNG"), "no value above 4095"),
    "14 bits.tif": (tiff(in_bits(14), 16), "no value above 16383"),
    "colour.tif": (tiff(np.dstack([in_bits(12)] * 3), 16), "fit in 12 bits"),
    "bytes as integers.tif": (saved(LEVELS.astype(np.int32), "TIFF"), "no value above 255"),
    "bytes as floats.tif": (saved(LEVELS.astype(np.float32), "TIFF"), "from 0 to 255"),
    "packed.tif": (tiff(in_bits(14), 14), "14 bits a sample"),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_a_photo_that_would_come_out_black_is_refused_with_the_cause(tmp_path, name):
    (tmp_path / name).write_bytes(UNCLEAR[name][0])
    with pytest.raises(BadInput, match=f"{name} .*{UNCLEAR[name][1]}"):
        read_photo(tmp_path / name)


def test_transparency_is_white_at_any_depth():
    assert_shows(saved(in_bits(16), "PNG", transparency=17 * 257), np.where(LEVELS == 17, 255, LEVELS))
    palette = Image.fromarray(LEVELS).convert("P")
    palette.save(file := io.BytesIO(), "PNG", transparency=bytes([128, *[255] * 255]))
    assert_shows(file.getvalue(), np.where(LEVELS == 0, 127, LEVELS))


def test_a_cmyk_jpeg_keeps_its_colours():
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(file := io.BytesIO(), "JPEG")
    assert read_photo(file.getvalue()).getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_every_orientation_is_turned_upright_once(tmp_path, kind):
    if kind == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")
    for orientation, pixels in STORED.items():
        (exif := Image.Exif())[274] = orientation
        (path := tmp_path / f"{orientation}").write_bytes(saved(pixels, kind, exif=exif))
        with Image.open(path) as opened:
            for photo in (path, path.read_bytes(), opened, opened, read_photo(path)):
                assert_shows(photo, BLOCKS, atol=12)


def test_a_deep_photo_is_turned_upright_too():
    assert_shows(tiff(np.rot90(in_bits(12)), 12, tags={274: 6}), LEVELS)


SIX = (274, SHORT, 1, b"\6\0")
INCHES = (296, SHORT, 1, b"\2\0")
ODD_EXIF = {
    "resolution as text": [SIX, INCHES, (282, TEXT, 3, b"72\0")],
    "resolution as empty text": [SIX, INCHES, (282, TEXT, 1, b"\0")],
    "resolution as a byte": [SIX, INCHES, (282, BYTE, 1, b"H")],
    "make as a number": [SIX, (271, FLOAT, 1, struct.pack("<f", 1.5))],
    "a pointer to nowhere": [SIX, (34665, LONG, 1, b"\xff\xff\0\0")],
    "orientation as text": [(274, TEXT, 2, b"6\0")],
    "orientation as a byte": [(274, BYTE, 1, b"\6")],
    "orientation as a long": [(274, LONG, 1, b"\6\0\0\0")],
    "orientation as a fraction": [(274, RATIONAL, 1, struct.pack("<II", 6, 1))],
    "orientation twice": [(274, SHORT, 2, b"\6\0\6\0")],
}


@pytest.mark.parametrize("name", ODD_EXIF)
def test_a_tag_of_the_wrong_type_does_not_matter(name):
    exif = directory(ODD_EXIF[name])
    for photo in (
        jpeg(STORED[6], exif),
        saved(STORED[6], "PNG", exif=exif),
        saved(STORED[6], "WEBP", exif=exif),
    ):
        assert_shows(photo, BLOCKS, atol=12)


@pytest.mark.parametrize(
    "exif", [b"not a directory", b"II*\0\xff\xff\0\0", b"II*", directory([(274, SHORT, 1, b"\0")])]
)
def test_a_photo_with_damaged_exif_is_shown_as_it_is_stored(exif):
    for photo in (jpeg(BLOCKS, exif), saved(BLOCKS, "PNG", exif=exif), saved(BLOCKS, "WEBP", exif=exif)):
        assert_shows(photo, BLOCKS, atol=12)
