"""Whether `cutline infer` gives the top-1 of each publisher's own pipeline."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import timm
import torch
import transformers
from PIL import Image

from benchmarks.rig import GRID_MODELS, bundle_for, command, verdict
from cutline.server_process import ServerProcess


@torch.no_grad()
def top1(photos: Path) -> list[bool]:
    met = []
    for title, spec in GRID_MODELS.items():
        family, _, name = spec.partition(":")
        if family == "timm":
            model = timm.create_model(name, pretrained=True).eval()
            transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
        else:
            model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
            processor = transformers.AutoImageProcessor.from_pretrained(name)
        bundle = bundle_for(spec)
        with ServerProcess(bundle) as server:
            printed = command("infer", photos, "--server", server.url, "--model", bundle.name, "--json")
        lines, equal = [json.loads(line) for line in printed.splitlines()], 0
        for line in lines:
            image = Image.open(line["file"]).convert("RGB")
            scores = (
                model(transform(image)[None])
                if family == "timm"
                else model(**processor(image, return_tensors="pt")).logits
            )
            equal += line["top"][0]["index"] == scores.argmax()
        met.append(
            verdict(
                f"{title} gives the publisher's top-1", f"{equal} of {len(lines)}", bool(equal == len(lines))
            )
        )
    return met


if __name__ == "__main__":
    sys.exit(not all(top1(Path(sys.argv[1]))))
