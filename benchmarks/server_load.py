"""The server under load, on one core: throughput, batching, overload and the engine budget."""

from __future__ import annotations

import argparse
import asyncio
import gc
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from os import sched_setaffinity
from pathlib import Path
from typing import Any

import httpx
import torch
import uvloop

from benchmarks.rig import (
    DEVICE_CORE,
    GRID_MODELS,
    SERVER_CORE,
    become_device,
    bundle_for,
    one_core_server,
    print_table,
    verdict,
)
from dag.bundle.reader import Bundle
from dag.engines.backend import open_backend
from dag.pytorch.tensors import decode_tensors, to_array, to_tensors
from shared import codecs, wire

CLIENTS = 32
_HANG_S = 30
_BUDGET_MB = 300
_FLAT_MB = 20  # growth between the second and last quarter of the overload that still counts as flat


def _http(method: str, path: str, body: bytes = b"") -> bytes:
    checksum = f"{wire.CHECKSUM}: {wire.checksum(body)}\r\n" if body else ""
    head = f"{method} {path} HTTP/1.1\r\nhost: cutline\r\ncontent-length: {len(body)}\r\n{checksum}\r\n"
    return head.encode() + body


@dataclass
class Case:
    """One client's request, packed once, and the answer that belongs to it."""

    request: bytes
    expected: torch.Tensor

    def judge(self, status: int, body: bytes) -> str:
        if status != 200:
            return json.loads(body)["code"]
        (got,) = decode_tensors(wire.unpack(wire.Reply, body).tensors)
        return "right" if _close(got, self.expected) else "wrong"


