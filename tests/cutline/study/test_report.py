"""The files that `plan` and `bench` write for a real model and a real server."""

import base64
import csv
import io
import re
import shlex
import sys
from html import unescape

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import cutline
from cutline.files.inputs import PHOTO
from cutline.server_process import ServerProcess
from dag.planning.costs import bundle_costs
from tests import zoo
from tests.dag.tables.test_tables import TABLE


def saved(found, folder):
    found.save(folder / "report.html")
    return unescape((folder / "report.html").read_text(encoding="utf-8"))


def frames(page):
    """For each cut in the strip: its picture or None, its score, and whether keep_input allows it."""
    found = {}
    for figure in re.findall(r"<figure.*?</figure>", page):
        data, (cut, score) = (
            re.search('base64,([^"]*)', figure),
            re.search(r"<b>(.*)</b><br>score ([\d.]+)", figure).groups(),
        )
        found[cut] = (
            data and Image.open(io.BytesIO(base64.b64decode(data[1]))),
            float(score),
            "allows" in figure,
        )
    return found


def likeness(one, other):
    greys = (np.array(ImageOps.fit(image, (16, 16)).convert("L")).ravel() for image in (one, other))
    return np.corrcoef(*greys)[0, 1]


def test_plan_saves_every_cut_and_a_strip_of_the_bundled_photo(cli, tiny, tmp_path):
    files = "--csv", tmp_path / "a.csv", "--report", tmp_path / "a.html", "--plot", tmp_path / "a.pdf"
    ran = cli("plan", tiny.folder, "--link", "4g", "--cuts", "all", "--server-speedup", 8, *files)
    assert ran.returncode == 0 and "a server 8 times faster" in ran.stdout, ran.stderr
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [row["cut"] for row in rows] == tiny.cuts and {row["basis"] for row in rows} == {"predicted"}
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    page = unescape((tmp_path / "a.html").read_text(encoding="utf-8"))
    command = shlex.split(re.search("<dt>Command</dt><dd>(.*?)</dd>", page)[1])
    assert command == [
        "cutline",
        "plan",
        str(tiny.folder),
        "--link",
        "4g",
        "--server-speedup",
        "8",
        "--cuts",
        "all",
    ]
    assert "(1, 3, 32, 32) in float32, 12.3 kB" in page and page.count("<dd>This machine") == 2
    strip, hiding = frames(page), bundle_costs(tiny).hiding(())
    assert "The photo is Cutline's own" in page and "your own inputs" not in page
    with Image.open(PHOTO) as photo:
        assert likeness(strip["input"][0], photo) > 0.98 and likeness(strip["stem"][0], photo) > 0.8
    for cut, (_, score, is_allowed) in strip.items():
        crossing = tiny.cut(cut).crossing
        assert score == max(share for value in crossing for share in [0, *tiny.info(value).leaks.values()])
        assert is_allowed == (not any(map(hiding.exposes, crossing)))
    assert {is_allowed for *_, is_allowed in strip.values()} == {True, False}


def test_a_bench_scales_the_server_and_its_report_holds_the_users_photo_and_no_secret(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr("shared.messages._BUSY_SHARE", 0)
    Image.linear_gradient("L").save(tmp_path / "mine.png")
    (tmp_path / "broken.png").write_text("no photo")
    with ServerProcess(tiny.folder, "--token", "hunter2") as server:
        asked = {"server": server.url, "token": "hunter2", "link": "lan", "cuts": "input", "repeats": 2}
        found = cutline.bench("tiny", **asked, server_speedup=0.001, inputs=tmp_path)
        page = saved(found, tmp_path)
    remote, local = found
    assert (remote["basis"], local["basis"], remote["server_speedup"]) == ("scaled", "measured", 0.001)
    assert remote["p50_ms"] > remote["server_ms"] > 10  # the server's compute takes over 10 microseconds
    assert found.verdicts[0].cut == "output" and "scaled" in found.summary[0]
    assert "hunter2" not in page and f"--model tiny --server {server.url}" in page
    assert "other programs used" in page and "Skipped:" in page and "holds one of your own inputs" in page
    assert likeness(frames(page)["stem"][0], Image.linear_gradient("L")) > 0.8
    assert "No photo could be rebuilt. Cannot reach the server" in saved(found, tmp_path)


def test_a_password_in_the_address_stays_out_of_the_report(cli, server, tmp_path, monkeypatch):
    cli("profile", "--server", server.url, "--model", "tiny", "--edge", "pi")
    found = cutline.plan("tiny", server=server.url.replace("://", "://me:hunter2@"), edge="pi", link="4g")
    monkeypatch.setitem(sys.modules, "dag.privacy.rebuilding", None)
    page = saved(found, tmp_path)
    assert "hunter2" not in page and server.url in page and "The device pi." in page
    assert "No photo could be rebuilt. This needs" in page


def test_no_photo_is_rebuilt_until_a_report_is_asked_for(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("dag.privacy.runs.captured_run", pytest.fail)
    cutline.plan(tiny, link="4g").save(tmp_path / "a.csv")
    words = cutline.prepare(torch.nn.Linear(4, 2), (torch.ones(1, 4),), tmp_path / "flat")
    assert "The model takes no picture" in saved(cutline.plan(words, link="4g"), tmp_path)


def test_under_keep_input_a_bench_of_every_cut_runs_only_those_that_hide_it(server):
    asked = {"server": server.url, "link": "lan", "repeats": 1, "inputs": zoo.image()}
    found = cutline.bench("tiny", **asked, cuts="all", keep_input=True)
    assert found[0]["breaks"] == "keep_input" and all(row["measured"] != bool(row["breaks"]) for row in found)


@pytest.mark.parametrize("command", ["plan", "bench"])
@pytest.mark.parametrize("flag", ["--report", "--csv", "--plot"])
def test_a_file_that_cannot_be_written_is_refused_before_the_run(cli, command, flag, tmp_path):
    """The model does not exist, so any later refusal would name that."""
    (tmp_path / "folder.png").mkdir(), (tmp_path / "file").touch()
    other = "--csv" if flag != "--csv" else "--report"
    for more, cause in (
        ([tmp_path / "folder.png"], "is a folder"),
        ([tmp_path / "file" / "below" / "a.png"], "is no folder"),
        ([tmp_path / "a.png", other, tmp_path / "a.png"], "two outputs"),
    ):
        ran = cli(command, "missing", flag, *more)
        assert ran.returncode == 1 and cause in ran.stderr


@pytest.mark.parametrize("study", [cutline.plan, cutline.bench])
@pytest.mark.parametrize("times", [0, -2, float("nan"), float("inf"), "fast"])
def test_a_bad_server_speedup_is_refused_at_once(study, times):
    with pytest.raises(cutline.CutlineError, match="server_speedup"):
        study("missing", server_speedup=times)


def test_a_plan_from_cost_tables_has_a_report_too(tmp_path):
    (tmp_path / "dag").write_text("input conv\nconv fc\nfc")
    (tmp_path / "costs.csv").write_text(TABLE)
    tables = {"dag": tmp_path / "dag", "costs": tmp_path / "costs.csv"}
    page = saved(cutline.plan(**tables, bandwidth_mbps=8, rtt_ms=0), tmp_path)
    assert "--bandwidth-mbps 8 --rtt-ms 0 " in page and "524.3 kB" in page and "hold no weights" in page
    with pytest.raises(cutline.CutlineError, match="only one of the two"):
        cutline.plan(**tables, cut="conv", cuts="all")
