"""`infer` on videos, and embeddings from the file to the matrix. The models have random weights."""

import json
import shutil

import av
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from transformers import BertConfig, BertModel

import cutline
from cutline.files.inputs import PHOTO
from cutline.server_process import ServerProcess
from tests.clips import write_clip
from tests.edge_client.rtsp import camera_of_units, units_in


def test_a_video_gives_a_line_for_each_frame_and_an_annotated_copy(cli, server, tmp_path):
    clip, at = write_clip(tmp_path / "clip.mp4", 20), ("--server", server.url, "--model", "tiny")
    done = cli("infer", clip, tmp_path / "gone.mp4", PHOTO, *at, "--fps", 5, "--json")
    *frames, photo = map(json.loads, done.stdout.splitlines())
    assert [(one["frame"], one["time_s"]) for one in frames] == [
        (index, index / 10) for index in range(0, 20, 2)
    ]
    assert "frame" not in photo and done.returncode == 1 and "gone.mp4 as a video" in done.stderr
    for draw, written in ((tmp_path / "drawn", "drawn/clip.mp4"), (tmp_path / "named.mkv", "named.mkv")):
        assert "frame 19 at 1.90 s" in cli("infer", clip, *at, "--draw", draw).stdout
        with av.open(str(tmp_path / written)) as container:
            assert [frame.time for frame in container.decode(video=0)] == pytest.approx(np.arange(20) / 10)
    before = clip.read_bytes()
    assert all(cli("infer", clip, *at, "--draw", draw).returncode == 1 for draw in (clip, tmp_path))
    assert clip.read_bytes() == before


def test_a_recorders_channels_run_side_by_side_under_their_own_names(cli, tmp_path, monkeypatch):
    def print_until_enough(line):
        lines.append(line)
        if min(sum(one["source"].endswith(end) for one in lines) for end in ("#1", "#2")) == 3:
            raise KeyboardInterrupt

    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten())
    cutline.prepare(
        model, (torch.rand(1, 3, 8, 8),), tmp_path / "m", preprocess={"size": 8}, task="embedding"
    )
    described, frames = units_in(write_clip(tmp_path / "clip.h264", 20, tune="zerolatency"))
    lines, out = [], tmp_path / "vectors.npz"
    monkeypatch.setattr("cutline.cli.show.print_json", print_until_enough)
    with ServerProcess(tmp_path / "m") as server, camera_of_units(described, frames * 100) as address:
        channels = [address.replace("//", "//ann:s3cret@") + f"?channel={at}" for at in (1, 2)]
        at = "--server", server.url, "--model", "m"
        done = cli("infer", *channels, *at, "--json", "--out", out, "--draw", tmp_path / "drawn")
    names = {f"{address.removesuffix('/door')}#{at}" for at in (1, 2)}
    assert {one["source"] for one in lines} == names and all(one["captured_at"] for one in lines)
    assert np.load(out)["files"].tolist() == [one["source"] for one in lines]
    assert len(drawn := list((tmp_path / "drawn").glob("*.mp4"))) == 2
    assert "s3cret" not in f"{lines} {done.stderr} {drawn}"


@torch.no_grad()
def test_a_timm_model_without_classes_gives_one_matrix(cli, tmp_path):
    model = timm.create_model("test_resnet", num_classes=0).eval()
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    (photos := tmp_path / "photos").mkdir()
    shutil.copy(PHOTO, photos / "猫.png"), Image.open(PHOTO).rotate(90).save(photos / "a.png")
    prepared = cli(
        "prepare",
        "timm:test_resnet",
        "--num-classes",
        0,
        "--weights",
        tmp_path / "weights.pth",
        "--out",
        tmp_path / "m",
    )
    assert "Task: embedding" in prepared.stdout
    with ServerProcess(tmp_path / "m") as server:
        assert (
            cli(
                "infer", photos, "--server", server.url, "--model", "m", "--out", tmp_path / "vectors.npz"
            ).returncode
            == 0
        )
    saved, transform = (
        np.load(tmp_path / "vectors.npz"),
        timm.data.create_transform(**timm.data.resolve_model_data_config(model)),
    )
    assert saved["files"].tolist() == [str(photos / "a.png"), str(photos / "猫.png")]
    expected = model(torch.stack([transform(Image.open(file).convert("RGB")) for file in saved["files"]]))
    np.testing.assert_allclose(saved["embeddings"], expected, atol=1e-4)


@pytest.mark.parametrize(("mode", "normalised"), [("mean_tokens", True), ("cls_token", False)])
@torch.no_grad()
def test_tokens_are_pooled_as_their_publisher_says(cli, tmp_path, mode, normalised):
    model = BertModel(
        BertConfig(
            vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
        )
    ).eval()
    model.save_pretrained(repo := tmp_path / "repo")
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalised]
    (repo / "modules.json").write_text(
        json.dumps([{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in kinds])
    )
    (repo / "Pooling").mkdir()
    (repo / "Pooling/config.json").write_text(
        json.dumps({f"pooling_mode_{mode}": True, "pooling_mode_max_tokens": False})
    )
    inputs = {"input_ids": np.array([[3, 7, 9, 0, 0]]), "attention_mask": np.array([[1, 1, 1, 0, 0]])}
    np.savez(text := tmp_path / "text.npz", **inputs)
    assert "pooled by" in cli("prepare", f"hf:{repo}", "--example", text, "--out", tmp_path / "m").stdout
    with ServerProcess(tmp_path / "m") as server:
        line = json.loads(cli("infer", text, "--server", server.url, "--model", "m", "--json").stdout)
    tokens = model(torch.tensor([[3, 7, 9]])).last_hidden_state[0]
    vector = tokens.mean(0) if mode == "mean_tokens" else tokens[0]
    np.testing.assert_allclose(line["embedding"], vector / vector.norm() if normalised else vector, atol=1e-5)
