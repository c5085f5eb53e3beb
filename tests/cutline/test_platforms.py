"""What Jetson, macOS and Windows need, as far as another machine can show it. Their hardware is stood in for."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from importlib.metadata import requires, version
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import cutline
from cloud_server.listen import _bind
from cutline.files.inputs import PHOTO
from cutline.models.from_hf import _mismatched
from dag.bundle.writer import layer_file
from dag.devices import as_captured, pick_device
from dag.profiling.stopwatch import time_ms
from edge_client.network.address import tls_context
from shared.machine import write_atomically
from tests import zoo

JETPACK = {"platform_release": "5.15.148-tegra", "python_version": "3.10"}


def wanted(extra, **machine):
    needs = map(Requirement, requires("cutline"))
    return [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra, **machine})]


def test_an_install_leaves_a_jetsons_torch_and_numpy_in_place():
    def admits(name, release, extra="", **machine):
        return all(n.specifier.contains(release, True) for n in wanted(extra, **machine) if n.name == name)

    assert "torch" not in [need.name for need in wanted("")]
    assert admits("torch", "2.4.0a0+07cecf4168.nv24.5", "torch", **JETPACK)
    assert admits("numpy", "2.2") and not admits("numpy", "2.2", **JETPACK)
    assert all("torch" in [need.name for need in wanted(extra)] for extra in ("server", "prepare", "models"))


def test_version(cli):
    assert cli("--version").stdout == f"cutline {version('cutline')}\n"


def test_redirected_output_is_utf8_whatever_the_code_page(server, tmp_path):
    photo = shutil.copy(PHOTO, tmp_path / "猫.png")
    command = [
        sys.executable,
        "-m",
        "cutline",
        "infer",
        photo,
        "--server",
        server.url,
        "--model",
        "tiny",
        "--device",
        "cpu",
    ]
    text, line = (
        subprocess.check_output([*command, *flags], env=os.environ | {"PYTHONIOENCODING": "cp1252"}).decode()
        for flags in ([], ["--json"])
    )
    assert "猫.png" in text and json.loads(line)["file"] == str(photo)


@pytest.mark.parametrize("name", ["shared", "dag"])
def test_an_applications_module_of_the_same_name_is_named_in_one_line(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("raise SystemExit('this must not run')")
    done = subprocess.run(
        [sys.executable, "-c", "import cutline"], cwd=tmp_path, capture_output=True, text=True
    )
    assert f"{name}.py hides Cutline's own package" in done.stderr.splitlines()[-1]


def test_no_layer_file_has_a_name_that_windows_reserves():
    names = [layer_file(name, set()) for name in ("aux", "CON", "aux.0", "com1", "auxiliary")]
    assert names == [f"layers/{stem}.pkl" for stem in ("_aux", "_CON", "_aux.0", "_com1", "auxiliary")]


def test_a_file_that_is_being_read_is_replaced_a_moment_later(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, Path.replace

    def busy(path, target):
        if refusals:
            raise refusals.pop()
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", busy)
    write_atomically(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


@pytest.mark.parametrize("windows", [False, True])
def test_a_port_is_reused_only_where_that_cannot_share_it(monkeypatch, windows):
    """On Windows, SO_REUSEADDR lets a second server take a port that is in use. Another option stands in for its own."""
    if windows:
        monkeypatch.setattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_KEEPALIVE, raising=False)
    with _bind("127.0.0.1", 0) as listener:
        options = [
            listener.getsockopt(socket.SOL_SOCKET, one) for one in (socket.SO_KEEPALIVE, socket.SO_REUSEADDR)
        ]
        assert list(map(bool, options)) == [windows, not windows]
        listener.listen()
        with pytest.raises(cutline.CutlineError, match=str(port := listener.getsockname()[1])):
            _bind("127.0.0.1", port)


def test_a_python_without_authorities_gets_mozillas(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    assert not ssl.create_default_context().get_ca_certs() and tls_context(None).get_ca_certs()


def test_a_driver_that_is_too_old_gets_one_line(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(cutline.CutlineError, match="no CUDA device 'cuda'"):
        pick_device("cuda")


def test_fetched_layers_run_without_tf32_until_the_last_thread_is_done(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    first, second = as_captured("cuda:0"), as_captured("cuda:0")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not torch.backends.cudnn.allow_tf32
    second.__exit__(None, None, None)
    assert torch.backends.cudnn.allow_tf32


def test_mps_is_accepted_and_timed_only_once_it_has_finished(monkeypatch):
    events = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: events.append("wait"))
    time_ms(lambda: events.append("work"), pick_device("mps"))
    assert events == ["wait", "work", "wait"]


@pytest.mark.parametrize("engine", ["hooks", "walker"])
@pytest.mark.parametrize("kind", ["mps", "cpu"])
def test_on_mps_alone_only_the_callers_thread_computes(server, monkeypatch, engine, kind):
    """The runner is told that its device is of this kind, and computes on the CPU."""
    threads, model = set(), zoo.tiny_model()
    monkeypatch.setattr("edge_client.runners.base.device_kind", lambda device: kind)
    convolve = torch.nn.Conv2d.forward
    monkeypatch.setattr(
        torch.nn.Conv2d, "forward", lambda *a: threads.add(threading.get_ident()) or convolve(*a)
    )
    with cutline.connect(
        server.url, "tiny", model if engine == "hooks" else None, engine=engine, earliest_cut="stem"
    ) as split:
        zoo.assert_same(list(split.stream([zoo.image()] * 9)), [model(zoo.image()).detach()] * 9)
    assert (threads == {threading.get_ident()}) == (kind == "mps")


def test_mismatched_keys_are_read_from_any_release_of_transformers():
    assert _mismatched({"mismatched_keys": ["a.weight", ("b.weight", (1,), (2,))]}) == [
        "a.weight",
        "b.weight",
    ]
