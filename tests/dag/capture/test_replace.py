"""Preparing over a bundle loses nothing that `prepare` did not write, however it ends."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cutline
from dag.bundle.reader import Bundle
from dag.bundle.writer import staged
from tests import zoo


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.readlink()
        if path.is_symlink()
        else path.is_dir() or path.read_bytes()
        for path in folder.rglob("*")
    }


@pytest.fixture
def out(tiny, tmp_path):
    out = shutil.copytree(tiny.folder, tmp_path / "served" / "tiny")
    (out / "runs" / "empty").mkdir(parents=True)
    (tmp_path / "photos").mkdir()
    for name in ("notes.txt", ".hidden", "runs/1.csv", "layers/mine.pkl", "../../photos/cat.jpg"):
        (out / name).write_text(name)
    for name, target in {"photos": "../../photos", "latest": "runs/1.csv", "gone": "nowhere"}.items():
        (out / name).symlink_to(target)
    return out


def replace_with(bundle, out):
    with staged(out) as draft:
        shutil.copytree(bundle.folder, draft, dirs_exist_ok=True)


def refuse(*_, **__):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("links", [True, False], ids=["hard links", "none"])
def test_everything_else_in_the_folder_stays(out, tiny, retrained, links, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "link", refuse)
    out.chmod(0o750)
    others = {name: held for name, held in contents(out).items() if name not in contents(tiny.folder)}
    replace_with(retrained, out)
    assert contents(out) == contents(retrained.folder) | others
    assert (out / "photos" / "cat.jpg").exists() and out.stat().st_mode & 0o777 == 0o750
    assert list(out.parent.iterdir()) == [out]


def test_the_old_layers_go_and_a_file_in_the_new_ones_way_gets_another_name(out, capsys, monkeypatch):
    (out / "layers" / "0.pkl").write_text("mine")
    with (out / "dag").open("a") as file:
        file.write("# my remark\n")
    monkeypatch.chdir(out)
    bundle = cutline.prepare(torch.nn.Sequential(torch.nn.Linear(2, 2)), (torch.ones(1, 2),), ".")
    bundle.fetch(bundle.manifest.files)
    assert {path.name for path in (out / "layers").iterdir()} == {"0.pkl", "0.old.pkl", "mine.pkl"}
    assert (out / "layers" / "0.old.pkl").read_text() == "mine" and "remark" in (out / "dag.old").read_text()
    assert "as 0.old.pkl" in (said := capsys.readouterr().err) and "as dag.old" in said


def test_a_calibration_stays_while_it_holds_and_is_then_set_aside(
    tiny, retrained, out, cli, tmp_path, capsys
):
    (samples := tmp_path / "samples").mkdir()
    for seed in range(4):
        np.save(samples / f"{seed}.npy", zoo.image(seed).numpy())
    assert cli("calibrate", out, samples).returncode == 0
    measured = (out / "calibration.json").read_bytes()
    replace_with(tiny, out)
    assert Bundle(out).calibration() and (out / "calibration.json").read_bytes() == measured
    (out / "calibration.old.json").write_text("an earlier one")
    replace_with(retrained, out)
    assert Bundle(out).calibration() is None and "calibration.old1.json" in capsys.readouterr().err
    assert (out / "calibration.old1.json").read_bytes() == measured
    assert (out / "calibration.old.json").read_text() == "an earlier one"


_KILLED = """
import itertools, os, pathlib, shutil, sys
from dag.bundle.writer import staged

source, folder, sys.platform = sys.argv[1:]
for last in itertools.count():
    out = shutil.copytree(folder, pathlib.Path(folder).parent / str(last) / "tiny", symlinks=True)
    if not os.fork():
        steps = itertools.count()
        with staged(out) as draft:
            shutil.copytree(source, draft, dirs_exist_ok=True)
            changes = ("os.rename", "os.link", "os.mkdir", "os.rmdir", "os.remove")
            sys.addaudithook(lambda event, _: event in changes and next(steps) == last and os._exit(9))
        os._exit(0)
    if not os.wait()[1]:
        break
    assert last < 200
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and needs the exchange of two folders")
@pytest.mark.parametrize("platform", ["linux", "darwin"], ids=["one step", "two renames"])
def test_a_kill_at_any_step_leaves_one_whole_bundle_and_the_users_files(out, retrained, platform):
    old = contents(out)
    subprocess.run([sys.executable, "-c", _KILLED, retrained.folder, out, platform], check=True)
    states = []
    for left in out.parent.glob("[0-9]*"):
        assert (left / "tiny").exists() or platform != "linux"
        with staged(left / "another"):  # which sweeps
            pass
        states.append(contents(left / "tiny"))
    new = old | contents(retrained.folder)
    assert old in states and new in states and all(state in (old, new) for state in states)


def test_a_failed_rename_puts_the_old_bundle_back(out, retrained, monkeypatch):
    before, rename = contents(out), Path.rename
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(Path, "rename", lambda path, to: (refuse if path.name == "new" else rename)(path, to))
    with pytest.raises(cutline.CutlineError, match="not permitted"):
        replace_with(retrained, out)
    assert contents(out) == before and list(out.parent.iterdir()) == [out]
