"""The README's examples, run as they are written, with pretrained ResNet-18."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from cutline.server_process import ServerProcess
from tests import zoo
from tests.manual import ROOT, blocks, section

README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cutline").symlink_to(ROOT / "cutline")
    lines = (
        shlex.split(line, comments=True) for block in blocks("sh", README) for line in block.splitlines()
    )
    prepare, serve, *others = (words[1:] for words in lines if words[:1] == ["cutline"])
    assert cli(*prepare).returncode == 0
    with ServerProcess(*serve[1:]) as server:
        printed = []
        for command in others:
            result = cli(*(word.replace("http://127.0.0.1:8000", server.url) for word in command))
            assert result.returncode == 0, result.stderr
            printed.append(result.stdout)
        assert " cat (" in printed[0] and "Best cut" in printed[1] and "predicted" in printed[2]
        (example,) = blocks("python", README)
        scope = {}
        exec(example.replace("http://127.0.0.1:8000", server.url), scope)
        assert scope["scores"].shape == (1, 1000)
        shutil.copy(ROOT / "cutline/assets/chelsea.png", "cat.jpg")
        scope["url"] = server.url
        for title in ("Without torch", "With asyncio"):
            exec(*blocks("python", section("client.md", title)), scope)
    assert scope["classes"] == [scope["scores"].argmax()] * 2 == [285] * 2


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
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
            target = page.parent / (file or page.name)
            assert target.exists() and (not anchor or anchor in _anchors(target)), (
                f"{page.name}: {file}#{anchor}"
            )
