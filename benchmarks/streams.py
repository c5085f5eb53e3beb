"""A stream against either machine alone, a small device's download, and memory over 10,000 frames."""

from __future__ import annotations

import itertools
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

import cutline
from benchmarks.faults import FaultyLink
from benchmarks.rig import GRID_MODELS, become_device, bundle_for, one_core_server, photos, verdict
from cutline.study.links import Scenario, through
from shared.options import LINKS

ROUNDS, FRAMES, WARM_UP = 6, 30, 100


def seconds_for(outputs: Iterable[Any], skip: int, count: int) -> float:
    times = [time.perf_counter() for _ in itertools.islice(outputs, skip, skip + count + 1)]
    return times[-1] - times[0]


def throughput(bundle: Path, inputs: Sequence[Any]) -> bool:
    """The three take turns, so that a drift in the machine's speed falls on all alike."""
    device_s = server_s = both_s = 0.0
    with (
        one_core_server(bundle) as server,
        through(server.url, Scenario("lan", LINKS["lan"])) as (url, _),
        cutline.connect(server.url, bundle.name, cut="output") as local,
        cutline.connect(server.url, bundle.name, cut="input", codec="raw", fallback=False) as remote,
        cutline.connect(url, bundle.name, edge="one-core") as split,
    ):
        for turn in range(ROUNDS):
            with closing(split.stream(itertools.cycle(inputs))) as outputs:
                both_s += seconds_for(outputs, 8 if turn else WARM_UP, 2 * FRAMES) / 2
            device_s += seconds_for(map(local, itertools.cycle(inputs)), 5, FRAMES)
            # Its time for the model alone, with no credit to the stream for what the link would have cost.
            server_s += sum(remote.run(photo).timings["server"] for photo in inputs[:FRAMES]) / 1000
        plans = Counter(f"{r.cut}, {r.codec}" for r in split.stream(inputs[:FRAMES] * 2, results=True))
        print("Frames by plan:", dict(plans))
    device, alone, both = (ROUNDS * FRAMES / seconds for seconds in (device_s, server_s, both_s))
    gain = both / max(device, alone)
    figure = (
        f"{gain:.2f}x: {both:.1f} frames/s, against {device:.1f} on the device and {alone:.1f} on the server"
    )
    return verdict("a stream at 1.6x either machine", figure, gain >= 1.6)


def download(bundle: Path) -> bool:
    weights_bytes = sum(path.stat().st_size for path in bundle.glob("layers/*"))
    with one_core_server(bundle) as server, FaultyLink(server.port) as link:
        cutline.connect(link.url, bundle.name, cut="vit.layers.1", fallback=False).close()
    share = link.down_bytes / weights_bytes
    return verdict(
        "ViT-B/16 after its second block downloads under 25%",
        f"{share:.1%}, {link.down_bytes / 1e6:.0f} MB",
        share < 0.25,
    )


def flat_memory(scratch: Path) -> bool:
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1))
    bundle = cutline.prepare(model, (torch.randn(1, 3, 48, 48),), scratch / "small")
    with one_core_server(bundle.folder) as server, cutline.connect(server.url, "small", cut="1") as split:
        processes = psutil.Process(), psutil.Process(server.process.pid)
        outputs = split.stream(torch.randn(1, 3, 48, 48) for _ in range(11_001))
        marks = [
            [p.memory_info().rss for p in processes]
            for number, _ in enumerate(outputs)
            if number in (1000, 11_000)
        ]
    device_mb, server_mb = ((after - before) / 1e6 for before, after in zip(*marks, strict=True))
    return verdict(
        "memory flat over 10,000 frames",
        f"device {device_mb:+.1f} MB, server {server_mb:+.1f} MB",
        max(device_mb, server_mb) < 5,
    )


def main() -> None:
    become_device()
    resnet, vit = bundle_for(GRID_MODELS["ResNet-50"]), bundle_for(GRID_MODELS["ViT-B/16"])
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CUTLINE_HOME"] = scratch
        met = [
            throughput(resnet, photos(Path(sys.argv[1]), resnet, 40)),
            download(vit),
            flat_memory(Path(scratch)),
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
