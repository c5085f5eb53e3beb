"""Pretrained DETR, DistilBERT and Whisper through a real server, against the publishers' own pipelines."""

from __future__ import annotations

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import wave
from collections import Counter
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
import transformers
from torchvision.ops import box_iou

import cutline
from benchmarks.rig import bundle_for, command, verdict
from cutline.files.inputs import expand
from cutline.server_process import ServerProcess
from cutline.study.links import Scenario, through
from dag.bundle.reader import Bundle
from shared.media.photos import read_photo
from shared.options import LINKS

DETR, WHISPER = "facebook/detr-resnet-50", "openai/whisper-tiny"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "The parcel came a day early and the kettle works beautifully.",
    "Nobody answered the phone, and the soup was cold.",
    "It was fine, I suppose, though I would not go back in a hurry.",
    "What a morning!",
]
_BACKBONE, _LEVEL = "model.backbone", 0.95
Boxes = list[dict[str, Any]]


def _infer(url: str, name: str, photos: list[Path], *flags: Any) -> list[dict[str, Any]]:
    printed = command("infer", *photos, "--server", url, "--model", name, "--json", "--no-fallback", *flags)
    return list(map(json.loads, printed.splitlines()))


def _worst_px(ours: Boxes, theirs: Boxes) -> float:
    """The pipeline drops each corner's fraction, so up to 1 px of this is its own."""
    if Counter(one["label"] for one in ours) != Counter(one["label"] for one in theirs):
        return float("inf")
    gaps = (
        min(
            np.abs(np.subtract(one["box"], list(other["box"].values()))).max()
            for one in ours
            if one["label"] == other["label"]
        )
        for other in theirs
    )
    return max(gaps, default=0)


def _matched(first: Boxes, second: Boxes) -> int:
    """How many of the first have one of the second. Apart from calibration's own count, which is under test."""
    free, count = list(second), 0
    for one in first:
        overlaps = [
            box_iou(torch.tensor([one["box"]]), torch.tensor([other["box"]])).item()
            * (one["label"] == other["label"])
            for other in free
        ]
        if max(overlaps, default=0) >= 0.5:
            del free[int(np.argmax(overlaps))]
            count += 1
    return count


def _agreed(pairs: list[tuple[Boxes, Boxes]], least_score: float) -> tuple[float, int]:
    """Of both answers' boxes from this score up, the share that the other answer has too, and their number."""
    ways = [
        ([one for one in ours if one["score"] >= least_score], theirs)
        for pair in pairs
        for ours, theirs in (pair, pair[::-1])
    ]
    count = sum(len(ours) for ours, _ in ways)
    return sum(_matched(*way) for way in ways) / count, count


def boxes(folder: Path) -> bool:
    bundle, photos = bundle_for(f"hf:{DETR}"), expand([folder])
    by_shape = sorted(photos, key=lambda photo: np.divide(*read_photo(photo).size))
    chosen = [by_shape[round(place)] for place in np.linspace(0, len(photos) - 1, 20)]
    with ServerProcess(bundle) as server:
        ours = _infer(server.url, bundle.name, chosen, "--cut", "input", "--codec", "pixels")
        metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
    reply_kb = float(re.findall(r'direction="sent".*? (\S+)', metrics)[0]) / len(chosen) / 1000
    theirs = list(map(transformers.pipeline("object-detection", DETR, device="cpu"), map(str, chosen)))
    worst = max(_worst_px(line["boxes"], found) for line, found in zip(ours, theirs, strict=True))
    figure = f"{worst:.2f} px at worst, over {sum(map(len, theirs))} boxes"
    met = verdict("DETR's boxes within 2 px of the pipeline's", figure, worst <= 2)
    return verdict("a reply under 45 kB", f"{reply_kb:.1f} kB", reply_kb < 45) and met


