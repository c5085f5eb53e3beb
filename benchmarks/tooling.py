"""How long `prepare`, planning and `calibrate` take."""

from __future__ import annotations

import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import cutline
from benchmarks.rig import GRID_MODELS, bundle_for, command, verdict
from dag.bundle.reader import Bundle
from dag.engines.backend import open_backend
from dag.graph.nodes import Graph
from dag.planning.costs import Costs, Machine, Payload, bundle_costs
from dag.planning.planner import Planner
from dag.planning.report import make_plan
from dag.planning.timing import Conditions
from dag.profiling.layers import assemble_profile, layer_costs
from shared.messages import Engine
from shared.options import LINKS, Goal


def seconds(run: Callable[[], Any]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def preparing(scratch: Path, photos: Path) -> list[bool]:
    met = []
    for title in ("ResNet-50", "ViT-B/16"):
        took = seconds(partial(command, "prepare", GRID_MODELS[title], "--out", scratch / "bundle"))
        met.append(verdict(f"cutline prepare of {title} under 60 s", f"{took:.0f} s", took < 60))
    times = {}
    for layers in (2, 500, 5000):  # the first pays for the imports
        chain = nn.Sequential(*(nn.Tanh() if index % 2 else nn.Linear(8, 8) for index in range(layers)))
        times[layers] = seconds(partial(cutline.prepare, chain, (torch.randn(1, 8),), scratch / "chain"))
    growth = times[5000] / times[500]
    return [
        *met,
        verdict(
            "prepare grows about linearly",
            f"{times[500]:.0f} s for 500 layers, {times[5000]:.0f} s for 5,000",
            growth < 15,
        ),
    ]


def tangle(nodes: int) -> Costs:
    """Made-up costs on a graph that branches everywhere, so that the minimum cut gets all of it at once."""
    chance, args = random.Random(0), {"input": []}
    names = ["input"]
    for number in range(nodes):
        args[f"n{number}"] = [(name, 0) for name in {chance.choice(names[-6:]), chance.choice(names[-6:])}]
        names.append(f"n{number}")
    feeding = {value[0] for used in args.values() for value in used}
    graph = Graph(args | {"output": [(name, 0) for name in names if name not in feeding]})
    sizes = {name: chance.uniform(1e4, 1e6) if name in feeding else 10 for name in names}
    payloads = {(name, 0): Payload(size, {"zstd": size * 0.7}) for name, size in sizes.items()}
    device, server = (
        Machine({Engine(): {layer: chance.uniform(0, top) for layer in graph.layers}}) for top in (1, 0.5)
    )
    return Costs(graph, device, server, payloads)


def planning(scratch: Path, photos: Path) -> list[bool]:
    bundle = Bundle(bundle_for(GRID_MODELS["ResNet-50"]))
    backend = open_backend(bundle)
    server = assemble_profile(
        bundle, "server", backend.name, "cpu", {"float32": layer_costs(backend, bundle.cut("output"))}
    )
    slow = server.model_copy(
        update={"layers": [c.model_copy(update={"time_ms": 5 * c.time_ms}) for c in server.layers]}
    )

    def slowest_s(costs: Costs, repeats: int) -> float:
        """From nothing but the costs, on the link that takes longest."""
        plans = (
            lambda link=link: make_plan(Planner(costs, Goal()), Conditions(link)) for link in LINKS.values()
        )
        return max(statistics.median(seconds(plan) for _ in range(repeats)) for plan in plans)

    resnet_ms, tangle_s = slowest_s(bundle_costs(bundle, slow, server), 9) * 1000, slowest_s(tangle(5000), 3)
    return [
        verdict("planning ResNet-50 under 20 ms", f"{resnet_ms:.1f} ms", resnet_ms < 20),
        verdict("planning 5,000 nodes under 1 s", f"{tangle_s:.2f} s", tangle_s < 1),
    ]


def calibrating(scratch: Path, photos: Path) -> list[bool]:
    copy = shutil.copytree(bundle_for(GRID_MODELS["ResNet-50"]), scratch / "calibrated")
    took = seconds(partial(command, "calibrate", copy, photos))
    return [verdict("calibrating ResNet-50 under 10 minutes", f"{took / 60:.1f} minutes", took < 600)]


def main() -> None:
    """Arguments: the photos' folder, then optionally the names of some of the parts."""
    parts = {part.__name__: part for part in (preparing, planning, calibrating)}
    with tempfile.TemporaryDirectory() as scratch:
        met = [ok for name in sys.argv[2:] or parts for ok in parts[name](Path(scratch), Path(sys.argv[1]))]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
