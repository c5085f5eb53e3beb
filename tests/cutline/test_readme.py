"""The examples of the README and the manual, run as they are written."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

import cutline
from cutline.server_process import ServerProcess
from tests import zoo
from tests.clips import scene, write_clip
from tests.manual import ROOT, blocks, section

README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_quick_start_runs(cli, tmp_path, monkeypatch):
    """With a small detector in place of DETR, and a clip in place of the camera."""
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "clip.mp4", 3)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {
        "d_model": 8,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    }
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=3, **sizes)
    for part in (transformers.DetrForObjectDetection(config), transformers.DetrImageProcessor()):
        part.save_pretrained("small")
    text = README.replace("facebook/detr-resnet-50 --size 320", "small --size 32").replace(
        "rtsp://camera.local/stream", "clip.mp4"
    )
    lines = (shlex.split(line, comments=True) for block in blocks("sh", text) for line in block.splitlines())
    bench, prepare, serve = (words[1:] for words in lines if words[:1] == ["cutline"])
    assert cli(*bench).stdout.startswith("3g: ") and Path("resnet18.html").exists()
    assert cli(*prepare).returncode == 0
    with ServerProcess(*serve[1:]) as server:
        exec(blocks("python", text)[0].replace("http://127.0.0.1:8000", server.url), scope := {})
    assert scope["frame"].index == 2 and scope["frame"].boxes is not None


def test_the_tutorial_runs(tmp_path, monkeypatch):
    """Its model gets random weights, and its photos are made up."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    net, *steps, client = blocks("python", page)
    Path("net.py").write_text(net)
    Path("photos").mkdir()
    for index in range(20):
        Image.fromarray(scene(index, 90, 120)).save(f"photos/{index}.jpg")
    exec(net, scope := {})
    torch.save(scope["Net"]().state_dict(), "best.pt")
    exec("".join(steps), scope)
    assert Path("pets.html").exists() and Path("bundles/pets/calibration.json").exists()
    with ServerProcess(*shlex.split(*blocks("sh", page))[2:]) as server:
        exec(client.replace("http://127.0.0.1:8000", server.url), scope)
    expected = scope["model"].eval()(scope["example"])[0].softmax(0)
    assert scope["best"].label == ["cat", "dog", "hen"][expected.argmax()]
    assert scope["best"].score == pytest.approx(expected.max().item(), abs=1e-4)


def test_the_clients_examples_run(server, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "cutline/assets/chelsea.png", "cat.jpg")
    scope = {"url": server.url, "cutline": cutline}
    for title in ("Without torch", "With asyncio"):
        exec(blocks("python", section("client.md", title))[0].replace("resnet18", "tiny"), scope)
    assert scope["classes"] == [scope["scores"].argmax()] * 2


@pytest.mark.skipif(not shutil.which("curl"), reason="the example uses curl")
def test_the_worked_rollout_runs(cli, tmp_path, monkeypatch):
    """With a small model in place of ResNet-18."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "cutline/assets/chelsea.png", "cat.jpg")
    Path("model.py").write_text("from tests.zoo import tiny_model")
    torch.save(zoo.tiny_model(1).state_dict(), "retrained.pt")
    page = (ROOT / "docs/fleet.md").read_text(encoding="utf-8")
    page = page.replace("timm:resnet18.a1_in1k", "model.py:tiny_model --size 32")
    prepare, serve, *others = "".join(blocks("sh", page)).splitlines()
    assert cli(*shlex.split(prepare)[1:]).returncode == 0
    with ServerProcess(*shlex.split(serve)[2:]) as server:
        replies = []
        for words in (shlex.split(line.replace("http://127.0.0.1:8000", server.url)) for line in others):
            if words[0] == "cutline":
                assert cli(*words[1:]).returncode == 0
            elif printed := subprocess.run(
                words, check=True, capture_output=True, env={"PATH": os.environ["PATH"]}
            ).stdout:
                replies.append(json.loads(printed))
        exec(blocks("python", page)[0].replace(":8000", f":{server.port}"), scope := {})
    rolled_out, devices, rolled_back, prediction = replies
    assert rolled_out["old_versions"] == [rolled_back["fingerprint"]] == [prediction["version"]]
    assert (devices, len(prediction["top"]), scope["scores"].shape) == ([], 1, (1, 10))


def test_the_demo_finds_the_cat_at_both_cuts(cli, fresh_home):
    printed = cli("demo").stdout
    assert printed.count(" cat (") == 2
    assert "hooks on the device, walker on the server" in printed


def _anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_between_the_docs_resolve():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
            target = page.parent / (file or page.name)
            assert target.exists() and (not anchor or anchor in _anchors(target)), (
                f"{page.name}: {file}#{anchor}"
            )
