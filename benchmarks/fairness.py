"""Nine polite devices on a server with one core, alone and beside one that sends ten times what the server can answer."""

from __future__ import annotations

import asyncio
import os
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.rig import (
    GRID_MODELS,
    become_device,
    bundle_for,
    one_core_server,
    photos,
    print_table,
    verdict,
)
from benchmarks.server_load import Case, Pool, Workload
from shared.tokens import add_token

_POLITE, _POLITE_LOAD, _FLOOD = 9, 0.3, 10  # the loads are shares of the server's capacity
_TURNS, _TURN_S = 3, 10


async def _send(port: int, case: Case, per_s: float, seed: int) -> list[tuple[str, float]]:
    """At random moments, whether or not the earlier requests have been answered."""
    pool, chance, calls, started = Pool(port), random.Random(seed), [], time.perf_counter()

    async def call() -> tuple[str, float]:
        begun = time.perf_counter()
        return await pool.outcome(case), (time.perf_counter() - begun) * 1000

    due = chance.expovariate(per_s)
    while due < _TURN_S:
        await asyncio.sleep(started + due - time.perf_counter())
        calls.append(asyncio.create_task(call()))
        due += chance.expovariate(per_s)
    found = await asyncio.gather(*calls)
    pool.close()
    return found


async def _turn(port: int, cases: list[Case], rates: list[float], turn: int) -> list[list[tuple[str, float]]]:
    sending = (_send(port, cases[index], rate, 100 * turn + index) for index, rate in enumerate(rates))
    return await asyncio.gather(*sending)


def _is_fair(bundle: Path, workload: Workload) -> bool:
    print(f"\nEach request has {len(workload.cases[-1].request) / 1000:.0f} kB.\n")
    capacity = workload.bare_per_s(2)
    polite, flood = {"Alone": [], "Beside the flood": []}, Counter[str]()
    with tempfile.TemporaryDirectory() as home:
        os.environ["CUTLINE_HOME"] = home
        headers = (
            f"host: cutline\r\nauthorization: Bearer {add_token(f'camera {index}')}"
            for index in range(_POLITE + 1)
        )
        cases = [
            replace(case, request=case.request.replace(b"host: cutline", header.encode(), 1))
            for case, header in zip(workload.cases, headers, strict=True)
        ]
        with one_core_server(bundle) as server:
            uvloop.run(Pool(server.port).outcome(cases[0]))
            for turn in range(_TURNS):
                for title, calls in polite.items():
                    rates = [_POLITE_LOAD * capacity / _POLITE] * _POLITE + [_FLOOD * capacity] * (
                        title != "Alone"
                    )
                    found = uvloop.run(_turn(server.port, cases, rates, turn))
                    calls += [call for device in found[:_POLITE] for call in device]
                    flood.update(outcome for device in found[_POLITE:] for outcome, _ in device)
    failed = {title: sum(outcome != "right" for outcome, _ in calls) for title, calls in polite.items()}
    times = {title: np.percentile([ms for _, ms in calls], (50, 95)) for title, calls in polite.items()}
    print_table(
        ["Polite devices", "Calls", "Lost or refused", "Median, ms", "95th percentile, ms"],
        [
            [title, len(calls), failed[title], *(f"{ms:.1f}" for ms in times[title])]
            for title, calls in polite.items()
        ],
    )
    print(f"The engine alone answers {capacity:.0f} a second.")
    print(f"The flood sent {flood.total() / _TURNS / _TURN_S:.0f}: {dict(flood)}.")
    ratio = times["Beside the flood"][1] / times["Alone"][1]
    met = [
        verdict("polite devices lose no call", f"{sum(failed.values())} lost", not sum(failed.values())),
        verdict("their 95th percentile at most doubles", f"{ratio:.2f} times", ratio <= 2),
    ]
    return all(met)


def main() -> None:
    """Arguments: the photos' folder, then optionally `pixels` or `raw`."""
    become_device()
    bundle = bundle_for(GRID_MODELS["ResNet-18"])
    sent = {"pixels": photos(Path(sys.argv[1]), bundle, _POLITE + 1), "raw": ()}
    met = [
        _is_fair(bundle, Workload(bundle, "input", _POLITE + 1, sent[one])) for one in sys.argv[2:] or sent
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
