"""1,000 calls, each made while the server is dead or frozen, or the link is black-holed or cut."""

from __future__ import annotations

import signal
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import cutline
from benchmarks.faults import FaultyLink
from benchmarks.rig import (
    GRID_MODELS,
    become_device,
    bundle_for,
    one_core_server,
    photos,
    print_table,
    verdict,
)

FAULTS = ("black_hole", "cut_request", "cut_reply", "frozen", "killed")
_RECOVERY_S = 30


@dataclass
class Outcome:
    fault: str
    right: bool
    ran_locally: bool
    request_lost: bool  # it was sent into the fault; later calls know of it, and send nothing
    total_ms: float


def run_through_faults(
    bundle: Path,
    model: Any,
    inputs: Sequence[Any],
    cut: str,
    deadline_ms: float,
    strikes: int,
    calls_per_strike: int,
) -> tuple[list[Outcome], dict[str, list[float]]]:
    """A hook client and a fetching client take turns. Each fault strikes while both are using the server.

    Returns every call, and by fault the seconds from its end until both had the server again.
    """
    with torch.no_grad():
        expected = [model(x) for x in inputs]
    outcomes: list[Outcome] = []
    recoveries: dict[str, list[float]] = {fault: [] for fault in FAULTS}
    server = one_core_server(bundle)
    options = {"cut": cut, "codec": "raw", "deadline_ms": deadline_ms}
    try:
        with (
            FaultyLink(server.port) as link,
            cutline.connect(link.url, bundle.name, model, **options) as hooked,
            cutline.connect(link.url, bundle.name, **options) as fetched,
        ):

            def call(split: Any, fault: str) -> bool:
                index, started = len(outcomes) % len(inputs), time.perf_counter()
                result = split.run(inputs[index])
                total_ms = (time.perf_counter() - started) * 1000
                right = torch.allclose(result.output, expected[index], rtol=1e-3, atol=1e-3)
                lost = result.ran_locally and result.bytes_sent > 0
                outcomes.append(Outcome(fault, right, result.ran_locally, lost, total_ms))
                return result.ran_locally

            for fault in FAULTS * strikes:
                if fault in ("frozen", "killed"):
                    server.process.send_signal(signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
                else:
                    link.mode = fault
                for number in range(calls_per_strike):
                    call((hooked, fetched)[number % 2], fault)
                link.mode = "pass"
                if fault == "frozen":
                    server.process.send_signal(signal.SIGCONT)
                elif fault == "killed":
                    server.close()
                    server = one_core_server(bundle, port=server.port)
                ended = time.monotonic()
                while any([call(hooked, "recovering"), call(fetched, "recovering")]):
                    if time.monotonic() > ended + _RECOVERY_S:
                        raise TimeoutError(f"The clients did not return to the server after it was {fault}.")
                    time.sleep(0.1)
                recoveries[fault].append(time.monotonic() - ended)
    finally:
        server.close()
    return outcomes, recoveries


def main() -> None:
    from cutline.models.sources import load_model

    become_device()
    spec, deadline_ms = GRID_MODELS["ResNet-18"], 300
    bundle, model = bundle_for(spec), load_model(spec).model
    inputs = photos(Path(sys.argv[1]), bundle, 20)
    outcomes, recoveries = run_through_faults(
        bundle, model, inputs, "layer2", deadline_ms, strikes=10, calls_per_strike=20
    )
    struck = [outcome for outcome in outcomes if outcome.fault in FAULTS]
    local_ms = statistics.quantiles(outcome.total_ms for outcome in struck if not outcome.request_lost)[2]
    rows = []
    for fault in FAULTS:
        mine = [outcome for outcome in struck if outcome.fault == fault]
        counts = len(mine), sum(o.request_lost for o in mine), sum(not o.right for o in mine)
        rows.append(
            [
                fault,
                *counts,
                f"{max(o.total_ms for o in mine):.0f}",
                f"{statistics.median(recoveries[fault]):.2f}",
            ]
        )
    print_table(["Fault", "Calls", "Requests lost", "Wrong", "Slowest ms", "Back after s"], rows)
    slowest = max(outcome.total_ms for outcome in outcomes)
    met = [
        verdict(
            "none lost or wrong",
            f"{sum(o.right for o in struck)} of {len(struck)} right during faults",
            all(o.right for o in outcomes),
        ),
        verdict(
            "within deadline + local time",
            f"{slowest:.0f} ms against {deadline_ms} + {local_ms:.0f}",
            slowest <= deadline_ms + local_ms,
        ),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
