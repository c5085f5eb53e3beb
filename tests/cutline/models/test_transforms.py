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
from shared.media.photos import preprocessed, read_photo
from shared.media.preprocess import Preprocess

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
    "mobilevit": transformers.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=64),
    "mobilevit, padded": transformers.MobileViTImageProcessor(),
    "efficientnet": transformers.EfficientNetImageProcessor(size={"height": 56, "width": 56}, resample=0),
    "efficientnet, offset": transformers.EfficientNetImageProcessor(
        size={"height": 48, "width": 48}, rescale_factor=1 / 127.5, rescale_offset=True, include_top=False
    ),
    "levit": transformers.LevitImageProcessor(size={"shortest_edge": 56}, crop_size=56),
    "poolformer 384": transformers.PoolFormerImageProcessor(size={"shortest_edge": 384}, crop_size=384),
    "yolos": transformers.YolosImageProcessor(size={"shortest_edge": 100, "longest_edge": 150}),
    "shorter side alone": transformers.CLIPImageProcessor(size={"shortest_edge": 40}, do_center_crop=False),
    "timm border": timm.data.create_transform(64, crop_pct=0.95, crop_mode="border"),
    "timm oblong": timm.data.create_transform((3, 48, 80)),
    "timm, padded": timm.data.create_transform(64, crop_pct=1.15),
    "nearest on bytes": v2.Compose(
        [
            v2.ToImage(),
            v2.Resize((56, 56), v2.InterpolationMode.NEAREST_EXACT),
            v2.ToDtype(torch.float32, True),
        ]
    ),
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
    shapes = [(375, 500, 3), (500, 333, 3), (21, 34, 3), (480, 640, 3)]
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
        (transformers.PerceiverImageProcessor(), "center_crop"),
        (transformers.DonutImageProcessor(size={"height": 64, "width": 48}), "do_thumbnail"),
        (transformers.DPTImageProcessor(keep_aspect_ratio=True), "keep_aspect_ratio"),
        (transformers.ViTImageProcessor(do_resize=False), "do_resize=False"),
        (v1.Compose([v1.ToTensor(), v1.Resize((8, 8), v1.InterpolationMode.NEAREST)]), "NEAREST"),
        (lambda image: image, "lambda"),
        ({"size": 8, "meen": 0.5}, "Did you mean 'mean'"),
        ({"size": 8, "resize": 4}, "smaller than the crop"),
        ({"mean": 0.5}, "size"),
    ],
)
def test_what_cannot_be_stored_is_named(transform, message):
    with pytest.raises(BadOption, match=message) as refusal:
        describe(transform)
    assert "dict" not in str(refusal.value)  # which could only describe other pixels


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
