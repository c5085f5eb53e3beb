"""The base install in a fresh environment: its size, its start beside bare ONNX Runtime, its answers and downloads."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image

import cutline
from benchmarks.faults import FaultyLink
from benchmarks.rig import GRID_MODELS, bundle_for, print_table, verdict
from cutline.files.inputs import PHOTO, expand
from cutline.server_process import ServerProcess

_RUNS = 9
_BARE = """
import sys, numpy as np, onnxruntime
from PIL import Image
photo = np.asarray(Image.open(sys.argv[2]).convert("RGB").resize((224, 224), Image.BICUBIC), np.float32) / 255
x = ((photo - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])).transpose(2, 0, 1)[None]
print(onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": x})[0].argmax())
"""
# A child's peak starts at its parent's size, so a small parent stands between.
_PEAK = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); print(r.getrusage(-1).ru_maxrss)"


def install(folder: Path) -> Path:
    source = shutil.copytree(
        Path(__file__).parents[1], folder / "source", ignore=shutil.ignore_patterns(".*")
    )
    venv.create(folder / "env", with_pip=True)
    subprocess.run([folder / "env/bin/pip", "install", "-q", source], check=True, capture_output=True)
    return folder / "env"


def output_of(*command: Any) -> str:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), env=env, cwd="/", capture_output=True, text=True)
    return done.stdout if done.returncode == 0 else sys.exit(done.stderr)


def starts(python: Path, commands: dict[str, list[Any]]) -> list[bool]:
    """They take turns, so that drift reaches all alike."""
    peaks, times = {}, {name: [] for name in commands}
    for name, command in commands.items():
        output_of(*command)
        peaks[name] = int(output_of(python, "-c", _PEAK, *command).split()[-1]) * 1024 / 1e6
    for _ in range(_RUNS):
        for name, command in commands.items():
            started = time.perf_counter()
            output_of(*command)
            times[name].append(time.perf_counter() - started)
    bare, *others = medians = list(map(statistics.median, times.values()))
    rows = [
        [name, f"{s:.2f}", f"{s / bare:.1f}", f"{peaks[name]:.0f}"]
        for name, s in zip(times, medians, strict=True)
    ]
    print_table(["From process start to exit", "s", "Times bare", "Peak MB"], rows)
    return [
        verdict(
            "a warm start within 4 times bare", f"at most {max(others) / bare:.1f}", max(others) <= 4 * bare
        ),
        verdict("a peak under 300 MB", f"at most {max(peaks.values()):.0f} MB", max(peaks.values()) < 300),
    ]


@torch.no_grad()
def answers(infer: list[Any], model: Any, photos: Path) -> bool:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    theirs = [
        int(model(transform(Image.open(path).convert("RGB"))[None]).argmax()) for path in expand([photos])
    ]
    right = []
    for cut in ("input", "layer2", "output"):
        lines = map(json.loads, output_of(*infer, photos, "--cut", cut, "--json").splitlines())
        right.append(sum(line["top"][0]["index"] == top for line, top in zip(lines, theirs, strict=True)))
    return verdict(
        "the publisher's top-1 at three cuts", f"{right} of {len(theirs)}", min(right) == len(theirs)
    )


def downloaded_mb(folder: Path) -> float:
    with ServerProcess(folder, "--device", "cpu") as server, FaultyLink(server.port) as link:
        cutline.connect(link.url, folder.name, cut="output", device="cpu").close()
        return link.down_bytes / 1e6


def downloads(scratch: Path, model: Any, first: Path) -> list[bool]:
    from transformers import AutoModelForCausalLM

    layer = model.layer3[0].conv2
    layer.weight.data *= 1.01
    example = torch.randn(1, 3, 224, 224).clamp(0, 1).round()
    downloaded_mb(first)
    again_mb = downloaded_mb(cutline.prepare(model, (example,), scratch / "retrained").folder)
    text = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    text_mb = downloaded_mb(cutline.prepare(text, (torch.arange(8)[None],), scratch / "text").folder)
    layer_mb, weights_mb = layer.weight.nbytes / 1e6, sum(w.nbytes for w in text.parameters()) / 1e6
    return [
        verdict(
            "one retrained layer",
            f"{again_mb:.2f} MB for a layer of {layer_mb:.2f}",
            again_mb < layer_mb + 0.25,
        ),
        verdict(
            "distilgpt2's tied weights once",
            f"{text_mb:.0f} MB for {weights_mb:.0f}",
            text_mb < weights_mb + 1,
        ),
    ]


def main() -> None:
    bundle = bundle_for(GRID_MODELS["ResNet-18"])
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["CUTLINE_HOME"] = str(scratch / "home")
        env, graph = install(scratch), scratch / "bare.onnx"
        size_mb = sum(file.lstat().st_size for file in env.rglob("*")) / 1e6
        met = [verdict("the environment within 400 MB", f"{size_mb:.0f} MB", size_mb <= 400)]
        torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), graph, input_names=["x"], verbose=False)
        with ServerProcess(bundle, "--device", "cpu") as server:
            python = env / "bin/python"
            infer = [env / "bin/cutline", "infer", "--server", server.url, "--model", bundle.name]
            commands = {"Bare ONNX Runtime": [python, "-c", _BARE, graph, PHOTO]}
            commands |= {
                f"`--cut {cut}`": [*infer, PHOTO, "--cut", cut]
                for cut in ("auto", "input", "layer2", "output")
            }
            met += [*starts(python, commands), answers(infer, model, Path(sys.argv[1]).resolve())]
        met += downloads(scratch, model, bundle)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
