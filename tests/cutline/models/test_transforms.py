import os
from pathlib import Path

import numpy as np
import pytest
import timm.data
import torch
import transformers
from PIL import Image
from torchvision import models
from torchvision import transforms as v1
from torchvision.transforms import v2

from cutline.models.transforms import describe, override
from shared.errors import BadOption
from shared.photos import preprocessed, read_photo
from shared.preprocess import Preprocess

NORM = ((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))
BASE = Preprocess(size=(224, 224), resize=256, mean=NORM[0], std=NORM[1])
EXACT = {
    "preset": models.ResNet50_Weights.DEFAULT.transforms(),
    "timm": timm.data.create_transform(224, crop_pct=0.95, interpolation="bicubic"),
    "timm squash": timm.data.create_transform(64, crop_pct=0.9, crop_mode="squash"),
    "v1": v1.Compose([v1.Resize(40), v1.CenterCrop((32, 36)), v1.ToTensor(), v1.Normalize(*NORM)]),
    "v1 on floats": v1.Compose([v1.ToTensor(), v1.Resize((32, 48)), v1.Normalize(*NORM)]),
    "v2 on bytes": v2.Compose(
        [v2.ToImage(), v2.Resize(40), v2.CenterCrop(32), v2.ToDtype(torch.float32, True)]
    ),
    "grey": v1.Compose([v1.Grayscale(), v1.Resize((28, 28)), v1.ToTensor(), v1.Normalize(0.1, 0.3)]),
    "grey last": v1.Compose(
        [v1.Resize((28, 28)), v1.Grayscale(3), v1.ToTensor(), v1.Normalize([0.1], [0.3])]
    ),
    "vit": transformers.ViTImageProcessor(),
    "convnext": transformers.ConvNextImageProcessor(size={"shortest_edge": 224}),
    "convnext 384": transformers.ConvNextImageProcessor(),
    "clip": transformers.CLIPImageProcessor(),
}


def assert_same(transform, images):
    preprocess = describe(transform)
    for image in images:
        theirs = transform(image)
        theirs = theirs if torch.is_tensor(theirs) else theirs["pixel_values"][0]
        np.testing.assert_allclose(preprocessed(preprocess, image)[0], np.asarray(theirs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", EXACT)
def test_gives_the_librarys_own_tensor(name):
    noise = np.random.default_rng(1)
    shapes = [(375, 500, 3), (500, 333, 3), (21, 34, 3)]
    assert_same(EXACT[name], [Image.fromarray(noise.integers(0, 256, shape, np.uint8)) for shape in shapes])


@pytest.mark.skipif(
    "CUTLINE_TEST_DATA" not in os.environ, reason="CUTLINE_TEST_DATA names no folder of photos"
)
@pytest.mark.parametrize("name", ["preset", "timm", "vit", "convnext"])
def test_gives_the_librarys_own_tensor_on_real_photos(name):
    photos = sorted(Path(os.environ["CUTLINE_TEST_DATA"]).rglob("*.JPEG"))[::20]
    assert photos
    assert_same(EXACT[name], map(read_photo, photos))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (v1.Compose([v1.Resize((8, 8)), v1.RandomHorizontalFlip(), v1.ToTensor()]), "RandomHorizontalFlip"),
        (v1.Compose([v1.Resize(8), v1.ToTensor()]), "no fixed size"),
        (v1.Compose([v1.ToTensor(), v1.Resize((8, 8), antialias=False)]), "Resize"),
        (v2.Compose([v2.Resize((8, 8)), v2.ToImage(), v2.ToDtype(torch.float32)]), "ToDtype"),
        (models.video.R3D_18_Weights.DEFAULT.transforms(), "VideoClassification"),
        (transformers.MobileViTImageProcessor(), "MobileViT"),
        (lambda image: image, "lambda"),
        ({"size": 8, "meen": 0.5}, "Did you mean 'mean'"),
        ({"size": 8, "resize": 4}, "smaller than the crop"),
        ({"mean": 0.5}, "size"),
    ],
)
def test_what_cannot_be_stored_is_named(transform, message):
    with pytest.raises(BadOption, match=message):
        describe(transform)


def test_a_dict_takes_loose_values():
    assert describe({"size": 224, "resize": 256, "mean": list(NORM[0]), "std": NORM[1]}) == BASE
    assert describe({"size": [8, 9], "mean": 0.5}).mean == (0.5, 0.5, 0.5)
    assert describe({"size": 28, "mean": [0.5]}).channels == 1


def test_override_keeps_what_it_is_not_given():
    assert override(BASE) == BASE
    assert override(BASE, size=(448,)) == BASE.model_copy(update={"size": (448, 448), "resize": 512})
    assert override(BASE, mean=(0.5,)) == BASE.model_copy(update={"mean": (0.5, 0.5, 0.5)})
    assert override(BASE, input_shape=(1, 1, 28, 28), mean=(0.1,), std=(0.3,)).channels == 1


def test_override_without_a_base():
    assert override(None) is None
    assert override(None, input_shape=(1, 20)) is None
    assert override(None, input_shape=(2, 1, 28, 30)) == Preprocess(size=(28, 30), mean=(0,), std=(1,))
    assert override(None, size=(32,), mean=NORM[0]) == Preprocess(size=(32, 32), mean=NORM[0])


@pytest.mark.parametrize(
    ("base", "options"),
    [
        (None, {"mean": (0.5,)}),
        (None, {"size": (32,), "input_shape": (1, 3, 64, 64)}),
        (None, {"size": (32,), "input_shape": (1, 20)}),
        (None, {"mean": NORM[0], "input_shape": (1, 1, 8, 8)}),
        (BASE, {"input_shape": (1, 1, 8, 8)}),
        (BASE, {"std": (0,)}),
        (BASE, {"size": (1, 2, 3)}),
    ],
)
def test_override_refuses_contradictions(base, options):
    with pytest.raises(BadOption):
        override(base, **options)
