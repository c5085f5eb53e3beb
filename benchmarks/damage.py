"""Bytes that change: a flipped bit in 1,000 requests and replies, and files that are spoilt under load.

The model is a small one with random weights, whose embedding ONNX Runtime reads on every call.
"""

from __future__ import annotations

import itertools
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import torch
from torch import nn

import cutline
from benchmarks.faults import FaultyLink
from benchmarks.rig import print_table, verdict
from cutline.server_process import ServerProcess
from dag.bundle.manifest import MANIFEST
from dag.bundle.reader import Bundle

FLIPS, _CLIENTS = 1000, 20
TOKEN = "a-long-enough-token"
IDS = torch.arange(0, 2000, 40).view(5, 10)


def words(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    layers = nn.Embedding(2000, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)
    return nn.Sequential(*layers).eval().requires_grad_(False)


def outcome(split: Any, expected: torch.Tensor) -> str:
    try:
        result = split.run(IDS)
    except cutline.CutlineError as error:
        return error.code
    right = result.output.shape == expected.shape and torch.allclose(
        result.output, expected, rtol=0, atol=1e-5
    )
    return "wrong" if not right else "right, on the device" if result.ran_locally else "right"


def flips(server: ServerProcess, name: str, expected: torch.Tensor, count: int, seed: int) -> Counter[str]:
    """Each call has one bit of its request or its reply flipped, a third of them in the HTTP head."""
    chance, outcomes = random.Random(seed), Counter[str]()

    def anywhere(data: bytes) -> int:
        head = data.find(b"\r\n\r\n") + 4 if data.startswith((b"POST /", b"HTTP/")) else 0
        return (
            chance.randrange(8 * head) if head and in_head else chance.randrange(8 * head, 8 * len(data) + 1)
        )

    with FaultyLink(server.port) as link:
        link.only, link.flip_at = (lambda head: b"/infer" in head), anywhere
        while outcomes.total() < count:
            options = {
                "fallback": chance.random() < 0.5,
                "codec": chance.choice(["raw", "zstd"]),
                "token": TOKEN,
            }
            with cutline.connect(link.url, name, cut="1", device="cpu", **options) as split:
                link.mode, in_head = chance.choice(["flip_request", "flip_reply"]), chance.random() < 1 / 3
                found = outcome(split, expected)
            outcomes[found] += link.mode == "pass" or not found.startswith("right")
            link.mode = "pass"
    return outcomes


def _overwrite(file: Path, other: Path) -> None:
    times = file.stat()
    file.write_bytes(other.read_bytes())
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))


SPOILERS: dict[str, Callable[[Path, Path], Any]] = {
    "overwritten": _overwrite,
    "truncated": lambda file, other: os.truncate(file, 100),
    "deleted": lambda file, other: file.unlink(),
}


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health/live", trust_env=False).is_success
    return False


def spoil_under_load(bundle: Path, other: Path, how: str, scratch: Path) -> Counter[str]:
    """Spoil the served bundle and the cache under CUTLINE_HOME while clients call, and then ask for new engines."""
    served, expected = shutil.copytree(bundle, scratch / how / bundle.name), words(0)(IDS)
    outcomes, done = Counter[str](), threading.Event()

    def call_until_done(split: Any) -> Counter[str]:
        return Counter(
            outcome(split, expected)
            for _ in itertools.takewhile(lambda _: not done.is_set(), itertools.count())
        )

    with ServerProcess(served, "--device", "cpu") as server, ThreadPoolExecutor() as pool:
        splits = [
            cutline.connect(server.url, served.name, cut=cut, device="cpu")
            for cut in ("input", "1", "output")
        ]
        load = [pool.submit(call_until_done, split) for split in splits]
        try:
            files, cache = Bundle(bundle).manifest.files, Path(os.environ["CUTLINE_HOME"], "cache", "files")
            victims = [(served / name, name) for name in (*files, MANIFEST)]
            for victim, name in victims + [(cache / info.sha256, name) for name, info in files.items()]:
                if victim.exists():
                    SPOILERS[how](victim, other / name)
                    time.sleep(0.01)
        finally:
            done.set()
        for split, calls in zip(splits, load, strict=True):
            outcomes += calls.result() + Counter([outcome(split, expected)])
            split.close()
        for cut in ("input", "0", "2"):
            try:
                with cutline.connect(server.url, served.name, words(0), cut=cut, fallback=False) as split:
                    outcomes[outcome(split, expected)] += 1
            except cutline.CutlineError as error:
                outcomes[f"{error.code} at connect"] += 1
        outcomes["crashed"] += not _answers(server.url)
    return +outcomes


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["CUTLINE_HOME"] = str(scratch / "home")
        first, other = (
            cutline.prepare(words(seed), (IDS,), scratch / f"words{seed}").folder for seed in (0, 1)
        )
        rows = {how: spoil_under_load(first, other, how, scratch) for how in SPOILERS}
        with (
            ServerProcess(first, env=os.environ | {"CUTLINE_TOKEN": TOKEN}) as server,
            ThreadPoolExecutor(_CLIENTS) as pool,
        ):
            shares = pool.map(
                partial(flips, server, first.name, words(0)(IDS), FLIPS // _CLIENTS), range(_CLIENTS)
            )
            flipped = sum(shares, Counter[str]())
    print_table(
        ["Damage", "Outcomes"],
        [[how, dict(seen)] for how, seen in (rows | {"a bit flipped": flipped}).items()],
    )
    right = sum(count for name, count in flipped.items() if name.startswith("right"))
    bad = sum(seen["wrong"] + seen["crashed"] for seen in rows.values())
    met = [
        verdict(
            "no flipped bit makes an answer wrong or loses it", f"{right} of {FLIPS} right", right == FLIPS
        ),
        verdict("no spoilt file gives a wrong answer or a crash", f"{bad} did", not bad),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
