import warnings

import msgpack
import pytest
import torch

from dag.pytorch.tensors import DTYPES, decode_tensors, to_array
from shared import codecs, wire
from shared.codecs import CODECS, images
from shared.errors import BadMessage, TooLarge
from tests import zoo

LOSSLESS_CODECS = ("raw", "zstd", "pixels")
JPEG_CODECS = [name for name in CODECS if name.startswith("jpeg")]


def sent(value, codec):
    record = msgpack.unpackb(msgpack.packb(codecs.encode(to_array(value), CODECS[codec])))
    return decode_tensors([record])[0], record


def bits(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


@pytest.mark.parametrize("codec", LOSSLESS_CODECS)
def test_every_dtype_returns_bit_for_bit(codec):
    for name, dtype in DTYPES.items():
        if not name.startswith("q"):
            raw = torch.randint(
                2 if dtype == torch.bool else 256, (3, 100 * dtype.itemsize), dtype=torch.uint8
            )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                back, _ = sent(raw.view(dtype), codec)
            assert back.dtype == dtype
            assert torch.equal(back.view(torch.uint8), raw)


@pytest.mark.parametrize("codec", LOSSLESS_CODECS)
def test_every_layout_returns_the_same_values(codec):
    x = torch.randn(2, 4, 8, 8).relu()
    dense = [
        x.transpose(1, 3),
        x[:, 1:, ::2],
        x[0, 0, 0, 0],
        x[:, :0],
        x[:1].expand(3, -1, -1, -1),
        torch.complex(x, x).conj(),
    ]
    for tensor in (*dense, x.clone().requires_grad_()):
        back, _ = sent(tensor, codec)
        assert torch.equal(back, tensor)
        back.mul_(2)  # writable
    last = x.contiguous(memory_format=torch.channels_last)
    assert sent(last, codec)[0].stride() == last.stride()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for tensor in (x.to_sparse(), x[0, 0].to_sparse_csr(), x[0, 0].to_sparse_bsr((2, 4))):
            back, _ = sent(tensor, codec)
            assert back.layout == tensor.layout and torch.equal(back.to_dense(), tensor.to_dense())
        quantised = torch.quantize_per_tensor(x, 0.1, 3, torch.quint8)
        by_channel = torch.quantize_per_channel(x, torch.rand(4) + 0.1, torch.arange(4), 1, torch.qint8)
        for tensor in (quantised, by_channel):
            assert torch.equal(sent(tensor, codec)[0], tensor)
        halves = x.bfloat16()
        for tensor in (halves.transpose(1, 3), halves[0, 0, 0, 0], halves[:, :0], halves.to_sparse()):
            back, _ = sent(tensor, codec)
            assert back.layout == tensor.layout and torch.equal(back.to_dense(), tensor.to_dense())


@pytest.mark.parametrize(
    "normalise",
    [
        lambda p: p / 255,
        lambda p: (p / 255 - zoo.MEAN) / zoo.STD,
        lambda p: (p.double() / 127.5 - 1).float(),
        lambda p: p,
    ],
)
def test_pixels_is_exact_and_small_for_any_normalisation(normalise):
    levels = ((zoo.image(batch=2, height=96, width=64) * zoo.STD + zoo.MEAN) * 255).round()
    for image in (
        normalise(levels),
        normalise(levels)[0],
        normalise(levels)[:, :1],
        normalise(levels * 0 + 7),
    ):
        back, record = sent(image, "pixels")
        assert record["codec"] == "pixels"
        assert torch.equal(bits(back), bits(image))
        assert codecs.encoded_bytes(record) < image.nbytes / 4


def test_pixels_is_exact_and_small_whatever_was_sent_before():
    levels = ((zoo.image(height=96, width=64) * zoo.STD + zoo.MEAN) * 255).round()
    ranges = [(100, 140), (90, 120), (0, 255), (7, 7), (30, 200)]
    images = [levels.clamp(low, high) / divisor - 0.4 for divisor in (255, 127.5) for low, high in ranges]
    for index in torch.randint(len(images), (60,), generator=torch.Generator().manual_seed(0)):
        back, record = sent(images[index], "pixels")
        assert torch.equal(bits(back), bits(images[index]))
        assert record["codec"] == "pixels" and codecs.encoded_bytes(record) < back.nbytes / 4
        nudged = images[index].clone()
        nudged[0, 2, -1, -1] = nudged[0, 2, -1, -1].nextafter(torch.tensor(9.0))
        assert torch.equal(bits(sent(nudged, "pixels")[0]), bits(nudged))


def test_pixels_stays_exact_on_what_is_not_quite_an_image():
    almost, signed, broken = zoo.image(), torch.zeros(1, 3, 16, 16), zoo.image()
    almost[0, 0, 0, 0] += 1e-4
    signed[0, 0, 0, 0] = -0.0
    broken[0, 1, 2, 3] = float("nan")
    for tensor in (almost, signed, broken, torch.randn(1, 3, 32, 32)):
        assert torch.equal(bits(sent(tensor, "pixels")[0]), bits(tensor))


@pytest.mark.parametrize("depth", range(2, 9))
@pytest.mark.parametrize(("shape", "axes"), [((2, 5, 9, 9), (2, 3)), ((2, 7, 33), (2,))])
def test_quantising_errs_by_at_most_half_a_step_of_each_channel_or_token(depth, shape, axes):
    x = torch.randn(shape) * torch.logspace(-3, 3, shape[1]).view(-1, *[1] * len(axes))
    back, record = sent(x, f"q{depth}")
    step = (x.amax(axes, keepdim=True) - x.amin(axes, keepdim=True)) / (2**depth - 1)
    assert record["codec"] == f"q{depth}"
    assert ((back - x).abs() <= step * 0.501).all()


@pytest.mark.parametrize("codec", sorted(set(CODECS) - set(LOSSLESS_CODECS)))
def test_lossy_codecs_leave_integers_masks_and_non_finite_values_exact(codec):
    wild = torch.randn(4, 100)
    wild[0, :3] = torch.tensor([float("nan"), float("inf"), -float("inf")])
    mask = torch.ones(1, 1, 20, 20).triu() * torch.finfo(torch.float32).min
    keep = (torch.rand(1, 1, 20, 20) > 0.5).float()
    for tensor in (torch.randint(10**9, (4, 100)), torch.rand(4, 100) > 0.5, mask, keep, wild):
        assert torch.equal(bits(sent(tensor, codec)[0]), bits(tensor))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("codec", ["float16", "q8"])
def test_other_floats_are_rounded_as_torch_would_round_them(codec, dtype):
    x = torch.randn(2, 4, 8, 8).to(dtype).contiguous(memory_format=torch.channels_last)
    back, record = sent(x, codec)
    assert (record["codec"], back.stride()) == (codec, x.stride())
    assert torch.equal(back, sent(x.float(), codec)[0].to(dtype))


def test_jpeg_shrinks_as_its_quality_falls():
    image = zoo.image(height=64, width=64)
    results = [sent(image, codec) for codec in JPEG_CODECS]
    sizes = [codecs.encoded_bytes(record) for _, record in results]
    assert sizes == sorted(sizes, reverse=True)
    assert (results[0][0] - image).abs().max() < 5 / 255 / 0.2


def test_what_jpeg_makes_of_an_image_does_not_depend_on_the_images_before_it():
    photo = zoo.image(height=64, width=64)
    mask = torch.where(photo > 0, photo[..., :1, :1], photo[..., 1:2, :1])
    for image in (photo, mask):
        images._last_scales.clear()
        first = sent(image, "jpeg90")
        sent((torch.arange(3 * 256).view(1, 3, 16, 16) % 256 / 255 - zoo.MEAN) / zoo.STD, "pixels")
        again = sent(image, "jpeg90")
        assert first[1]["codec"] == again[1]["codec"] == ("jpeg90" if image is photo else "pixels")
        torch.testing.assert_close(first[0], again[0], atol=1e-4, rtol=0)


def test_class_scores_return_exactly_in_a_batch_of_any_size():
    scores, features = torch.randn(64, 1000).numpy(), torch.randn(1, 64, 1000).numpy()
    assert [codecs.encode_reply(one, CODECS["q4"])["codec"] for one in (scores, features)] == ["zstd", "q8"]


def test_a_record_that_lies_about_its_size_is_refused_before_allocating():
    record = codecs.encode(torch.zeros(1000).numpy(), codecs.ZSTD)
    with pytest.raises(TooLarge):
        codecs.decode([record | {"shape": [2**30, 2**30]}])
    with pytest.raises(BadMessage, match="zstd frame holds"):
        codecs.decode([record | {"shape": [10]}])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "truncated"),
        (b"<html>", "not msgpack"),
        (msgpack.packb({"tensors": []}), "not a Cutline message"),
        (msgpack.packb({"cutline": 2, "cut": "a"}), "fingerprint"),
    ],
)
def test_a_foreign_body_is_named(body, message):
    with pytest.raises(BadMessage, match=message):
        wire.unpack(wire.Request, body)
