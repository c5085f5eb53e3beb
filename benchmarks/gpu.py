"""A CUDA server on loopback: its time for a whole model beside eager and torch.compile, its agreement and throughput.

Only ResNet-18 is pretrained. The others have random weights, which do not change their times.
"""

from __future__ import annotations

import statistics
import sys
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx
import torch
import uvloop

import cutline
from benchmarks.rig import GRID_MODELS, bundle_for, photos, print_table, verdict
from benchmarks.server_load import CLIENTS, Workload, closed_loop
from cutline.models.sources import load_model
from cutline.server_process import ServerProcess
from dag.pytorch.devices import at_precision

MODELS = {
    "ResNet-18": GRID_MODELS["ResNet-18"],
    "ResNet-50": "torchvision:resnet50",
    "ViT-B/16": "torchvision:vit_b_16",
}
PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
RIVALS = {"Eager": None, "`torch.compile`": "default", "With `reduce-overhead`": "reduce-overhead"}
PHOTOS, LOAD_S = 64, 4


def local_ms(model: Any, photo: torch.Tensor) -> float:
    """From a tensor on the host to an answer on the host, in float32. The first runs, which may compile, are left out."""
    with at_precision("float32", torch.device("cuda")):
        times = timeit.repeat(lambda: model(photo.cuda()).cpu(), number=1, repeat=210)
    return statistics.median(times[10:]) * 1000


def rival(model: torch.nn.Module, mode: str | None) -> Any:
    torch.compiler.reset()
    return torch.compile(model, mode=mode) if mode else model


def served(url: str, name: str, inputs: Sequence[Any], expected: torch.Tensor) -> dict[str, float]:
    with cutline.connect(url, name, cut="input", codec="raw", fallback=False, device="cpu") as split:
        results = [split.run(photo) for photo in [*inputs] * 3][-len(inputs) :]
    scores = torch.cat([result.output for result in results])
    return {
        "server": statistics.median(result.timings["server"] for result in results),
        "total": statistics.median(result.timings["total"] for result in results),
        "error": float((scores - expected).norm() / expected.norm()),
        "top1": float((scores.argmax(1) == expected.argmax(1)).sum()),
        "reported": httpx.get(f"{url}/models/{name}", trust_env=False).json()["precision_agreement"],
    }


@torch.no_grad()
def main() -> None:
    if not torch.cuda.is_available():
        return print("Not run: this machine has no CUDA device.")
    bundles, inputs, expected, local = {}, {}, {}, {}
    for title, spec in MODELS.items():
        random_weights = spec.startswith("torchvision")
        bundles[title], model = (
            bundle_for(spec, random_weights),
            load_model(spec, random_weights=random_weights).model,
        )
        inputs[title] = photos(Path(sys.argv[1]), bundles[title], PHOTOS)
        expected[title] = model(torch.cat(inputs[title]))  # on the CPU
        local[title] = [local_ms(rival(model.cuda(), mode), inputs[title][0]) for mode in RIVALS.values()]
    figures = {}
    for precision in PRECISIONS:
        with ServerProcess(*bundles.values(), "--device", "cuda", "--precision", precision) as server:
            for title, bundle in bundles.items():
                figures[title, precision] = served(server.url, bundle.name, inputs[title], expected[title])
    print(torch.cuda.get_device_name(), "with torch", torch.__version__, end="\n\n")
    print_table(
        ["Model", *RIVALS, *(f"Server, {precision}" for precision in PRECISIONS), "Whole call, float32"],
        [
            [
                title,
                *(f"{ms:.2f}" for ms in local[title]),
                *(f"{figures[title, precision]['server']:.2f}" for precision in PRECISIONS),
                f"{figures[title, 'float32']['total']:.2f}",
            ]
            for title in MODELS
        ],
    )
    print_table(
        [
            "ResNet-18",
            "Relative L2 error",
            f"Same top-1, of {len(inputs['ResNet-18'])}",
            "`precision_agreement`",
        ],
        [
            [precision, f"{row['error']:.1e}", f"{row['top1']:.0f}", f"{row['reported']:.5f}"]
            for (title, precision), row in figures.items()
            if title == "ResNet-18"
        ],
    )
    cases, loads = Workload(bundles["ResNet-50"], "layer3").cases, {}
    for batch in (1, 16):
        with ServerProcess(bundles["ResNet-50"], "--device", "cuda", "--max-batch", batch) as server:
            loads[batch] = uvloop.run(closed_loop(server.port, cases, LOAD_S))
    print_table(
        [f"ResNet-50 after `layer3`, {CLIENTS} clients", "Answers/s"],
        [[f"`--max-batch {batch}`", f"{per_s:.0f}"] for batch, (per_s, _) in loads.items()],
    )
    error = max(figures[title, "float32"]["error"] for title in MODELS)
    wrong = sum(others for _, others in loads.values())
    met = [
        verdict("float32 on CUDA equals the model on a CPU", f"off by at most {error:.1e}", error < 1e-4),
        verdict("every client gets its own answer", f"{wrong} did not", not wrong),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
