"""`keep_input` on what was stored before cuts were measured. `birds` shows the picture up to its pooling."""

import hashlib
import json
import os
import shutil
import socket
from pathlib import Path

import httpx
import pytest
import torch

import cutline
from cloud_server.models.folders import KeptBundle
from cutline.server_process import ServerProcess
from dag.bundle.reader import Bundle
from dag.planning.costs import bundle_costs
from dag.planning.planner import Planner
from shared.options import Goal
from tests import zoo

V3 = Path(__file__).parent / "v3"
SLOW = {"link": "lan", "slowdown": 1e4, "keep_input": True}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    home = shutil.copytree(V3 / "server", tmp_path_factory.mktemp("server") / "home")
    with ServerProcess(V3 / "birds", V3 / "words", env={**os.environ, "CUTLINE_HOME": str(home)}) as server:
        yield server.url


@pytest.mark.parametrize(("name", "hidden"), [("birds", {"pool", "flat"}), ("words", {"act"})])
def test_a_server_offers_only_cuts_that_hide_the_input(url, name, hidden):
    plan = httpx.get(f"{url}/partition/best", params=SLOW | {"model": name, "runners_up": 99}).json()
    assert {one["cut"] for one in (plan, *plan["runners_up"]) if not one["breaks"]} == hidden | {"output"}


def test_no_draft_and_no_redo_is_planned_at_a_calibrated_cut_that_shows_the_picture(url):
    query = SLOW | {"model": "birds", "min_agreement": 0.8, "runners_up": 99}
    plan = httpx.get(f"{url}/partition/best", params=query).json()
    passes = [
        one
        for choice in (plan, *plan["runners_up"])
        if not choice["breaks"]
        for one in (choice, choice["redo"])
    ]
    assert {one["cut"] for one in passes if one} <= {"pool", "flat", "output"}


def test_a_device_is_told_and_still_runs_a_cut_that_it_names(url, fresh_home):
    with pytest.raises(cutline.CutlineError, match=r"nearest, the cut '(pool|flat)'"):
        cutline.connect(url, "birds", keep_input=True, max_memory_mb=0.03)
    with cutline.connect(url, "birds", keep_input=True, cut="conv1", fallback=False) as split:
        assert split.run(zoo.image()).cut == "conv1"


def test_the_folder_is_left_alone_and_the_figures_are_kept_for_the_next_start(fresh_home, monkeypatch):
    stored = {path: path.read_bytes() for path in (V3 / "birds").rglob("*") if path.is_file()}
    first = KeptBundle(V3 / "birds")
    assert {path: path.read_bytes() for path in (V3 / "birds").rglob("*") if path.is_file()} == stored
    assert first.fingerprint == Bundle(V3 / "birds").fingerprint and first.calibration().samples == 120
    (kept,) = fresh_home.glob("leaks/*.json")
    kept.write_text("[{}]")
    assert KeptBundle(V3 / "birds").served_manifest == first.served_manifest
    monkeypatch.delattr("cloud_server.models.leaks.record_leaks")
    for folder in (V3 / "birds", first.copy):
        assert KeptBundle(folder).served_manifest == first.served_manifest


def test_a_device_that_starts_offline_from_an_old_cache_sends_nothing_until_it_is_told(fresh_home):
    shutil.copytree(V3 / "device", fresh_home)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        note = fresh_home / "servers" / "words.json"
        note.rename(note.with_stem(hashlib.sha256(f"{url} words".encode()).hexdigest()[:32]))
        with cutline.connect(url, "words", edge="golden", keep_input=True) as split:
            result = split.run(torch.tensor([[3, 14]]))
    assert result.cut == "output"
    planner = Planner(bundle_costs(Bundle(V3 / "words")), Goal(keep_input=True))
    assert {plan.first.cut for plan in planner.allowed} == {"output"}


def test_a_stored_table_plans_no_inner_cut_and_says_why(cli):
    tables = ["--device-costs", V3 / "profile.csv", "--server-costs", V3 / "profile.csv"]
    flags = ["--link", "lan", "--slowdown", 10_000, "--keep-input", "--json"]
    printed = cli("plan", "--dag", V3 / "birds" / "dag", *tables, *flags).stdout
    assert "What each cut hides was not measured" in printed and json.loads(printed)
