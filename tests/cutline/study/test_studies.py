"""`bench`, `plan` and `calibrate` with no server of the user's, from the command line and from Python."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from functools import partial
from html import unescape

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
import typer.main
from torch.utils.data import DataLoader, TensorDataset

import cutline
from cutline.calibration.samples import samples_from
from cutline.cli import app
from cutline.files.inputs import PHOTO
from cutline.server_process import ServerProcess
from shared.options import LINKS
from tests import zoo


@pytest.fixture
def source(tmp_path):
    (tmp_path / "net.py").write_text("from tests.zoo import tiny_model\n")
    return f"{tmp_path / 'net.py'}:tiny_model"


@pytest.fixture
def bundle(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "tiny")


def test_bench_takes_a_source_leads_with_the_verdict_and_leaves_nothing(cli, source, tmp_path, fresh_home):
    page = tmp_path / "report.html"
    ran = cli(
        "bench", source, "--size", 32, "--link", "3G,wifi", "--link", "lan", "--repeats", 2, "--report", page
    )
    assert ran.returncode == 0, ran.stderr
    verdicts = ran.stdout.splitlines()[:3]
    assert [line.partition(":")[0] for line in verdicts] == ["3g", "wifi", "lan"]
    assert (
        verdicts[0].startswith("3g: All on the device, in ") and "as fast as all on the server" in verdicts[0]
    )
    assert "not run" in ran.stdout and "Both ends are this machine." in ran.stdout
    html = page.read_text(encoding="utf-8")
    assert all(line in unescape(html) for line in verdicts) and "Hardware and method" in html
    assert (
        re.findall(r'(?:src|href)="(.{5})', html).count("data:") == html.count("<img") > 4
        and "href" not in html
    )
    assert not [path for path in fresh_home.rglob("*") if path.is_file()]


def test_named_cuts_are_run_and_the_result_goes_into_pandas(tiny, tmp_path):
    found = cutline.bench(tiny, link="3g", cuts="input,block", repeats=1, codec="raw", inputs=[zoo.image()])
    table = pd.DataFrame(found).set_index("cut")
    assert list(table.index) == ["input", "block", "output"] and table["measured"].all()
    assert table.loc["block", "upload_ms"] > 0.8 * LINKS["3g"].upload_ms(
        16384
    )  # and not booked as a round trip
    (verdict,) = pd.DataFrame(found.verdicts).itertuples()
    assert verdict.gain_on_remote == table.loc["input", "p50_ms"] / table.loc["output", "p50_ms"]
    assert "<table>" in found._repr_html_() and repr(found).startswith(verdict.text)
    found.model = found.summary[0] = "<script>"
    found.save(tmp_path / "a.html")
    assert "<script>" not in (tmp_path / "a.html").read_text(encoding="utf-8") + found._repr_html_()


def test_plan_answers_for_every_link(cli, tiny):
    plans = json.loads(
        cli("plan", tiny.folder, "--link", "3g,4g", "--link", "lan", "--slowdown", 1e4, "--json").stdout
    )
    assert [plan["link"]["rtt_ms"] for plan in plans] == [100, 50, 1]
    assert [plan["verdict"]["cut"] for plan in plans] == [plan["cut"] for plan in plans]
    found = cutline.plan(tiny, link=["3g"], keep_input=True)
    assert found.verdicts[0].plan == "all on the device" and "ruled out by keep_input" in repr(found)
    assert pd.DataFrame(found)["chosen"].sum() == 1


def test_the_advice_for_a_missing_profile_works_when_it_is_followed(cli, server):
    ask = "plan", "--server", server.url, "--model", "tiny", "--edge", "new one", "--link", "4g"
    advice = cli(*ask).stderr.partition("run: cutline ")[2]
    assert cli(*shlex.split(advice)).returncode == 0
    assert cli(*ask).stdout.startswith("4g: All on the device")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_an_interrupted_bench(tiny, ending):
    command = [
        sys.executable,
        "-m",
        "cutline",
        "bench",
        os.fspath(tiny),
        "--link",
        "3g",
        "--cuts",
        "input",
        "--repeats",
        "9999",
    ]
    unignored = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits it ignored
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=unignored) as bench:
        try:
            zoo.eventually(
                lambda: len(psutil.Process(bench.pid).children()) == 2, 120
            )  # the server and the link
            children = psutil.Process(bench.pid).children()
        finally:
            bench.send_signal(ending)
        try:
            assert "Traceback" not in bench.communicate(timeout=60)[1]
        finally:
            bench.kill()
    zoo.eventually(
        lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in children)
    )


def test_samples_are_the_same_however_they_are_given(tiny, tmp_path):
    stack = torch.randn(6, 3, 32, 32)
    np.save(tmp_path / "stack.npy", stack.double().numpy())
    name = tiny.manifest.signature.names[0]
    for given in (
        stack,
        stack.numpy(),
        stack[:, None],
        list(stack),
        list(stack.split(1)),
        tmp_path / "stack.npy",
        str(tmp_path),
        TensorDataset(stack, torch.arange(6)),
        DataLoader(TensorDataset(stack, torch.arange(6)), batch_size=4),
        DataLoader([{name: row, "labels": 0} for row in stack], batch_size=4),
    ):
        assert torch.equal(torch.stack([leaf for (leaf,) in samples_from(tiny, given, 100)]), stack[:, None])
    assert torch.equal(torch.cat([leaf for (leaf,) in samples_from(tiny, stack, 2)]), stack[[0, 5]])
    assert len(samples_from(tiny, [PHOTO, str(PHOTO)], 100)) == 2
    for bad, cause in (
        ([], "no samples"),
        (3, "a int"),
        ([{"image": stack}], "lacks"),
        (stack[:, :2], "shape"),
    ):
        with pytest.raises(cutline.CutlineError, match=cause):
            samples_from(tiny, bad, 100)


def test_calibrate_ends_with_its_verdict_and_keeps_the_full_table_behind_a_flag(cli, bundle, tmp_path):
    found = cutline.calibrate(
        bundle, DataLoader(TensorDataset(torch.randn(30, 3, 32, 32)), batch_size=8), cuts="block"
    )
    assert found.calibration.samples == 30 and {"cut", "codec", "agreement"} < set(pd.DataFrame(found))
    np.save(tmp_path / "stack.npy", torch.randn(20, 3, 32, 32).numpy())
    short, full = (
        cli("calibrate", bundle, tmp_path / "stack.npy", "--cuts", "block", *more).stdout
        for more in ((), ["--all"])
    )
    assert short.startswith("Calibrated tiny on 20 samples.") and "interval" not in short
    assert "95% interval" in full and full.endswith(short)


def test_every_help_has_an_example_that_parses_and_plain_names_for_its_values(cli):
    def leaves(group, words=()):
        for name, command in group.commands.items():
            yield from (
                leaves(command, (*words, name))
                if hasattr(command, "commands")
                else [((*words, name), command)]
            )

    for words, command in leaves(typer.main.get_command(app)):
        shown = cli(*words, "--help").stdout
        assert "Example:" in shown and not re.search(
            r"<\w+( range)?>|\b(TEXT|INTEGER|FLOAT|PATH)\b", shown
        ), shown
        for example in command.epilog.split("\n\n")[1:]:
            typed = shlex.split(example.partition(f"cutline {' '.join(words)}")[2].partition(">")[0])
            assert command.make_context(words[-1], typed).args == []


def test_a_request_past_the_servers_limit_is_named_as_the_cause(cli, tiny):
    with ServerProcess(tiny.folder, "--max-body-mb", 0.01) as small:
        ran = cli(
            "infer", PHOTO, "--server", small.url, "--model", "tiny", "--cut", "block", "--codec", "raw"
        )
    assert "over the limit of 10,000 bytes" in ran.stderr and "no answer" not in ran.stdout + ran.stderr


def test_prepare_asks_for_no_flag_that_was_given(cli, source, tmp_path):
    prepare = "prepare", "--out", tmp_path / "out"
    ran = cli(*prepare, source, "--input-shape", "1,4,32,32", "--example", PHOTO)
    assert "is no photo" in ran.stderr and "--size" not in ran.stderr
    assert "Add --size" in cli(*prepare, source, "--example", PHOTO).stderr
    assert "--layers needs --dag" in cli(*prepare, "--layers", tmp_path / "layers").stderr
