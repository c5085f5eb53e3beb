import numpy as np
import pytest
from PIL import Image

from cutline.files.inputs import expand, read_input
from shared.errors import BadInput
from shared.media.photos import read_photo
from shared.media.preprocess import Preprocess


def test_a_folder_becomes_its_inputs_in_order(tmp_path):
    for name in ["b.JPG", "a/z.npz", "c.png", "labels.csv", "._b.JPG", ".cache/x.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = expand([tmp_path, tmp_path / "absent.jpg"])
    assert found == [tmp_path / name for name in ["a/z.npz", "b.JPG", "c.png", "absent.jpg"]]


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(BadInput, match="holds no photos"):
        expand([tmp_path])


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 10)).save(tmp_path / "phone.jpg", exif=exif)
    assert read_photo(tmp_path / "phone.jpg").size == (10, 20)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "options", "expected"),
    [
        ("a.png", "L", 7, {}, (7, 7, 7)),
        ("a.png", "1", 1, {}, (255, 255, 255)),
        ("a.tif", "CMYK", (0, 255, 255, 0), {}, (255, 0, 0)),
        ("a.png", "RGBA", (1, 2, 3, 255), {}, (1, 2, 3)),
        ("a.png", "LA", (0, 0), {}, (255, 255, 255)),
        ("a.png", "P", 0, {"transparency": 0}, (255, 255, 255)),
        ("a.png", "I;16", 257 * 100, {}, (100, 100, 100)),
        ("a.tif", "I", 257 * 100, {}, (100, 100, 100)),
        ("a.tif", "F", 0.2, {}, (51, 51, 51)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, name, mode, colour, options, expected):
    Image.new(mode, (4, 4), colour).save(tmp_path / name, **options)
    assert read_photo(tmp_path / name).getpixel((0, 0)) == expected


def test_the_pixel_limit_is_stated(tmp_path, monkeypatch):
    monkeypatch.setattr("shared.media.photos.MAX_PIXELS", 2_000_000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    Image.new("1", (2000, 1000)).save(tmp_path / "fits.png")
    Image.new("1", (2000, 1001)).save(tmp_path / "over.png")
    assert read_photo(tmp_path / "fits.png").size == (2000, 1000)
    with pytest.raises(BadInput, match="more than 2 megapixels"):
        read_photo(tmp_path / "over.png")


def test_a_photo_needs_preprocessing(tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    (tensor,), kwargs = read_input(tmp_path / "a.png", Preprocess(size=(4, 5)))
    assert tensor.shape == (1, 3, 4, 5) and not kwargs
    with pytest.raises(BadInput, match="--size"):
        read_input(tmp_path / "a.png", None)


def test_arrays_become_arguments(tmp_path):
    odd = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    np.save(tmp_path / "a.npy", odd)
    np.savez(tmp_path / "a.npz", *map(np.int64, range(11)), mask=odd)
    (tensor,), _ = read_input(tmp_path / "a.npy", None)
    assert np.array_equal(tensor, odd) and tensor.flags.c_contiguous and tensor.dtype == np.float32
    args, kwargs = read_input(tmp_path / "a.npz", None)
    assert [arg.tolist() for arg in args] == list(range(11)) and np.array_equal(kwargs["mask"], tensor)


def test_each_bad_file_gets_one_line_with_its_name(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.jpg")
    np.save(tmp_path / "cut.npy", np.ones(500))
    for name in ("cut.jpg", "cut.npy"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:900])
    for name in ("text.png", "text.npz", "phone.HEIC"):
        (tmp_path / name).write_text("something else")
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "words.npy", np.array(["cat"]))
    np.savez(tmp_path / "gap.npz", arr_1=np.ones(1))
    np.savez(tmp_path / "empty.npz")
    for path in [*tmp_path.iterdir(), tmp_path / "absent.jpg"]:
        with pytest.raises(BadInput, match=path.name) as caught:
            read_input(path, Preprocess(size=(4, 4)))
        assert "\n" not in str(caught.value) and "pickle" not in str(caught.value)
