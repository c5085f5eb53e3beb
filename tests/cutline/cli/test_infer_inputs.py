"""What `infer` takes for a photo, a video or arrays. The models have random weights."""

import json
import shutil
import sys

import httpx
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms
from torch import nn

import cutline
from cutline.files.inputs import PHOTO, expand, is_video
from cutline.server_process import ServerProcess
from shared.errors import BadInput
from shared.media.photos import read_photo
from tests.clips import scene, write_clip


@pytest.fixture
def infer(cli, server):
    def run(*arguments):
        done = cli(
            "infer", *arguments, "--server", server.url, "--model", "tiny", "--cut", "output", "--json"
        )
        return list(map(json.loads, done.stdout.splitlines())), done

    return run


def write_animation(path, kind, frames=4):
    first, *others = (Image.fromarray(scene(index)) for index in range(frames))
    first.save(path, kind, save_all=True, append_images=others, duration=100)


MOVING = {
    "a.gif": lambda path: write_animation(path, "GIF"),
    "a.PNG": lambda path: write_animation(path, "PNG"),
    "gif.jpg": lambda path: write_animation(path, "GIF"),
    "a.asf": lambda path: write_clip(path, 4, "wmv2"),
    "a.NUT": lambda path: write_clip(path, 4),
    "no-suffix": lambda path: write_clip(path.with_suffix(".mkv"), 4).rename(path),
    "one-frame.bin": lambda path: write_clip(path.with_suffix(".mp4"), 1).rename(path),
    "stream.mjpg": lambda path: path.write_bytes(4 * jpeg(path)),
}


def jpeg(path):
    Image.fromarray(scene(0)).save(path, "JPEG")
    return path.read_bytes()


@pytest.mark.parametrize("name", MOVING)
def test_a_picture_that_moves_gives_what_watch_gives(infer, server, tmp_path, name):
    MOVING[name](path := tmp_path / name)
    with cutline.connect(server.url, "tiny", cut="output") as split:
        watched = [(one.index, one.time_s, one.as_json()["top"]) for one in split.watch(path)]
    assert len(watched) == (1 if "one" in name else 4)
    assert [(line.get("frame"), line.get("time_s"), line["top"]) for line in infer(path)[0]] == watched


def test_an_animated_webp_is_never_taken_for_its_first_frame(infer, tmp_path):
    write_animation(path := tmp_path / "a.webp", "WEBP")
    lines, _ = infer(path)
    assert [line["frame"] for line in lines] == [0, 1, 2, 3] and lines[1]["time_s"] > 0


@pytest.mark.parametrize(("kind", "frames"), [("GIF", 1), ("PNG", 1), ("WEBP", 1), ("MPO", 2), ("TIFF", 2)])
def test_a_still_picture_is_no_video(tmp_path, kind, frames):
    write_animation(path := tmp_path / "still", kind, frames)
    assert not is_video(str(path))


def test_a_folder_gives_its_photos_and_videos_and_names_the_rest(infer, tmp_path):
    shutil.copy(PHOTO, tmp_path / "a.png"), shutil.copy(PHOTO, tmp_path / "download")
    write_clip(tmp_path / "b.MP4", 2), write_animation(tmp_path / "c.gif", "GIF", 2)
    (tmp_path / "notes.txt").write_text("These are the gate's pictures.\n" * 400)
    (tmp_path / "linked").symlink_to(PHOTO.parent)
    lines, done = infer(tmp_path)
    names = ["a.png", "b.MP4", "b.MP4", "c.gif", "c.gif", "download"]
    assert [line["file"] for line in lines] == [str(tmp_path / name) for name in names]
    assert done.returncode == 0 and "Skipped linked, notes.txt" in done.stderr


def test_a_command_that_takes_no_videos_names_those_in_its_folder(cli, tiny, tmp_path):
    (folder := tmp_path / "samples").mkdir()
    shutil.copy(PHOTO, folder), write_clip(folder / "clip.mp4", 2)
    shutil.copytree(tiny.folder, tmp_path / "tiny")
    assert "Skipped clip.mp4" in cli("calibrate", tmp_path / "tiny", folder, "--cuts", "input").stderr
    assert expand([folder]) == [folder / PHOTO.name]


@pytest.mark.parametrize("form", ["{}", " {}", '"{}"', "'{}'", "collapsed"])
def test_no_message_has_a_cameras_password(cli, infer, server, tiny, tmp_path, form):
    address = f"http://admin:hunter2@{server.url.removeprefix('http://')}/camera"
    given = address.replace("//", "/") if form == "collapsed" else form.format(address)
    for done in (
        infer(given, "--draw", tmp_path / "drawn")[1],
        cli("calibrate", tiny.folder, given),
        cli("evaluate", tiny.folder, given),
    ):
        assert done.returncode == 1 and "127.0.0.1" in done.stderr
        assert "hunter2" not in done.stdout + done.stderr


def write_heic(path, picture=None, **options):
    pillow_heif.from_pillow(picture or read_photo(PHOTO)).save(path, quality=-1, chroma=444, **options)
    return path


def test_a_heic_photo_is_upright_and_gives_one_answer_everywhere(infer, server, tmp_path):
    upright, exif = read_photo(PHOTO).resize((96, 64)), Image.Exif()
    exif[0x0112] = 6
    path = write_heic(tmp_path / "IMG.HEIC", upright.rotate(90, expand=True), exif=exif.tobytes())
    assert np.abs(np.asarray(read_photo(path), int) - upright).max() <= 3
    with cutline.connect(server.url, "tiny", cut="output") as split:
        expected = [one.score for one in split.predict(read_photo(path)).top]
        predicted = split.predict(path).as_json()
    posted = httpx.post(f"{server.url}/models/tiny/predict", content=path.read_bytes()).json()
    for answer in (predicted, posted, *infer(tmp_path)[0]):
        assert [one["score"] for one in answer["top"]] == pytest.approx(expected, abs=1e-4)


def test_a_heic_photos_colours_are_those_of_its_profile(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    path = write_heic(tmp_path / "a.heic", Image.new("RGB", (64, 64), (200, 90, 40)), icc_profile=swapped)
    assert read_photo(path).getpixel((9, 9)) == pytest.approx((40, 90, 200), abs=3)
    with pytest.raises(BadInput, match="HDR"):
        read_photo(write_heic(tmp_path / "b.heic", transfer_characteristics=18))


def test_without_the_extra_a_heic_photo_names_it(infer, tmp_path, monkeypatch):
    path = write_heic(tmp_path / "photo.jpg")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert 'pip install ".[heic]"' in infer(path)[1].stderr


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(5, 3)

    def forward(self, a, b):
        return self.left(a) + self.right(b)


@pytest.mark.parametrize("batch", [1, 2])
@torch.no_grad()
def test_each_array_gets_its_batch_axis(cli, tmp_path, batch):
    model, a, b = Pair(), torch.rand(batch, 4), torch.rand(batch, 5)
    cutline.prepare(model, (a, b), tmp_path / "m")
    (folder := tmp_path / "arrays").mkdir()
    np.savez(folder / "places.npz", a[0], b[0])
    np.savez(folder / "names.npz", b=b[0], a=a[0].double())
    np.savez(folder / "mixed.npz", a[:1], b=b[0])
    with ServerProcess(tmp_path / "m") as server:
        done = cli("infer", folder, "--server", server.url, "--model", "m", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    for file in folder.iterdir():
        (output,) = np.load(tmp_path / "out" / file.name).values()
        np.testing.assert_allclose(output, model(a, b)[:1], atol=1e-5)
