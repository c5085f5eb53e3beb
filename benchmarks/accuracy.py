"""`evaluate` against a plain PyTorch loop, and what pruning half of ResNet-18 costs and saves.

python -m benchmarks.accuracy PHOTOS
"""

from __future__ import annotations

import argparse
import csv
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import httpx
import timm
import torch
from PIL import Image

from benchmarks import rig
from cutline.accuracy.classes import Classes
from cutline.accuracy.datasets import read_training_split
from cutline.server_process import ServerProcess

SPEC = rig.GRID_MODELS["ResNet-18"]
CUT, RATE_PERCENT, STEPS = "layer3", 50, 10


def plain_errors(photos: Path) -> list[float]:
    """Top-1 and top-5 error with none of Cutline's code."""
    model = timm.create_model(SPEC.removeprefix("timm:"), pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    rows = list(csv.DictReader((photos / "labels.csv").read_text().splitlines()))
    misses = {1: 0, 5: 0}
    for row in rows:
        with torch.no_grad():
            scores = model(transform(Image.open(photos / row["file"]).convert("RGB"))[None])[0]
        for k in misses:
            misses[k] += int(row["class_index"]) not in scores.topk(k).indices
    return [count / len(rows) for count in misses.values()]


def download_bytes(url: str, name: str, files: list[str]) -> int:
    """What crosses the link when these files are asked for as a device asks."""
    with httpx.Client(base_url=f"{url}/models/{name}/files", headers={"accept-encoding": "zstd"}) as client:
        return sum(client.get(file).raise_for_status().num_bytes_downloaded for file in files)


def errors(row: dict[str, Any]) -> list[float]:
    return [row["top1_error"], row["top5_error"]]


def percent(shares: list[float]) -> list[str]:
    return [f"{share:.2%}" for share in shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="A folder of photos with a labels.csv.")
    photos = parser.parse_args().photos.resolve()
    dense, plain = rig.bundle_for(SPEC), plain_errors(photos)
    with tempfile.TemporaryDirectory() as scratch:
        weights, pruned, table = (Path(scratch, name) for name in ("pruned.pth", "pruned", "held-out.csv"))
        flags = ("--rate", RATE_PERCENT, "--data", photos, "--steps", STEPS, "--out", weights, "--json")
        report = json.loads(rig.command("prune", SPEC, *flags))
        rig.command("prepare", SPEC, "--weights", weights, "--out", pruned)
        saved = [weight for weight in torch.load(weights).values() if weight.ndim == 4]
        held_out = read_training_split(photos, Classes(1000, None))[1]
        table.write_text("file,class_index\n" + "".join(f'"{s.source}",{s.label}\n' for s in held_out))
        with ServerProcess(dense, pruned) as server:
            rows, sizes = {}, {}
            for folder, data in ((dense, photos), (pruned, table)):
                served = ("--server", server.url, "--model", folder.name, "--cuts", CUT, "--codec", "raw")
                rows[folder] = json.loads(rig.command("evaluate", data, *served, "--json"))["rows"]
                files = httpx.get(f"{server.url}/models/{folder.name}").json()["files"]
                on_disk = sum((folder / file).stat().st_size for file in files)
                sizes[folder] = on_disk, download_bytes(server.url, folder.name, files)

    rig.print_table(
        ["ResNet-18, all photos", "top-1 error", "top-5 error"],
        [["plain PyTorch loop", *percent(plain)]]
        + [[f"evaluate, cut `{row['cut']}`", *percent(errors(row))] for row in rows[dense]],
    )
    zeros = [1 - row["nonzero"] / row["conv_weights"] for row in report["rows"]]
    in_file = sum(int((weight == 0).sum()) for weight in saved) / sum(weight.numel() for weight in saved)
    tuned, split = report["rows"][-1], rows[pruned][-1]
    rig.print_table(
        [f"{len(held_out)} held-out photos", "zero convolution weights", "top-1 error", "top-5 error"],
        [
            [row["stage"], *percent([zero, *errors(row)])]
            for row, zero in zip(report["rows"], zeros, strict=True)
        ]
        + [[f"fine-tuned, served with the cut `{CUT}`", *percent([in_file, *errors(split)])]],
    )
    print(f"Fine-tuning took {STEPS} steps on the other {report['trained_on']} photos.\n")
    rig.print_table(
        ["Whole bundle", "on disk, MB", "downloaded, MB"],
        [
            [name, *(f"{size / 1e6:.1f}" for size in sizes[folder])]
            for name, folder in (("dense", dense), (f"pruned at {RATE_PERCENT}%", pruned))
        ],
    )
    ratio = sizes[pruned][1] / sizes[dense][1]
    verdicts = [
        rig.verdict(
            "evaluate equals the plain loop",
            " and ".join(percent(plain)),
            all(errors(row) == plain for row in rows[dense]),
        ),
        rig.verdict(
            "half the convolution weights are zero, also after fine-tuning",
            f"{in_file:.2%}",
            all(abs(zero - RATE_PERCENT / 100) < 1e-4 for zero in [*zeros[1:], in_file]),
        ),
        rig.verdict(
            "the pruned model serves through a split",
            f"{split['agreement']:.0%} agreement",
            errors(split) == errors(tuned) and split["agreement"] == 1 and split["bytes_sent"] > 0,
        ),
        rig.verdict("a device downloads less", f"{ratio:.0%} of the dense bytes", ratio < 1),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
