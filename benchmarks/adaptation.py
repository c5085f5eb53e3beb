"""ResNet-50 on the slowed device while the link changes: tenfold steps, and recorded LTE uplinks."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cells import application, slowed_bench
from benchmarks.rig import (
    GRID_MODELS,
    become_device,
    bundle_for,
    one_core_server,
    photos,
    print_table,
    slowed,
    verdict,
)
from cutline.files.traces import read_trace
from cutline.study.links import Scenario
from shared.options import Link

FAST, SLOW = (Scenario(f"{mbps} Mbit/s", Link(bandwidth_mbps=mbps, rtt_ms=10)) for mbps in (4, 0.4))
TRACE_RTT_MS = 50
_WATCH_S = 10
_TURN_S = 15


def run_for(split: Any, photos: Iterator[Any], seconds: float) -> list[tuple[float, str, float]]:
    """Calls back to back: when each began, its cut, and its milliseconds."""
    started, calls = time.perf_counter(), []
    while (began := time.perf_counter()) - started < seconds:
        result = split.run(next(photos))
        calls.append((began - started, result.cut, (time.perf_counter() - began) * 1000))
    return calls


def steps(url: str, name: str, inputs: Sequence[Any]) -> list[bool]:
    """The right plan is `input` on the fast link and `output` on the slow one, each by a wide margin."""
    met, endless = [], itertools.cycle(inputs)
    with application(url, name, FAST) as (split, proxy):
        run_for(split, endless, 2)
        for scenario, right in ((SLOW, "output"), (FAST, "input")) * 2:
            proxy.reshape(scenario)
            calls = run_for(split, endless, _WATCH_S)
            settled = max((index + 1 for index, call in enumerate(calls) if call[1] != right), default=0)
            after_s = calls[settled][0] if settled < len(calls) else float("inf")
            met.append(
                verdict(
                    f"right again at {scenario.name}",
                    f"after {settled} calls, {after_s:.1f} s",
                    settled <= 5 or after_s <= 5,
                )
            )
    return met


def play(url: str, name: str, inputs: Sequence[Any], scenario: Scenario) -> dict[str, list[float]]:
    """Each call's milliseconds, by plan. The other fixed cuts send several times the input's bytes and cannot win.

    The plans take turns, so that a drift in the machine's speed falls on all alike. Each goes through the whole
    trace, which waits for it during the others' turns.
    """
    plans: dict[str, dict[str, Any]] = {
        "output": {"cut": "output"},
        "input": {"cut": "input", "codec": "pixels", "fallback": False, "deadline_ms": 60_000},
        "auto": {},
    }
    length_ms = scenario.trace_ms[-1]
    twice = np.concatenate([scenario.trace_ms, np.add(scenario.trace_ms, length_ms)])
    times: dict[str, list[float]] = {plan: [] for plan in plans}
    endless = {plan: itertools.cycle(inputs) for plan in plans}
    with ExitStack() as stack:
        clients = {
            plan: stack.enter_context(application(url, name, scenario, **plans[plan])) for plan in plans
        }
        while behind := [plan for plan in ("input", "auto") if sum(times[plan]) < length_ms]:
            times["output"] += [call[2] for call in run_for(clients["output"][0], endless["output"], 1)]
            for plan in behind:
                (split, proxy), at_ms = clients[plan], round(sum(times[plan]))
                ahead = twice[(twice > at_ms) & (twice < at_ms + 60_000)] - at_ms
                proxy.reshape(replace(scenario, trace_ms=ahead.tolist()))
                seconds = min(_TURN_S, (length_ms - at_ms + 1) / 1000)
                times[plan] += [call[2] for call in run_for(split, endless[plan], seconds)]
    return times


def traces(url: str, name: str, inputs: Sequence[Any], folder: Path) -> list[bool]:
    rows, met = [], []
    for path in sorted(folder.iterdir()):
        scenario = Scenario.from_trace(path.stem, read_trace(path), TRACE_RTT_MS, None)
        times = play(url, name, inputs, scenario)
        means = {plan: np.mean(values) for plan, values in times.items()}
        p95 = np.percentile(times["auto"], 95)
        rows.append(
            [
                path.stem,
                f"{scenario.link.bandwidth_mbps:.1f}",
                *(f"{mean:.0f}" for mean in means.values()),
                f"{p95:.0f}",
            ]
        )
        ratio = means["auto"] / min(means["output"], means["input"])
        met.append(
            verdict(f"{path.stem}: mean within 5% of the best fixed plan", f"{ratio:.3f}x", ratio <= 1.05)
        )
        met.append(
            verdict(
                f"{path.stem}: p95 under twice the local time",
                f"{p95 / means['output']:.2f}x",
                p95 < 2 * means["output"],
            )
        )
    print_table(["Trace", "Mean Mbit/s", "Fixed output ms", "Fixed input ms", "auto ms", "auto p95 ms"], rows)
    return met


def main() -> None:
    """Arguments: the photos' folder, and optionally the traces'."""
    become_device()
    bundle = bundle_for(GRID_MODELS["ResNet-50"])
    inputs = photos(Path(sys.argv[1]), bundle, 40)
    with one_core_server(bundle) as server:
        with slowed_bench(server.url, bundle.name, inputs):
            pass
        with slowed():
            met = steps(server.url, bundle.name, inputs)
            if len(sys.argv) > 2:
                met += traces(server.url, bundle.name, inputs, Path(sys.argv[2]))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
