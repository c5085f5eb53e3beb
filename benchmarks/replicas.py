"""Two Ray Serve replicas under load. New weights are rolled out and a replica is killed. No call may be lost or wrong."""

from __future__ import annotations

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch

import cutline
from benchmarks.rig import print_table, verdict
from shared.tokens import add_token, revoke_token
from tests import zoo

_CLIENTS = 3  # with fallback, and as many without
_CALLS = 200  # answered by the server before the kill, and again after it
_PATIENCE_S = 400
_IMAGES = zoo.image(batch=2 * _CLIENTS)
_OPERATOR = "operator"


def _ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health/ready", trust_env=False).is_success
    return False


def _replicas(launcher: psutil.Process) -> list[psutil.Process]:
    found = []
    for child in launcher.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * " ".join(child.cmdline()).startswith("ray::ServeReplica")
    return found


@contextmanager
def _serving(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "cutline.ray_serve", str(folder), "--replicas=2", f"--port={port}"]
    env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    process = subprocess.Popen(command, stdout=sys.stderr, stderr=subprocess.PIPE, text=True, env=env)
    launcher, serving = psutil.Process(process.pid), threading.Event()

    def relay() -> None:
        for line in process.stderr or ():
            sys.stderr.write(line)
            if line.startswith("Serving at"):
                serving.set()

    threading.Thread(target=relay, daemon=True).start()
    try:
        url = f"http://127.0.0.1:{port}"
        zoo.eventually(lambda: process.poll() is not None or (serving.is_set() and _ready(url)), _PATIENCE_S)
        if process.poll() is not None:
            sys.exit("Ray Serve did not start.")
        yield url, launcher
    finally:
        family = [launcher, *launcher.children(recursive=True)] if process.poll() is None else []
        process.terminate()
        for straggler in psutil.wait_procs(family, timeout=20)[1]:
            straggler.kill()


def _call_until(
    stop: threading.Event,
    url: str,
    seed: int,
    token: str,
    expected: dict[str, Any],
    seen: list[tuple[bool, str]],
    versions: dict[int, Any],
) -> None:
    fallback = seed < _CLIENTS
    options: dict[str, Any] = {"cut": "block", "codec": "raw", "deadline_ms": 30_000, "fallback": fallback}
    with cutline.connect(url, "tiny", token=token, **options) as split:
        while not stop.wait(0.001):
            try:
                result = split.run(_IMAGES[seed : seed + 1])
            except cutline.CutlineError as error:
                print(error, file=sys.stderr)
                seen.append((fallback, "lost"))
                continue
            right = torch.allclose(result.output, expected[result.version or ""][seed], atol=1e-5)
            versions[seed] = result.version
            seen.append((fallback, "wrong" if not right else "device" if result.ran_locally else "server"))


def main() -> None:
    torch.set_num_threads(1)
    stop, seen = threading.Event(), list[tuple[bool, str]]()

    def wait_for_calls() -> None:
        goal = seen.count((False, "server")) + _CALLS
        zoo.eventually(
            lambda: seen.count((False, "server")) >= goal or any(c.done() for c in clients), _PATIENCE_S
        )
        for client in clients:
            if client.done():
                client.result()  # it can only have failed

    def ask(method: str, path: str, token: str = _OPERATOR) -> httpx.Response:
        return httpx.request(
            method,
            url + path,
            headers={"authorization": f"Bearer {token}"},
            trust_env=False,
            timeout=_PATIENCE_S,
        )

    def served_versions() -> set[str]:
        return {ask("GET", "/models").json()[0]["fingerprint"] for _ in range(30)}

    with tempfile.TemporaryDirectory() as home:
        os.environ.update(CUTLINE_HOME=home, CUTLINE_TOKEN=_OPERATOR)
        models = zoo.tiny_model(), zoo.tiny_model(1)
        old, new = (
            cutline.prepare(model, (zoo.image(),), Path(home, f"{at}/tiny"))
            for at, model in enumerate(models)
        )
        expected = {
            one.fingerprint: model(_IMAGES).detach() for one, model in zip((old, new), models, strict=True)
        }
        tokens, versions = [add_token(f"camera {seed}") for seed in range(2 * _CLIENTS)], dict[int, Any]()
        with _serving(old.folder) as (url, launcher), ThreadPoolExecutor(2 * _CLIENTS) as pool:
            clients = [
                pool.submit(_call_until, stop, url, seed, token, expected, seen, versions)
                for seed, token in enumerate(tokens)
            ]
            try:
                wait_for_calls()
                shutil.rmtree(old.folder)
                shutil.copytree(new.folder, old.folder)
                ask("POST", "/models/tiny/reload").raise_for_status()
                rolled_out = served_versions()
                zoo.eventually(lambda: set(versions.values()) == {new.fingerprint}, _PATIENCE_S)
                listed = {len(ask("GET", "/devices").json()) for _ in range(10)}
                counted = set(
                    re.findall(r'cutline_requests_total.*replica="(\w+)"', ask("GET", "/metrics").text)
                )
                stolen = add_token("stolen")
                zoo.eventually(lambda: all(ask("GET", "/models", stolen).is_success for _ in range(20)))
                revoke_token("stolen")
                time.sleep(2)
                revoked = {ask("GET", "/models", stolen).status_code for _ in range(20)}
                refused = ask("POST", "/models/absent/reload").json()
                ask("POST", "/models/tiny/unload").raise_for_status()
                family = launcher.children(recursive=True)
                hosts = {
                    link.laddr.ip
                    for link in psutil.net_connections("tcp")
                    if link.status == psutil.CONN_LISTEN
                    and link.pid in {launcher.pid, *(p.pid for p in family)}
                }
                victim, _survivor = _replicas(launcher)
                victim.kill()
                wait_for_calls()
                zoo.eventually(
                    lambda: len(set(re.findall(r'replica="(\w+)"', ask("GET", "/metrics").text)) - counted),
                    _PATIENCE_S,
                )
                rolled_out |= served_versions()
            finally:
                stop.set()
            for client in clients:
                client.result()
            statuses = Counter(row["status"] for row in ask("GET", "/devices").json())
            exported = Counter(
                re.findall(r'cutline_device_status.*status="(\w+)"', ask("GET", "/metrics").text)
            )
    counts, outcomes = Counter(seen), ("server", "device", "wrong", "lost")
    print_table(
        ["Clients", "Answered by the server", "By fallback", "Wrong", "Lost"],
        [[f"`fallback={on}`", *(counts[on, outcome] for outcome in outcomes)] for on in (True, False)],
    )
    failed = sum(outcome in ("wrong", "lost") for _, outcome in seen)
    print("Ray listened on", ", ".join(sorted(hosts)))
    met = [
        verdict(
            "a rollout and a killed replica lose no call",
            f"{failed} of {len(seen):,} lost or wrong",
            not failed,
        ),
        verdict(
            "every replica, and a new one, serves the new version",
            f"{len(rolled_out)} seen",
            rolled_out == {new.fingerprint},
        ),
        verdict("every replica lists all devices", f"{listed}", listed == {2 * _CLIENTS}),
        verdict(
            "the list and the metrics have each device's last status",
            f"{dict(statuses)}",
            statuses == exported == {"stopped": 2 * _CLIENTS, "revoked": 1},
        ),
        verdict(
            "a reload that fails gives its own error",
            refused["code"],
            refused["message"].startswith("The server has no model"),
        ),
        verdict("the metrics cover every replica", f"{len(counted)}", len(counted) == 2),
        verdict("every replica refuses a revoked token", f"{revoked}", revoked == {401}),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
