import csv
import json
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from cutline.files.inputs import PHOTO
from cutline.server_process import ServerProcess
from shared.media.photos import preprocessed
from tests import zoo


@pytest.fixture
def tiny_at(server):
    return "--server", server.url, "--model", "tiny"


def lines_of(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_help_does_not_import_torch():
    code = (
        "import sys, cutline.cli as c\n"
        "for a in ([], ['infer'], ['serve']): c.app([*a, '--help'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    assert (
        "--keep-input"
        in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


def test_one_bad_file_does_not_lose_the_others(cli, tiny, tiny_at, tmp_path):
    Image.open(PHOTO).save(tmp_path / "a.JPG")
    (tmp_path / "b.jpg").write_text("not a photo")
    np.save(tmp_path / "c.npy", np.zeros((1, 5, 32, 32)))
    np.save(tmp_path / "d.npy", zoo.image(4)[0].double().numpy())
    result = cli("infer", tmp_path, *tiny_at, "--json", "--cut", "block")
    photo, array = lines_of(result)
    assert result.returncode == 1
    assert [name in result.stderr for name in ("b.jpg", "c.npy", "Traceback")] == [True, True, False]
    assert photo.keys() == {
        "source",
        "file",
        "top",
        "cut",
        "codec",
        "bytes_sent",
        "ran_locally",
        "redone",
        "version",
        "latency_ms",
    }
    for line, x in (
        (photo, preprocessed(tiny.manifest.preprocess, Image.open(tmp_path / "a.JPG"))),
        (array, zoo.image(4)),
    ):
        score, index = zoo.tiny_model()(torch.as_tensor(x)).softmax(1).max(1)
        assert line["top"][0] == {
            "index": index.item(),
            "label": zoo.LABELS[index],
            "score": pytest.approx(score.item(), abs=1e-4),
        }
        assert (line["cut"], line["ran_locally"]) == ("block", False)


def test_a_model_of_ones_own_from_file_to_answer(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def make(): return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 10 * 10, 2))\n"
    )
    model = torch.nn.Sequential(
        torch.nn.Conv2d(1, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(400, 2)
    )
    torch.save(
        {"net": {f"module.{key}": value for key, value in model.state_dict().items()}}, tmp_path / "best.t7"
    )
    (tmp_path / "labels.txt").write_text("猫\n狗\n", encoding="utf-8")
    own = f"{tmp_path / 'net.py'}:make", "--weights", tmp_path / "best.t7"
    flags = (
        "--input-shape",
        "1x1x12x12",
        "--mean",
        "0.5",
        "--std",
        "0.25",
        "--labels",
        tmp_path / "labels.txt",
    )
    assert cli("prepare", *own, *flags, "--out", tmp_path / "own").returncode == 0
    pixels = np.asarray(Image.open(PHOTO).convert("L").resize((12, 12), Image.BILINEAR))
    expected = model((torch.tensor(pixels)[None, None] / 255 - 0.5) / 0.25).detach()
    with ServerProcess(tmp_path / "own") as server:
        at = "--server", server.url, "--model", "own", "--cut", "1"
        result = cli("infer", PHOTO, *at, "--source", *own, "--out", tmp_path / "scores.npy")
        assert f": {'猫狗'[expected.argmax()]} (" in result.stdout and "cut 1" in result.stdout
        zoo.assert_same(torch.from_numpy(np.load(tmp_path / "scores.npy")), expected)
        torch.nn.init.zeros_(model[0].bias)
        torch.save(model.state_dict(), tmp_path / "best.t7")
        assert "weights differ" in cli("infer", PHOTO, *at, "--source", *own).stderr


def test_profile_then_plan_with_and_without_a_server(cli, tiny, tiny_at, tmp_path):
    profile = json.loads(
        cli(
            "profile", *tiny_at, "--edge", "desk", "--device", "cpu", "--json", "--csv", tmp_path / "d.csv"
        ).stdout
    )
    costs = {layer["name"]: layer for layer in profile["layers"]}
    assert list(costs) == tiny.graph.layers
    assert costs["block.conv1"]["time_ms"] > 0 == costs["block.bn"]["time_ms"]  # fused
    assert (costs["fc"]["output_bytes"], costs["fc"]["weight_bytes"]) == (40, 680)
    assert (
        "block.conv1" in cli("profile", tiny.folder, "--engine", "walker", "--csv", tmp_path / "s.csv").stdout
    )

    served = json.loads(
        cli("plan", *tiny_at, "--edge", "desk", "--link", "3G", "--max-memory-mb", 0.05, "--json").stdout
    )
    tables = (
        "--dag",
        tiny.folder / "dag",
        "--device-costs",
        tmp_path / "d.csv",
        "--server-costs",
        tmp_path / "s.csv",
    )
    offline = json.loads(
        cli(
            "plan", *tables, "--bandwidth-mbps", 1.1, "--rtt-ms", 100, "--max-memory-mb", 0.05, "--json"
        ).stdout
    )
    assert (served["cut"], served["codec"], served["edge"]) == ("input", "pixels", "desk")
    assert (offline["cut"], offline["codec"]) == ("input", "pixels")
    assert "All on the device" in cli("plan", *tiny_at, "--edge", "desk", "--link", "4g").stdout


def test_a_plans_layer_map_names_its_cut_in_every_command(cli, tiny_at):
    assert cli("profile", *tiny_at, "--edge", "mapped").returncode == 0
    ask = "plan", *tiny_at, "--edge", "mapped", "--link", "4g", "--json", "--cut"
    plan = json.loads(cli(*ask, "block").stdout)
    layer_map = json.dumps(plan["layer_states"])
    assert json.loads(cli(*ask, layer_map).stdout)["cut"] == plan["cut"]
    assert lines_of(cli("infer", PHOTO, *tiny_at, "--json", "--cut", layer_map))[0]["cut"] == plan["cut"]
    assert "is not JSON" in cli(*ask, "{'block': 1}").stderr


def test_no_command_overwrites_its_input(cli, tiny, tiny_at, tmp_path):
    bundle = shutil.copytree(tiny.folder, tmp_path / "bundle")
    code, weights, photo = bundle / "net.py", tmp_path / "best.pt", shutil.copy(PHOTO, tmp_path / "a.png")
    code.write_text("from tests.zoo import tiny_model\n")
    torch.save(zoo.tiny_model().state_dict(), weights)
    source, layer = f"{code}:tiny_model", next(bundle.glob("layers/*"))
    for victim, arguments in (
        (weights, ("infer", PHOTO, *tiny_at, "--source", source, "--weights", weights, "--out", weights)),
        (code, ("prepare", source, "--input-shape", "1,3,32,32", "--out", bundle)),
        (photo, ("bench", *tiny_at, "--inputs", tmp_path, "--csv", photo)),
        (layer, ("profile", bundle, "--csv", layer)),
    ):
        before = victim.read_bytes()
        result = cli(*arguments)
        assert result.returncode == 1 and str(victim) in result.stderr
        assert victim.read_bytes() == before


def test_bench_measures_each_cut_through_the_link(cli, tiny_at, tmp_path):
    (tmp_path / "lte.up").write_text("".join(f"{ms}\n" for ms in range(1, 50)))
    links = "--bandwidth-mbps", 4, "--rtt-ms", 20, "--trace", tmp_path / "lte.up"
    result = cli(
        "bench",
        *tiny_at,
        *links,
        "--cuts",
        "input,block",
        "--codec",
        "raw",
        "--repeats",
        2,
        "--json",
        "--csv",
        tmp_path / "rows.csv",
    )
    report = json.loads(result.stdout)
    rows = {(row["link"], row["cut"]): row for row in report["rows"]}
    assert [cut for link, cut in rows if link == "lte.up"] == ["input", "block", "output", "auto"]
    assert [row["cut"] for row in report["chosen"]] == ["output", "output"]
    block = rows["4mbps-20ms", "block"]
    assert 16384 < block["bytes_sent"] < 17000
    assert block["p95_ms"] >= block["p50_ms"] > 20 + 16384 * 8 / 4000  # the link's own time is a floor
    with (tmp_path / "rows.csv").open(newline="", encoding="utf-8-sig") as file:
        assert [row["cut"] for row in csv.DictReader(file)] == [cut for _, cut in rows]


def test_each_mistake_gets_one_line(cli, tiny, tiny_at, tmp_path, fresh_home):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        down = f"127.0.0.1:{unused.getsockname()[1]}"
        mistakes = {
            "Is cutline serve running": ("infer", PHOTO, "--server", down, "--model", "tiny"),
            "Did you mean 'tiny'": ("infer", PHOTO, *tiny_at[:3], "tini"),
            "Did you mean 'block'": ("infer", PHOTO, *tiny_at, "--cut", "blok"),
            "resnet18": ("prepare", "torchvision:resnet81", "--out", tmp_path / "m"),
            "is not a bundle": ("serve", tmp_path, "--port", 0),
            "above zero": ("plan", *tiny_at, "--bandwidth-mbps", 0, "--rtt-ms", 1),
            "cutline profile": ("plan", *tiny_at, "--link", "4g", "--edge", "stranger"),
            "Unknown link": ("bench", *tiny_at, "--link", "5g"),
            "holds no photos": ("calibrate", tiny.folder, tiny.folder / "layers"),
            "is not overwritten": ("profile", tiny.folder, "--csv", tiny.folder / "dag"),
        }
        for message, arguments in mistakes.items():
            result = cli(*arguments)
            assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
            assert message in result.stderr