def agreement(folder: Path) -> bool:
    """It calibrates on every fourth photo, and tests on as many others over `4g`."""
    bundle, photos, link = bundle_for(f"hf:{DETR}"), expand([folder]), LINKS["4g"]
    with tempfile.TemporaryDirectory() as samples:
        for photo in photos[::4]:
            shutil.copy(photo, samples)
        print(command("calibrate", bundle, samples, "--cuts", _BACKBONE))
    unseen = photos[2::4]
    with ServerProcess(bundle) as server, through(server.url, Scenario("4g", link)) as (url, _):
        exact = _infer(server.url, bundle.name, unseen, "--cut", _BACKBONE, "--codec", "zstd")
        lossy = _infer(url, bundle.name, unseen, "--cut", _BACKBONE, "--min-agreement", _LEVEL)
    pairs = [(first["boxes"], second["boxes"]) for first, second in zip(exact, lossy, strict=True)]
    exact_kb, lossy_kb = (np.mean([line["bytes_sent"] for line in lines]) / 1000 for lines in (exact, lossy))
    figure = f"{lossy_kb:.0f} kB of {exact_kb:.0f}, with {dict(Counter(line['codec'] for line in lossy))}"
    met = verdict("at most a third of the lossless upload", figure, bool(lossy_kb <= exact_kb / 3))
    print("Of all the boxes, sure or not, {:.1%} of {} agree.".format(*_agreed(pairs, 0)))
    agreed, count = _agreed(pairs, Bundle(bundle).calibration().sure_score)
    figure = f"{agreed:.1%} of both answers' {count} sure boxes in {len(unseen)} photos"
    return verdict(f"agreement of {_LEVEL:.0%} on unseen photos", figure, agreed >= _LEVEL) and met


def text(_: Path) -> bool:
    bundle, limits = (
        bundle_for(f"hf:{SENTIMENT}"),
        {"keep_input": True, "may_send": ["attention_mask"], "max_memory_mb": 150},
    )
    plain = transformers.pipeline("sentiment-analysis", SENTIMENT, device="cpu")
    with ServerProcess(bundle) as server, cutline.connect(server.url, bundle.name, **limits) as split:
        ours = transformers.pipeline("sentiment-analysis", split.module(), tokenizer=SENTIMENT, device="cpu")(
            SENTENCES
        )
        cut = Bundle(bundle).cut(
            (result := split.run(**plain.tokenizer(SENTENCES[0], return_tensors="pt"))).cut
        )
    pairs = list(zip(ours, plain(SENTENCES), strict=True))
    gap = max(abs(one["score"] - other["score"]) + (one["label"] != other["label"]) for one, other in pairs)
    is_inside = not cut.local and ("input", 0) not in cut.crossing
    return verdict(
        "the sentiment pipeline is unchanged",
        f"within {gap:.1g}, cut at {result.cut}",
        gap < 1e-4 and is_inside,
    )


def _spoken(sentence: str) -> np.ndarray:
    """By espeak-ng, at 16 kHz."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["espeak-ng", "-s", "140", "-w", f"{folder}/said.wav", sentence], check=True)
        with wave.open(f"{folder}/said.wav") as file:
            samples, rate = (
                np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15,
                file.getframerate(),
            )
    return np.interp(np.arange(0, len(samples), rate / 16_000), np.arange(len(samples)), samples)


def speech(_: Path) -> bool:
    bundle, processor = bundle_for(f"hf:{WHISPER}"), transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
    inputs = [processor(_spoken(one), sampling_rate=16_000, return_tensors="pt") for one in SENTENCES]

    def transcripts() -> list[str]:
        return [
            processor.batch_decode(model.generate(**one, language="en"), skip_special_tokens=True)[0]
            for one in inputs
        ]

    plain = transcripts()
    with (
        ServerProcess(bundle) as server,
        cutline.connect(server.url, bundle.name, cut="layers.1", fallback=False) as split,
    ):
        model.model.encoder = split.module()
        ours = transcripts()
    return verdict("Whisper's transcripts are unchanged", str(ours), ours == plain and all(plain))


def main() -> None:
    parts = {part.__name__: part for part in (boxes, text, speech, agreement)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    met = [parts[name](options.photos) for name in options.parts or parts]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
