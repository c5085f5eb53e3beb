import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from shared.errors import BadInput
from shared.media.photos import preprocessed
from shared.media.preprocess import Preprocess


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("channels", [1, 3])
def test_gives_a_contiguous_normalised_batch_of_one(mode, channels):
    preprocess = Preprocess(size=(8, 12), resize=16, mean=(0.5,) * channels, std=(0.25,) * channels)
    tensor = preprocessed(preprocess, Image.new("RGB", (50, 31), "white").convert(mode))
    assert tensor.flags.c_contiguous and tensor.dtype == np.float32
    assert np.array_equal(tensor, np.full((1, channels, 8, 12), 2.0))


@pytest.mark.parametrize(("rounding", "left"), [("even", 2), ("down", 1)])
def test_half_a_pixel_of_crop_is_rounded_as_asked(rounding, left):
    ramp = Image.fromarray(np.tile(np.arange(7, dtype=np.uint8), (4, 1)))
    tensor = preprocessed(Preprocess(size=(4, 4), resize=4, crop_rounding=rounding), ramp)
    assert (tensor[0, 0, 0] * 255).round().tolist() == list(range(left, left + 4))


def test_survives_json():
    preprocess = Preprocess(size=(8, 12), resize=(9, 13), resampler="torch_uint8")
    assert Preprocess.model_validate_json(preprocess.model_dump_json()) == preprocess


@pytest.mark.parametrize(
    "fields",
    [
        {"size": (0, 8)},
        {"size": (8, 10**6)},
        {"resize": 7},
        {"std": (1, 0, 1)},
        {"mean": (0.5,)},
        {"mean": (0, float("nan"), 0)},
        {"resampler": "torch_uint8", "interpolation": "box"},
    ],
)
def test_impossible_fields_are_refused(fields):
    with pytest.raises(ValidationError):
        Preprocess(**{"size": (8, 8)} | fields)


def test_a_sliver_is_refused_before_it_fills_memory():
    with pytest.raises(BadInput, match="too narrow"):
        preprocessed(Preprocess(size=(224, 224), resize=256), Image.new("RGB", (60_000, 1)))
