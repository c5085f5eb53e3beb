"""The README's examples, run as they are written, with pretrained ResNet-18."""

import re
import shlex
import shutil
from pathlib import Path

from cutline.server_process import ServerProcess

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language, text=README):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def section(page, title):
    return (ROOT / "docs" / page).read_text(encoding="utf-8").split(f"## {title}\n")[1].split("\n## ")[0]


def test_the_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cutline").symlink_to(ROOT / "cutline")
    lines = (shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines())
    prepare, serve, *others = (words[1:] for words in lines if words[:1] == ["cutline"])
    assert cli(*prepare).returncode == 0
    with ServerProcess(*serve[1:]) as server:
        printed = []
        for command in others:
            result = cli(*(word.replace("http://127.0.0.1:8000", server.url) for word in command))
            assert result.returncode == 0, result.stderr
            printed.append(result.stdout)
        assert " cat (" in printed[0] and "Best cut" in printed[1] and "predicted" in printed[2]
        (example,) = blocks("python")
        scope = {}
        exec(example.replace("http://127.0.0.1:8000", server.url), scope)
        assert scope["scores"].shape == (1, 1000)
        shutil.copy(ROOT / "cutline/assets/chelsea.png", "cat.jpg")
        scope["url"] = server.url
        for title in ("Without torch", "With asyncio"):
            exec(*blocks("python", section("client.md", title)), scope)
    assert scope["classes"] == [scope["scores"].argmax()] * 2 == [285] * 2


def test_the_demo_finds_the_cat_at_both_cuts(cli, fresh_home):
    printed = cli("demo").stdout
    assert printed.count(" cat (") == 2
    assert "hooks on the device, walker on the server" in printed


def test_links_between_the_docs_resolve():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
