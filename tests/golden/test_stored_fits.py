"""A fitted message and its fit's two files, as they were first written."""

import itertools
from pathlib import Path

import msgpack
import numpy as np
import zstandard

from shared import codecs
from shared.codecs.records import DECODER
from shared.codecs.transforms import Transform

FOLDER = Path(__file__).parent / "fitted"
RECORD = msgpack.unpackb((FOLDER / "record.msgpack").read_bytes())
VALUES = dict(np.load(FOLDER / "values.npz"))
ENCODER, DECODER_HALF = (
    Transform.from_bytes((FOLDER / name).read_bytes()) for name in ("encoder", "decoder")
)


def test_a_stored_message_decodes_as_it_did():
    np.testing.assert_allclose(
        codecs.decode([RECORD | {DECODER: DECODER_HALF}])[0], VALUES["received"], atol=1e-5
    )


def test_a_stored_encoder_makes_the_same_message_but_for_a_rare_rounding():
    record = codecs.encode(VALUES["sent"], codecs.CODECS["fitted4"].using(ENCODER))
    (received,) = codecs.decode([record | {DECODER: DECODER_HALF}])
    assert np.isclose(received, VALUES["received"], atol=1e-5).mean() > 0.9


def bits_of(data):
    return (byte >> place & 1 for byte in data for place in range(7, -1, -1))


def test_the_manual_is_enough_to_read_it():
    """It follows docs/reference/formats.md, and uses none of the codec's code."""
    key, *frames, plain = RECORD["data"]
    (exponents, grades, unary), stored = map(zstandard.decompress, frames), dict(np.load(FOLDER / "decoder"))
    assert key == stored["key"].tobytes()
    blocks, unary, plain = len(exponents), bits_of(unary), bits_of(plain)
    rows = len(grades) - blocks
    grade = {
        (row, block): grades[row] + grades[rows + block] for row in range(rows) for block in range(blocks)
    }
    low_bits = {place: min(max((grade[place] - 49) // 2, 0), 14) for place in sorted(grade, key=grade.get)}
    levels = np.zeros((rows, blocks), int)
    for place, count in low_bits.items():
        levels[place] = len(list(itertools.takewhile(lambda bit: not bit, unary))) << count
    for bit, place in itertools.product(range(14), low_bits):
        levels[place] += next(plain) << bit if bit < low_bits[place] else 0
    for place in low_bits:
        levels[place] *= -1 if levels[place] and next(plain) else 1
    matrix, mean = (stored["rows"] * stored["scales"])[:rows], stored["mean"]
    whole = np.zeros((1, 8, 8, 10))
    for block, (y, x) in enumerate(itertools.product(range(0, 8, 2), range(0, 10, 2))):
        step = 2 ** (np.frombuffer(exponents, np.int8)[block] / 4)
        whole[:, :, y : y + 2, x : x + 2] = mean + step * (levels[:, block] @ matrix).reshape(mean.shape)
    np.testing.assert_allclose(whole[:, :, :7], VALUES["received"], atol=1e-4)