def _close(got: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((got - expected).abs().max() <= 1e-4 * expected.abs().max())


class Workload:
    """Random tensors at a cut, different for every client, and the server's engine in this process.

    With `photos`, the clients send those instead, packed as a device packs them.
    """

    def __init__(
        self, folder: Path, cut_name: str, clients: int = CLIENTS, photos: Sequence[Any] = ()
    ) -> None:
        bundle = Bundle(folder)
        cut, engine, example = bundle.cut(cut_name), open_backend(bundle), to_tensors(bundle.example_inputs())
        self._shapes = [list(leaf.shape) for leaf in example]
        crossing = engine.part(bundle.inputs, cut.crossing)(example, self._shapes)
        self._tail = engine.part(cut.crossing, cut.returned)
        self._inputs = [[one] for one in photos] or [
            [torch.rand_like(leaf) for leaf in crossing] for _ in range(clients)
        ]
        self.cases = []
        for values in self._inputs:
            tensors = [
                codecs.encode(to_array(value), codecs.PIXELS if photos else codecs.RAW) for value in values
            ]
            request = wire.Request(
                fingerprint=bundle.fingerprint, cut=cut_name, shapes=self._shapes, tensors=tensors
            )
            packed = _http("POST", f"/models/{bundle.name}/infer", wire.pack(request))
            self.cases.append(Case(packed, self._tail(values, self._shapes)[0]))
        assert not _close(self.cases[0].expected, self.cases[1].expected), "a swapped answer must show"

    def bare_per_s(self, seconds: float) -> float:
        sched_setaffinity(0, {SERVER_CORE})
        count, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            self._tail(self._inputs[count % len(self._inputs)], self._shapes)
            count += 1
        sched_setaffinity(0, {DEVICE_CORE})
        return count / elapsed


class Pool:
    """Bare kept-alive HTTP connections: httpx would cost more than the server that is being measured."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def ask(self, request: bytes) -> tuple[int, bytes]:
        reader, writer = (
            self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
        )
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        await writer.drain()  # a refusal can come before the body has left
        self._idle.append((reader, writer))
        return int(head[9:12]), body

    async def outcome(self, case: Case) -> str:
        try:
            return case.judge(*await asyncio.wait_for(self.ask(case.request), _HANG_S))
        except (OSError, EOFError, asyncio.TimeoutError):
            return "lost"

    def close(self) -> None:
        for _, writer in self._idle:
            writer.close()


async def closed_loop(port: int, cases: Sequence[Case], seconds: float) -> tuple[float, int]:
    """Right answers per second with one client per case, and how many were anything else."""
    pool, outcomes = Pool(port), Counter[str]()
    await asyncio.gather(*map(pool.outcome, cases))
    started = time.perf_counter()

    async def client(case: Case) -> None:
        while time.perf_counter() - started < seconds:
            outcome = await pool.outcome(case)
            outcomes[outcome] += 1

    await asyncio.gather(*map(client, cases))
    pool.close()
    return outcomes["right"] / (time.perf_counter() - started), outcomes.total() - outcomes["right"]


async def _open_loop(
    port: int, cases: Sequence[Case], per_s: float, seconds: float
) -> tuple[Counter[str], list[float], list[float]]:
    """Requests at a fixed rate whatever the answers: their outcomes, health's ms, and the server's MB."""
    pool, watcher, started = Pool(port), Pool(port), time.perf_counter()
    health_ms, memory_mb = [], []
    calls: list[asyncio.Future[str]] = []

    async def watch() -> None:
        while (asked := time.perf_counter()) - started < seconds:
            status, _ = await watcher.ask(_http("GET", "/health/ready"))
            health_ms.append((time.perf_counter() - asked) * 1000 if status == 200 else float("inf"))
            memory_mb.append(
                json.loads((await watcher.ask(_http("GET", "/device")))[1])["allocated_bytes"] / 1e6
            )
            await asyncio.sleep(0.1)

    watching = asyncio.ensure_future(asyncio.wait_for(watch(), seconds + _HANG_S))
    while (elapsed := time.perf_counter() - started) < seconds:
        while len(calls) < elapsed * per_s:
            calls.append(asyncio.ensure_future(pool.outcome(cases[len(calls) % len(cases)])))
        await asyncio.sleep(0.002)
    outcomes = Counter(await asyncio.gather(*calls))
    await watching
    pool.close()
    watcher.close()
    return outcomes, health_ms, memory_mb


def throughput_and_overload(seconds: float) -> bool:
    folder = bundle_for(GRID_MODELS["ResNet-18"])
    work = Workload(folder, "layer3")
    with one_core_server(folder) as server:
        before = work.bare_per_s(seconds / 12)
        served, others = uvloop.run(closed_loop(server.port, work.cases, seconds / 6))
        bare = (before + work.bare_per_s(seconds / 12)) / 2
        outcomes, health_ms, memory_mb = uvloop.run(_open_loop(server.port, work.cases, 10 * served, seconds))
    print_table(
        ["ResNet-18 after `layer3`", "Answers/s"],
        [["bare loop", f"{bare:.0f}"], [f"{CLIENTS} clients", f"{served:.0f}"]],
    )
    quarter = max(len(memory_mb) // 4, 1)
    early, late = max(memory_mb[: 2 * quarter]), max(memory_mb[-quarter:])
    row: list[Any] = [f"{outcomes.total() / seconds:.0f}", outcomes["right"], outcomes["overloaded"]]
    others_overloaded = outcomes.total() - outcomes["right"] - outcomes["overloaded"]
    print_table(
        [
            f"Offered/s for {seconds:g} s",
            "Answered",
            "Refused",
            "Other",
            "MB, first half",
            "MB, last quarter",
        ],
        [[*row, others_overloaded, f"{early:.0f}", f"{late:.0f}"]],
    )
    return all(
        [
            verdict("85% of the bare loop", f"{served / bare:.0%}", served >= 0.85 * bare),
            verdict("every client gets its own answer", f"{others} did not", not others),
            verdict("overload is answered or refused", str(dict(outcomes)), not others_overloaded),
            verdict("memory is flat under overload", f"{late - early:+.0f} MB", late - early <= _FLAT_MB),
            verdict("health under 100 ms", f"at worst {max(health_ms):.0f} ms", max(health_ms) < 100),
        ]
    )


def batching(seconds: float) -> bool:
    folder = bundle_for("torchvision:alexnet", random_weights=True)
    cases, results = Workload(folder, "avgpool").cases, []
    for flags in (["--max-batch", "1"], []):
        with one_core_server(folder, *flags) as server:
            results.append(uvloop.run(closed_loop(server.port, cases, seconds / 8)))
    (alone, others), (batched, others_batched) = results
    print_table(
        [f"AlexNet's classifier (random weights), {CLIENTS} clients", "Answers/s"],
        [["`--max-batch 1`", f"{alone:.0f}"], ["batched", f"{batched:.0f}"]],
    )
    figure = f"{batched / alone:.1f}x, {others + others_batched} wrong or missing"
    return verdict(
        "batching doubles throughput", figure, batched >= 2 * alone and not others + others_batched
    )


def every_cut(step: int) -> bool:
    """Resident memory is counted from that of the server with no engine."""
    bundle = Bundle(bundle_for(GRID_MODELS["ResNet-50"]))
    reports = []
    with (
        one_core_server(bundle.folder, "--engine-cache-mb", _BUDGET_MB) as server,
        httpx.Client(base_url=server.url, timeout=_HANG_S, trust_env=False) as http,
    ):
        idle = http.post("/device/release").json()["allocated_bytes"]
        for cut in bundle.cuts[:-1:step]:
            body = wire.pack(wire.Request(fingerprint=bundle.fingerprint, cut=cut, warm=True))
            http.post(
                f"/models/{bundle.name}/infer", content=body, headers={wire.CHECKSUM: wire.checksum(body)}
            ).raise_for_status()
            reports.append(http.get("/device").json())
    counted = max(report["engine_bytes"] for report in reports) / 1e6
    resident = (max(report["allocated_bytes"] for report in reports) - idle) / 1e6
    print_table(
        ["ResNet-50 cuts", "Budget MB", "Most counted MB", "Most resident MB", "With no engine MB"],
        [[len(reports), _BUDGET_MB, f"{counted:.0f}", f"{resident:.0f}", f"{idle / 1e6:.0f}"]],
    )
    return verdict("every cut within the budget", f"{resident:.0f} MB", max(counted, resident) <= _BUDGET_MB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="The overload's length; the rest scales.")
    seconds = parser.parse_args().seconds
    become_device()
    torch.manual_seed(0)
    gc.disable()  # a collection in this process would be counted as the server's delay
    met = [throughput_and_overload(seconds), batching(seconds), every_cut(max(round(60 / seconds), 1))]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
