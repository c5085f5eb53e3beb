"""The fitted codec on arrays, with a transform that is fitted to made-up gradients."""

import random

import numpy as np
import pytest

from cutline.calibration.fits import Moments
from shared import codecs
from shared.codecs import RATES
from shared.codecs.entropy import squeeze
from shared.codecs.levels import LARGEST, pack_levels, unpack_levels
from shared.codecs.records import DECODER
from shared.codecs.transforms import product
from shared.errors import BadMessage, TooLarge

STEP = 0.01


def features(seed, shape=(1, 8, 16, 16)):
    """Smooth, and nearly silent in the last channel."""
    values = np.random.default_rng(seed).standard_normal(shape).cumsum(3).astype(np.float32) + 3
    values[:, -1] *= 1e-4
    return values


def fitted(seeds):
    """For a model that reads only the first two channels and the last."""
    moments = Moments((1, 8, 2, 2))
    for seed in seeds:
        gradient = np.random.default_rng(-seed + 1000).standard_normal((1, 8, 16, 16), np.float32)
        gradient[:, 2:-1] = 0
        moments.add(features(seed), gradient, float(np.vdot(gradient, gradient)))
    return moments.halves(STEP / 10)


ENCODER, DECODER_HALF = fitted(range(20))


def record_of(values, rate=RATES[0]):
    return codecs.encode(values, rate.using(ENCODER)) | {DECODER: DECODER_HALF}


def error(values, rate=RATES[0], channels=slice(2)):
    """Over the spread of those channels."""
    (back,) = codecs.decode([record_of(values, rate)])
    assert (back.shape, back.dtype) == (values.shape, values.dtype) and back.flags.carray
    return np.std((back - values)[:, channels]) / np.std(values[:, channels])


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (40, 70)])
@pytest.mark.parametrize("largest", [0, 1, 30, LARGEST])
def test_levels_return_exactly(shape, largest):
    chance = np.random.default_rng(0)
    spreads = chance.random((shape[0], 1)) ** 4 * chance.random(shape[1]) * largest
    levels = np.rint(chance.laplace(0, 1, shape) * spreads).clip(-LARGEST, LARGEST).astype(np.float32)
    levels[0, 0] = -largest
    assert np.array_equal(unpack_levels(pack_levels(levels), *shape), levels)


def test_levels_take_little_more_than_their_entropy():
    spreads = np.geomspace(50, 0.3, 150)[:, None] * np.geomspace(2, 0.5, 400)
    levels = np.rint(np.random.default_rng(0).laplace(0, spreads)).astype(np.float32)
    sizes = np.abs(levels)
    chances = np.where(sizes, np.exp(-sizes / spreads) * np.sinh(0.5 / spreads), 1 - np.exp(-0.5 / spreads))
    assert 1 < sum(map(len, pack_levels(levels))) / (-np.log2(chances).sum() / 8) < 1.05


def test_the_product_is_numpys():
    chance = np.random.default_rng(0)
    for height, depth, width in ((1, 1, 1), (33, 200, 70), (17, 1024, 15)):
        first, second = (
            chance.random((height, depth), np.float32),
            chance.random((width, depth), np.float32).T,
        )
        np.testing.assert_allclose(product(first, second), first @ second, rtol=1e-5)


def test_the_bits_go_where_the_model_looks():
    assert 5 * error(features(100)) < error(features(100), channels=slice(2, 7))


def test_each_rate_is_smaller_and_coarser_than_the_last():
    sizes = [codecs.encoded_bytes(record_of(features(100), rate)) for rate in RATES]
    errors = [error(features(100), rate) for rate in RATES]
    assert sizes == sorted(set(sizes), reverse=True) and errors == sorted(set(errors))


@pytest.mark.parametrize("shape", [(3, 8, 16, 16), (1, 8, 7, 33), (2, 8, 1, 40)])
def test_any_size_and_batch_is_coded(shape):
    values = features(100, shape)
    assert record_of(values)["codec"] == "fitted1" and error(values) < 3 * error(features(100))


@pytest.mark.parametrize("gain", [1e-30, 1e-6, 0.02, 20, 1e6, 1e30])
def test_a_faint_or_a_huge_input_is_close_or_else_exact(gain):
    assert error((features(100) * gain).astype(np.float64)) < 0.02


@pytest.mark.parametrize(
    "change",
    [
        lambda x: np.where(x > 8, np.nan, x),
        lambda x: np.where(x > 8, np.inf, x),
        lambda x: np.where(x > 8, 1e9, x),
        lambda x: x[:, ::-1].copy(),  # the channel that was silent in the samples is not
        lambda x: np.zeros_like(x),
        lambda x: x[0],
    ],
)
def test_an_input_that_the_fit_cannot_stand_for_goes_exactly(change):
    record = record_of(values := change(features(100)))
    assert record["codec"] == "zstd" and np.array_equal(codecs.decode([record])[0], values, equal_nan=True)


@pytest.mark.parametrize("decoder", [None, "text", fitted(range(30, 50))[1]])
def test_only_its_own_decoder_reads_a_message(decoder):
    with pytest.raises(BadMessage, match="fit"):
        codecs.decode([record_of(features(100)) | {DECODER: decoder}])


@pytest.mark.parametrize("part", range(5))
def test_a_part_that_is_cut_short_or_oversized_is_refused(part):
    record = record_of(features(100))
    for wrong in (record["data"][part][:-1], b"", squeeze(np.full(10**7, 255, np.uint8))):
        data = [wrong if index == part else one for index, one in enumerate(record["data"])]
        with pytest.raises(BadMessage, match="malformed"):
            codecs.decode([record | {"data": data}])


def test_a_shape_that_the_message_does_not_fill_is_refused():
    record = record_of(features(100))
    for shape in ([1, 8, 16, 18], [8, 16, 16], [4096, 1, 1, 1]):
        with pytest.raises(BadMessage, match="malformed"):
            codecs.decode([record | {"shape": shape}])
    with pytest.raises(TooLarge):
        codecs.decode([record | {"shape": [1, 8, 2**20, 2**20]}])


def test_changed_bytes_raise_nothing_but_bad_message():
    record, chance, refused = record_of(features(100)), random.Random(0), 0
    for _ in range(500):
        data = list(map(bytearray, record["data"]))
        part = chance.choice(data)
        part[chance.randrange(len(part))] ^= 1 << chance.randrange(8)
        try:
            assert codecs.decode([record | {"data": list(map(bytes, data))}])[0].shape == (1, 8, 16, 16)
        except BadMessage:
            refused += 1
    assert refused > 200
