"""The README and the guides, followed as they are written.

Apart from the README's ResNet-18, the models are small ones with random weights, and the photos and clips are made up.
"""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image

import cutline
from tests import zoo
from tests.clips import scene, write_clip
from tests.cutline.test_bottleneck import small_model
from tests.manual import ROOT, Reader, blocks, section

GUIDES = ROOT / "docs/guides"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
SMALL = {
    r"cutline.plan\(\"timm:[\w.]+\"": 'cutline.plan("model.py:tiny_model", size="32"',
    r"timm:[\w.]+": "model.py:tiny_model --size 32",
    r"facebook/detr-resnet-50 --size 320": "small --size 32",
    r"rtsp://(\w+).local/stream": r"\1.mp4",
    r"--after layer3": "--after 0 --channels 8 --steps 50",
    r"layer3.encoder": "0.encoder",
}
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="the example uses curl")


@pytest.fixture
def reader(cli, capsys, fresh_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for folder in ("photos", "cutline/assets"):
        Path(folder).mkdir(parents=True)
    for copy in ("cutline/assets/chelsea.png", "cat.jpg"):
        shutil.copy(ROOT / "cutline/assets/chelsea.png", copy)
    for index in range(24):
        Image.fromarray(scene(index, 90, 120)).save(f"photos/{index}.jpg")
    Path("model.py").write_text("from tests.zoo import tiny_model")
    with Reader(cli, capsys) as made:
        yield made


def guide(name):
    text = (GUIDES / f"{name}.md").read_text(encoding="utf-8")
    for real, small in SMALL.items():
        text = re.sub(real, small, text)
    return text


def test_the_readmes_first_program_runs_after_its_quick_start(reader):
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    reader.follow(text)
    assert reader.printed[-1] == blocks("text", text)[0]


def test_the_demo_finds_the_cat_at_both_cuts(cli, fresh_home):
    printed = cli("demo").stdout
    assert printed.count(" cat (") == 2
    assert "hooks on the device, walker on the server" in printed


def test_where_to_cut(reader):
    reader.follow(guide("where-to-cut"))
    assert reader.printed[0].startswith("3g: ") and "a server 10 times faster" in reader.printed[0]
    rows = list(csv.DictReader(Path("cuts.csv").read_text().splitlines()))
    assert reader.printed[-1].startswith(f"{len(rows)} cuts.")
    assert Path("resnet18.html").exists() and Path("cuts.html").exists()


def test_own_model(reader):
    exec(blocks("python", guide("own-model"))[0], scope := {})
    torch.save(scope["Net"]().state_dict(), "best.pt")
    reader.follow(guide("own-model"))
    best, expected = reader.names["best"], reader.names["model"].eval()(reader.names["example"])[0].softmax(0)
    assert reader.printed[0] == blocks("text", guide("own-model"))[0]
    assert best.label == ["cat", "dog", "hen"][expected.argmax()]
    assert best.score == pytest.approx(expected.max().item(), abs=1e-4)


@pytest.mark.skipif(not shutil.which("openssl"), reason="the guide makes a certificate")
def test_two_machines(reader, cli):
    reader.follow(guide("two-machines"))
    assert reader.printed[-3].startswith("cutline/assets/chelsea.png: ") and Path("cert.pem").exists()
    reader.server.close()
    alone = cli("infer", "cat.jpg", "--server", reader.server.url, "--model", "resnet18", "--json")
    assert json.loads(alone.stdout)["top"][0]["index"] == reader.names["best"].index


def test_cameras(reader):
    for name in ("clip", "door", "till"):
        write_clip(Path(f"{name}.mp4"), 3)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_indices=[1])
    sizes = dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 8)
    sizes |= {"encoder_layers": 1, "decoder_layers": 1, "num_queries": 3}
    config = transformers.DetrConfig(backbone_config=backbone, id2label={0: "person", 1: "dog"}, **sizes)
    for part in (transformers.DetrForObjectDetection(config), transformers.DetrImageProcessor()):
        part.save_pretrained("small")
    reader.follow(guide("cameras").partition("## Count people")[0])  # test_examples.py runs that one
    stored, inferred = Path("people.jsonl").read_text().splitlines(), reader.printed[-1].splitlines()
    assert {json.loads(line)["source"] for line in stored} == {"door", "till"}
    assert {json.loads(line)["source"] for line in inferred} == {"door.mp4", "till.mp4"}


def test_drafts(reader):
    reader.follow(guide("drafts"))
    assert Path("bundles/resnet18/calibration.json").exists() and reader.names["prediction"].top


def test_privacy(reader):
    reader.follow(guide("privacy"))
    assert reader.names["prediction"].result.cut != "input"
    assert "keep_input" in Path("privacy.html").read_text(encoding="utf-8")


@needs_curl
def test_fleet(reader):
    torch.save(zoo.tiny_model(1).state_dict(), "retrained.pt")
    reader.follow(guide("fleet"))
    devices, rolled_out, rolled_back = (json.loads(one) for one in reader.printed if one[:1] in ("[", "{"))
    assert [one["name"] for one in devices] == ["gate-camera", "shop-box"]
    assert rolled_out["old_versions"] == [rolled_back["fingerprint"]] != [rolled_out["fingerprint"]]


def test_bottleneck(reader, monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: small_model())
    reader.follow(guide("bottleneck"))
    compared, evaluated = reader.printed
    assert re.search(r"bottleneck +0.encoder +q4", compared) and re.search(r"0.encoder +q4", evaluated)


def test_the_clients_examples_run(server, reader):
    reader.names |= {"url": server.url, "cutline": cutline}
    for title in ("Without torch", "With asyncio"):
        reader.follow(section("reference/client.md", title).replace("resnet18", "tiny"))
    assert reader.names["classes"] == [reader.names["scores"].argmax()] * 2


@needs_curl
def test_the_examples_for_other_clients_run(server, reader):
    reader.server = server
    reader.follow(section("reference/server.md", "Other clients").replace("classifier", "tiny"))
    assert (len(json.loads(reader.printed[0])["top"]), reader.names["scores"].shape) == (1, (1, 10))


def test_every_guide_is_followed_and_they_stay_short():
    pages = list(GUIDES.glob("*.md"))
    assert [page.name for page in pages if f"test_{page.stem.replace('-', '_')}" not in globals()] == []
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) < 9000


def _anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_resolves():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
            target = page.parent / (file or page.name)
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")
    assert broken == []


def test_the_files_that_the_manual_and_the_source_name_exist():
    packages = ("cutline", "edge_client", "cloud_server", "dag", "shared", "benchmarks")
    sources = [file for package in packages for file in (ROOT / package).rglob("*.py")]
    named = re.compile(rf"(?<![\w/])(?:docs|{'|'.join(packages)})/[\w/-]+\.(?:md|py)\b")
    paths = {path for file in PAGES + sources for path in named.findall(file.read_text(encoding="utf-8"))}
    assert paths and sorted(path for path in paths if not (ROOT / path).exists()) == []
