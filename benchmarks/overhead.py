"""What client, wire and server add to the compute on loopback, for a 100 kB payload."""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import cutline
from benchmarks.rig import become_device, one_core_server, verdict

CALLS = 2000


def main() -> None:
    become_device()
    x = torch.randn(1, 25, 1000)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = cutline.prepare(
            nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten()), (x,), Path(scratch, "light")
        )
        with one_core_server(bundle.folder) as server:
            medians = {}
            for cut in ("output", "input"):  # the first is the compute alone
                with cutline.connect(server.url, "light", cut=cut, codec="raw", fallback=False) as split:
                    times = []
                    for _ in range(CALLS):
                        started = time.perf_counter()
                        result = split.run(x)
                        times.append((time.perf_counter() - started) * 1000)
                medians[cut] = statistics.median(times)
    print(
        f"{result.bytes_sent:,} bytes: {medians['input']:.2f} ms by the server, {medians['output']:.2f} ms locally"
    )
    added_ms = medians["input"] - medians["output"]
    sys.exit(not verdict("at most 2 ms over the compute", f"{added_ms:.2f} ms", added_ms <= 2))


if __name__ == "__main__":
    main()
