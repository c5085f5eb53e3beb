"""Run every benchmark, or the named ones: python -m benchmarks DATA [NAME ...]

DATA is a folder with `photos/` and `traces/`. Each benchmark is a child process, so that a shell does not
take the slowed device for a stopped job.
"""

import subprocess
import sys
from pathlib import Path

if len(sys.argv) < 2:
    sys.exit(__doc__)
photos, traces = (str(Path(sys.argv[1], name)) for name in ("photos", "traces"))
BENCHMARKS = {
    "every_cut": [photos],
    "coverage": [],
    "agreement": [photos],  # before the grid, which uses its calibration
    "grid": [photos],
    "prediction": [photos],
    "overhead": [],
    "tooling": [photos],
    "memory": [],
    "resilience": [photos],
    "adaptation": [photos, traces],
    "streams": [photos],
    "server_load": [],
    "fuzz": [],
    "replicas": [],
    "accuracy": [photos],
    "gpu": [photos],
}
if unknown := set(sys.argv[2:]) - BENCHMARKS.keys():
    sys.exit(f"Unknown benchmark {min(unknown)!r}. Known: {', '.join(BENCHMARKS)}.")
missed = []
for name in sys.argv[2:] or BENCHMARKS:
    print(f"\n## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *BENCHMARKS[name]]).returncode:
        missed.append(name)
sys.exit(f"Missed a target: {', '.join(missed)}" if missed else 0)
