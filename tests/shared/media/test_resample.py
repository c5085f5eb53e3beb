import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate

from shared.media.photos import preprocessed
from shared.media.preprocess import Preprocess
from shared.media.resample import resampled


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("resampler", ["torch_uint8", "torch_float"])
def test_resizing_has_torchs_arithmetic(resampler, interpolation):
    chance = np.random.default_rng(0)
    for height, width, *size in [
        (375, 500, 224, 224),
        (2, 3, 9, 3),
        (1500, 40, 7, 40),
        *chance.integers(2, 300, (40, 4)),
    ]:
        pixels = chance.integers(0, 256, (height, width, 3), dtype=np.uint8)
        how = Preprocess(size=size, resampler=resampler, interpolation=interpolation, std=[1 / 255] * 3)
        given = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        given = given.float() if resampler == "torch_float" else given
        theirs = interpolate(given, how.size, mode=interpolation, antialias=True)
        np.testing.assert_allclose(preprocessed(how, Image.fromarray(pixels)), theirs, rtol=0, atol=2e-3)


def test_nearest_breaks_ties_as_torch_does():
    for old in range(1, 1400, 3):
        ramp = np.arange(old, dtype=np.float32)
        for new in (56, 224, 300, 380):
            theirs = torch.nn.functional.interpolate(
                torch.tensor(ramp)[None, None, None], (1, new), mode="nearest-exact"
            )
            assert resampled(ramp, new, slice(None), "nearest", True).tolist() == theirs.ravel().tolist()
