"""A rollout and a rollback of ResNet-18 under steady load from ten clients of mixed kinds."""

from __future__ import annotations

import argparse
import copy
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx
import torch

import cutline
from benchmarks.rig import GRID_MODELS, bundle_for, photos, print_table, verdict
from cutline.server_process import ServerProcess
from cutline.study.links import Scenario, through
from dag.bundle.reader import Bundle
from shared.options import LINKS

_PAUSE_S, _FOLLOW_S, _GIVE_UP_S = 0.25, 30, 120


class Load(threading.Thread):
    """Calls steadily, and checks each answer against the version that it names."""

    def __init__(self, call: Callable[[], tuple[str, Any]], expected: dict[str, torch.Tensor]) -> None:
        super().__init__(daemon=True)
        self._call, self._expected, self.stopped = call, expected, threading.Event()
        self.version: str | None = None
        self.calls, self.wrong, self.slowest_s, self.lost = 0, 0, 0.0, list[str]()

    def run(self) -> None:
        while not self.stopped.wait(_PAUSE_S):
            self.calls, started = self.calls + 1, time.monotonic()
            try:
                self.version, output = self._call()
            except Exception as error:
                self.lost.append(repr(error))
                continue
            self.slowest_s = max(self.slowest_s, time.monotonic() - started)
            self.wrong += not torch.allclose(output, self._expected[self.version], atol=2e-3)


def _run(split: Any, x: torch.Tensor) -> Callable[[], tuple[str, Any]]:
    return lambda: ((result := split.run(x)).version, result.output.detach())


def _post(http: httpx.Client, x: torch.Tensor) -> Callable[[], tuple[str, Any]]:
    body = {
        "inputs": [{"name": "x", "shape": list(x.shape), "datatype": "FP32", "data": x.flatten().tolist()}]
    }
    request = http.build_request("POST", "/v2/models/model/infer", json=body)

    def call() -> tuple[str, Any]:
        reply = http.send(request).raise_for_status().json()
        return reply["model_version"], torch.tensor([reply["outputs"][0]["data"]])

    return call


def _seconds_to_follow(loads: dict[str, Load], version: str, started: float) -> dict[str, float]:
    took: dict[str, float] = {}
    while len(took) < len(loads) and (now := time.monotonic() - started) < _GIVE_UP_S:
        took = {name: now for name, load in loads.items() if load.version == version} | took
        time.sleep(0.05)
    return dict.fromkeys(loads, float("inf")) | took


def main() -> None:
    import timm

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    spec = GRID_MODELS["ResNet-18"]
    first, model = Bundle(bundle_for(spec)), timm.create_model(spec.partition(":")[2], pretrained=True).eval()
    (x,) = photos(parser.parse_args().photos, first.folder, 1)
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack, torch.no_grad():
        folder, retrained = Path(name), copy.deepcopy(model)
        os.environ["CUTLINE_HOME"] = str(folder / "home")  # which the clients share, as on one machine
        for (
            weight
        ) in retrained.parameters():  # every layer changes, so a mixed answer matches neither version
            weight.mul_(1 + 0.02 * torch.randn_like(weight))
        second = cutline.prepare(retrained, (x,), folder / "second", labels=first.manifest.meaning.labels)
        expected = {first.fingerprint: model(x), second.fingerprint: retrained(x)}
        served = shutil.copytree(first.folder, folder / "bundles/model")
        server = stack.enter_context(ServerProcess(served.parent))
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=60, trust_env=False))
        wifi, _ = stack.enter_context(through(server.url, Scenario("wifi", LINKS["wifi"])))
        kinds: dict[str, dict[str, Any]] = {
            "planned": {},
            "planned, with the input kept": {"keep_input": True},
            "all local": {"cut": "output"},
            "all remote, no fallback": {"cut": "input", "fallback": False},
            "cut at layer2, on the walker": {"cut": "layer2", "engine": "walker"},
            "30 MB of memory": {"max_memory_mb": 30},
            "all local, on wifi": {"cut": "output", "url": wifi},
            "pinned": {"cut": "layer3", "version": first.fingerprint},
            "own model": {"cut": "layer1", "model": model},
        }
        loads = {"Open Inference Protocol": Load(_post(http, x), expected)}
        for kind, options in kinds.items():
            split = stack.enter_context(cutline.connect(**{"url": server.url, "name": "model"} | options))
            loads[kind] = Load(_run(split, x), expected)
        followers = {kind: load for kind, load in loads.items() if kind not in ("pinned", "own model")}
        for load in loads.values():
            load.start()
        took = []
        for bundle in (second, first):
            time.sleep(10)
            shutil.rmtree(served)
            shutil.copytree(bundle.folder, served)
            started = time.monotonic()
            http.post("/models/model/reload").raise_for_status()
            took.append(_seconds_to_follow(followers, bundle.fingerprint, started))
        for load in loads.values():
            load.stopped.set()
            load.join()
    print_table(
        ["Client", "Calls", "Slowest call, s", "Followed the rollout, s", "Followed the rollback, s"],
        [
            [
                kind,
                load.calls,
                f"{load.slowest_s:.1f}",
                *(f"{one[kind]:.1f}" if kind in one else "stays" for one in took),
            ]
            for kind, load in loads.items()
        ],
    )
    lost, wrong = (
        [error for load in loads.values() for error in load.lost],
        sum(one.wrong for one in loads.values()),
    )
    slowest_s = max(max(one.values()) for one in took)
    met = verdict(
        "no call lost, no answer mixed",
        f"{len(lost)} lost, {wrong} wrong {lost[:3] or ''}",
        not lost and not wrong,
    )
    met &= verdict(f"every follower within {_FOLLOW_S} s", f"{slowest_s:.1f} s", slowest_s <= _FOLLOW_S)
    sys.exit(not met)


if __name__ == "__main__":
    main()
