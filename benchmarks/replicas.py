"""Two Ray Serve replicas under load. One is killed, and no client's call may be lost or wrong."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import threading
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
from tests import zoo

_CLIENTS = 3  # with fallback, and as many without
_CALLS = 200  # answered by the server before the kill, and again after it
_PATIENCE_S = 400
_building = threading.Lock()  # a model's weights come from the one global generator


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
    stop: threading.Event, url: str, seed: int, fallback: bool, seen: list[tuple[bool, str]]
) -> None:
    with _building:
        model, image = zoo.tiny_model(), zoo.image(seed)
    with torch.no_grad():
        expected = model(image)
    options: dict[str, Any] = {"cut": "block", "codec": "raw", "deadline_ms": 30_000, "fallback": fallback}
    with cutline.connect(url, "tiny", model, **options) as split:
        while not stop.wait(0.001):
            try:
                result = split.run(image)
            except cutline.CutlineError as error:
                print(error, file=sys.stderr)
                seen.append((fallback, "lost"))
                continue
            right = torch.allclose(result.output, expected, atol=1e-5)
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

    with tempfile.TemporaryDirectory() as home:
        os.environ["CUTLINE_HOME"] = home
        bundle = cutline.prepare(zoo.tiny_model(), (zoo.image(),), Path(home, "tiny"))
        with _serving(bundle.folder) as (url, launcher), ThreadPoolExecutor(2 * _CLIENTS) as pool:
            clients = [
                pool.submit(_call_until, stop, url, seed, seed < _CLIENTS, seen)
                for seed in range(2 * _CLIENTS)
            ]
            try:
                wait_for_calls()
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
            finally:
                stop.set()
            for client in clients:
                client.result()
    counts, outcomes = Counter(seen), ("server", "device", "wrong", "lost")
    print_table(
        ["Clients", "Answered by the server", "By fallback", "Wrong", "Lost"],
        [[f"`fallback={on}`", *(counts[on, outcome] for outcome in outcomes)] for on in (True, False)],
    )
    failed = sum(outcome in ("wrong", "lost") for _, outcome in seen)
    print("Ray listened on", ", ".join(sorted(hosts)))
    sys.exit(
        not verdict("killing a replica loses no call", f"{failed} of {len(seen):,} lost or wrong", not failed)
    )


if __name__ == "__main__":
    main()
