"""1,000 calls while the server is killed, restarted and frozen, and the link is black-holed and cut."""

from __future__ import annotations

import signal
import sys
import time
from collections import Counter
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
    total_ms: float


def run_through_faults(
    bundle: Path, model: Any, inputs: Sequence[Any], cut: str, deadline_ms: float, calls_per_phase: int
) -> list[Outcome]:
    """A hook client and a fetching client take turns. Each fault strikes while both are using the server."""
    with torch.no_grad():
        expected = [model(x) for x in inputs]
    outcomes: list[Outcome] = []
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
                outcomes.append(Outcome(fault, right, result.ran_locally, total_ms))
                return result.ran_locally

            def phase(fault: str) -> None:
                for number in range(calls_per_phase):
                    call((hooked, fetched)[number % 2], fault)

            for fault in FAULTS:
                if fault in ("frozen", "killed"):
                    server.process.send_signal(signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
                else:
                    link.mode = fault
                phase(fault)
                link.mode = "pass"
                if fault == "frozen":
                    server.process.send_signal(signal.SIGCONT)
                elif fault == "killed":
                    server.close()
                    server = one_core_server(bundle, port=server.port)
                limit = time.monotonic() + _RECOVERY_S
                while any([call(hooked, "recovering"), call(fetched, "recovering")]):
                    if time.monotonic() > limit:
                        raise TimeoutError(f"The clients did not return to the server after it was {fault}.")
                    time.sleep(0.1)
                phase("healthy")
    finally:
        server.close()
    return outcomes


def main() -> None:
    from cutline.models.sources import load_model

    become_device()
    spec, deadline_ms = GRID_MODELS["ResNet-18"], 300
    bundle, model = bundle_for(spec), load_model(spec).model
    inputs = photos(Path(sys.argv[1]), bundle, 20)
    outcomes = run_through_faults(bundle, model, inputs, "layer2", deadline_ms, calls_per_phase=100)
    local_ms = sorted(o.total_ms for o in outcomes if o.ran_locally)[
        sum(o.ran_locally for o in outcomes) * 3 // 4
    ]
    rows = []
    for fault, count in Counter(outcome.fault for outcome in outcomes).items():
        mine = [outcome for outcome in outcomes if outcome.fault == fault]
        rows.append(
            [
                fault,
                count,
                sum(o.ran_locally for o in mine),
                sum(not o.right for o in mine),
                f"{max(o.total_ms for o in mine):.0f}",
            ]
        )
    print_table(["State", "Calls", "Finished locally", "Wrong", "Slowest ms"], rows)
    slowest = max(outcome.total_ms for outcome in outcomes)
    met = [
        verdict(
            "none lost or wrong",
            f"{sum(o.right for o in outcomes)} of {len(outcomes)} right",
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
