"""Each provider of ONNX Runtime that this machine can really run, on a device and in a real server."""

import json
import os
import shutil
import subprocess
import sys

import httpx
import numpy as np
import psutil
import pytest

import cutline
from cutline.server_process import ServerProcess
from dag.engines import choice
from dag.engines.providers.catalogue import SETTINGS
from dag.planning.planner import Planner
from edge_client.api import open_device, split_on
from shared.options import ClientOptions
from tests import providers, zoo
from tests.manual import ROOT

MODEL, X = zoo.tiny_model().requires_grad_(False), zoo.image(5)


def on(provider):
    """`cuda` would be torch's, unless the engine is named."""
    return {"device": provider} | ({"engine": "onnx"} if provider == "cuda" else {})


def flags(provider):
    return [word for name, value in on(provider).items() for word in (f"--{name}", value)]


@pytest.fixture(scope="module")
def served(tiny, provider, tmp_path_factory):
    folder = shutil.copytree(tiny.folder, tmp_path_factory.mktemp("providers") / "tiny")
    with ServerProcess(folder, *flags(provider)) as process:
        process.folder = folder
        yield process


@pytest.mark.parametrize("cut", ["input", "block.conv1", "left", "output"])
def test_both_ends_give_the_models_answer_and_name_the_provider(served, provider, cut, warnings):
    with cutline.connect(served.url, "tiny", cut=cut, codec="raw", deadline_ms=1e6, **on(provider)) as split:
        for x in (X, zoo.image(batch=2)):
            result = split.run(x)
            zoo.assert_same(result.output, MODEL(x))
            ends = {"device": cut != "input", "server": cut != "output"}
            assert result.engines == {end: provider if runs else None for end, runs in ends.items()}
    assert not [line for line in warnings if provider in line]


def test_the_server_says_what_it_runs_on(served, provider):
    info = httpx.get(f"{served.url}/models/tiny", trust_env=False).json()
    assert (
        (info["engine"], info["device"])
        == (info["profile"]["engine"], info["profile"]["device"])
        == (provider, "gpu")
    )


_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import cutline, numpy as np
split = cutline.connect(sys.argv[1], "tiny", device=sys.argv[2], cut="output")
result = split.run(np.load(sys.argv[3]))
print(result.engines["device"], result.output.argmax(), flush=True)
sys.stdin.read()
"""


def test_a_device_without_torch_uses_it_and_leaves_no_process_even_if_killed(served, provider, tmp_path):
    np.save(tmp_path / "x.npy", X)
    command = [sys.executable, "-c", _WITHOUT_TORCH, served.url, provider, tmp_path / "x.npy"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as device:
        assert device.stdout.readline().split() == [provider, str(MODEL(X).argmax().item())]
        (worker,) = providers.workers(device.pid)
        device.kill()
    zoo.eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_auto_uses_the_fastest_and_keeps_its_choice_and_profile(served, contender, monkeypatch):
    providers.make_fastest(contender, monkeypatch)
    for _ in range(2):
        with cutline.connect(served.url, "tiny", earliest_cut="block", edge=f"auto {contender}") as split:
            result = split.run(X)
        zoo.assert_same(result.output, MODEL(X))
        assert result.engines["device"] == contender
        monkeypatch.setattr(choice, "_run", None)
        monkeypatch.setattr("edge_client.runners.layers.layer_costs", None)


@pytest.mark.parametrize("limit", [{"cut": "input", "fallback": False}, {"max_memory_mb": 100}])
def test_auto_tries_nothing_on_layers_that_the_device_must_not_hold(served, contender, monkeypatch, limit):
    monkeypatch.setattr(choice, "_run", None)
    with cutline.connect(served.url, "tiny", **limit) as split:
        zoo.assert_same(split(X), MODEL(X))


def test_profile_lists_each_engine_with_its_time_and_error_or_what_to_install(cli, tiny, contender):
    rows = json.loads(cli("profile", tiny.folder, "--json", "--repeats", "1").stdout)["engines"]
    by_name = {row["engine"]: row for row in rows}
    assert by_name.keys() >= {*SETTINGS, "onnx", "openvino", "walker"}
    assert sum(row["obstacle"] is None for row in rows) == 1
    assert by_name[contender]["time_ms"] > 0 and by_name[contender]["error"] < 1e-4
    lines = cli("profile", tiny.folder, *flags(contender), "--repeats", "1").stdout.splitlines()
    assert any(line.split()[::4] == [contender, "yes"] for line in lines)
    assert f"{contender} on gpu" in lines[-1] and any("not installed" in line for line in lines)


def test_half_precision_is_used_only_as_a_calibrated_draft(cli, served, provider, tmp_path):
    for seed in range(12):
        np.save(tmp_path / f"{seed}.npy", zoo.image(seed))
    assert (
        cli("calibrate", served.folder, tmp_path, "--cuts", "input,block", *flags(provider)).returncode == 0
    )
    about = f"{served.url}/models/tiny"
    zoo.eventually(
        lambda: "float16" in httpx.get(about, trust_env=False).json()["profile"]["precisions"], 120
    )
    options = ClientOptions.of(min_agreement=0.5, deadline_ms=1e6, **on(provider))
    with open_device(served.url, "tiny", None, options) as device:
        device.check_precisions()
        plans = Planner(device.costs(device.measure(1)), options.goal).allowed
        for ends in ("float16", "float32"), ("float32", "float16"), ("float16", "float16"):
            plan = next(one for one in plans if one.first.precisions == ends and one.first.codec.exact)
            with split_on(device, options, plan=plan) as split:
                result = split.run(X)
            assert list(result.engines.values()).count(f"{provider}-float16") == ends.count("float16")
            zoo.assert_same(result.output, MODEL(X), 1e-2)
    with cutline.connect(
        served.url, "tiny", cut="block", codec="raw", deadline_ms=1e6, **on(provider)
    ) as split:
        assert split.run(X).engines == {"device": provider, "server": provider}


def test_killing_the_providers_at_both_ends_costs_no_call(tiny, provider):
    with (
        ServerProcess(tiny.folder, *flags(provider)) as server,
        cutline.connect(
            server.url, "tiny", cut="block", codec="raw", deadline_ms=1e6, **on(provider)
        ) as split,
    ):
        assert split.run(X).engines == {"device": provider, "server": provider}
        for worker in (*providers.workers(server.process.pid), *providers.workers(os.getpid())):
            worker.kill()
        result = split.run(X)
    zoo.assert_same(result.output, MODEL(X))
    assert result.engines == {"device": "onnx", "server": "onnx"} and result.fallback is None


def test_a_provider_that_cannot_be_named_says_what_to_do(server):
    missing = next(name for name in ("dml", "coreml") if name not in providers.NAMES)
    for device, message in (missing, "is not installed.*onnxruntime"), ("tpu", "Unknown device"):
        with pytest.raises(cutline.CutlineError, match=message):
            cutline.connect(server.url, "tiny", device=device)


def test_the_devices_service_may_open_the_gpu():
    assert "SupplementaryGroups=video render" in (ROOT / "deploy" / "cutline-device.service").read_text()
