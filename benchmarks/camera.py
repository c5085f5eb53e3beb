"""`watch` beside a relay of the camera's stream, and `predict` beside preprocessing on the device, and live cameras.

Arguments: the videos' folder, and optionally `live`, `rates`, `stills`, `photos`, or some of the models' titles.
"""

from __future__ import annotations

import io
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

import cutline
from benchmarks import rival
from benchmarks.agreement import LEVEL
from benchmarks.camera_live import live
from benchmarks.cells import application, slowed_bench
from benchmarks.rig import (
    GRID_MODELS,
    SERVER_CORE,
    become_device,
    bundle_for,
    one_core_server,
    print_table,
    slowed,
    verdict,
)
from cutline.models.sources import load_model
from cutline.study.links import Scenario
from dag.bundle.reader import Bundle
from dag.tasks.agreement import agreement
from edge_client.media.prediction import brief_output
from shared.calibration import SURE_SCORE
from shared.options import LINKS
from tests.clips import write_clip

DETR = "hf:facebook/detr-resnet-50"
MODELS = {
    "ResNet-50": (GRID_MODELS["ResNet-50"], None, 300),
    "DETR at 320": (DETR, 320, 40),
}  # and frames to time
WARM_UP, _COMPARED, _PHOTOS, _STILL_FRAMES = 20, 10, 6, 300
_REQUEST_BYTES = 450


class Cell(NamedTuple):
    fps: float
    relay_fps: float
    sent_bytes: float  # for each frame
    own_bytes: float  # of the video's, for each frame
    plans: Counter[str]
    predictions: list[cutline.Prediction]


def first_picture(clip: Path) -> Any:
    with av.open(str(clip)) as container:
        return next(container.decode(video=0)).to_image()


@contextmanager
def relay(spec: str, bundle: Bundle, clip: Path) -> Iterator[Callable[[int], float]]:
    """Gives the seconds that its next so many frames take."""
    preprocess, picture = bundle.manifest.preprocess, first_picture(clip)
    resized, (top, left), (height, width) = preprocess.window(picture.height, picture.width)
    graph = bundle.folder.with_name(f"{bundle.name}.{height}x{width}.rival.onnx")
    if not graph.exists():
        rival.export(
            load_model(spec).model,
            np.zeros((height, width, 3), np.uint8),
            preprocess.mean,
            preprocess.std,
            graph,
        )
    described = json.dumps(
        [resized[::-1], [left, top, left + width, top + height], preprocess.interpolation.upper()]
    )
    command = [sys.executable, Path(__file__).with_name("relay.py"), graph, clip, str(SERVER_CORE), described]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def seconds(count: int) -> float:
            print(count, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        seconds(WARM_UP)
        yield seconds


def time_cell(
    url: str, spec: str, bundle: Bundle, clip: Path, link: str, count: int, relayed: int, **options: Any
) -> Cell:
    """The relay runs half of the frames before Cutline and half after, so that drift falls on both alike.

    The link `wifi to 3g` is the first while the client connects, and the second from just before the first frame.
    """
    first, *_, last = (Scenario(name, LINKS[name]) for name in link.split(" to ") * 2)
    with av.open(str(clip)) as container:
        sizes = [packet.size for packet in container.demux(video=0)]
    with relay(spec, bundle, clip) as relay_s:
        relayed_s = relay_s(relayed // 2)
        with (
            slowed(),
            application(url, bundle.name, first, **options) as (split, proxy),
            closing(split.watch(clip)) as frames,
        ):
            proxy.reshape(last)
            list(itertools.islice(frames, WARM_UP))
            started, sent_bytes = time.perf_counter(), proxy.up_bytes()
            predictions = list(itertools.islice(frames, count))
            seconds, sent_bytes = time.perf_counter() - started, proxy.up_bytes() - sent_bytes
        relayed_s += relay_s(relayed - relayed // 2)
    plans = Counter("on the device" if one.result.ran_locally else one.result.codec for one in predictions)
    return Cell(
        count / seconds,
        relayed / relayed_s,
        sent_bytes / count,
        statistics.fmean(sizes[WARM_UP : WARM_UP + count]),
        plans,
        predictions,
    )


def is_same(first: cutline.Prediction, second: cutline.Prediction) -> bool:
    ours, theirs = (
        [[one.index, 100 * one.score, *getattr(one, "box", ())] for one in each.boxes or each.top]
        for each in (first, second)
    )
    return len(ours) == len(theirs) and np.allclose(ours, theirs, atol=0.05)


def rates(url: str, title: str, bundle: Bundle, clips: list[Path]) -> list[bool]:
    (spec, _, count), rows, cells, same = MODELS[title], [], [], []
    with cutline.connect(url, bundle.name, cut="output") as local:
        for clip, link in itertools.product(clips, ("3g", "4g", "wifi to 3g")):
            cells.append(cell := time_cell(url, spec, bundle, clip, link, count, count))
            same += [
                is_same(one, local.predict(one.image)) for one in cell.predictions[:: count // _COMPARED]
            ]
            rates = f"{cell.relay_fps:.1f}", f"{cell.fps:.1f}", f"{cell.fps / cell.relay_fps:.2f}"
            rows.append(
                [
                    title,
                    clip.stem,
                    link,
                    *rates,
                    f"{cell.own_bytes:.0f}",
                    f"{cell.sent_bytes:.0f}",
                    dict(cell.plans),
                ]
            )
            print(*rows[-1], file=sys.stderr, flush=True)
    print_table(
        ["Model", "Clip", "Link", "Relay frames/s", "Cutline", "Ratio", "A frame's bytes", "Sent", "Frames"],
        rows,
    )
    carried = [
        cell
        for cell, (_, _, link, *_) in zip(cells, rows, strict=True)
        if LINKS[link.split()[-1]].upload_ms(cell.own_bytes + _REQUEST_BYTES) * cell.relay_fps < 1000
    ]
    slowest = min(cell.fps / cell.relay_fps for cell in carried)
    most = max(cell.sent_bytes / (1.2 * cell.own_bytes + _REQUEST_BYTES) for cell in cells)
    return [
        verdict(
            f"{title} at 0.9x the relay, where the link allows",
            f"at least {slowest:.2f}x",
            slowest >= 0.9,
        ),
        verdict(
            f"{title} sends at most 1.2x the video and {_REQUEST_BYTES} bytes a frame",
            f"{most:.2f}x that",
            most <= 1,
        ),
        verdict(f"{title} answers as the device does", f"{sum(same)} of {len(same)}", all(same)),
    ]


def panned(clip: Path, out: Path, count: int) -> Path:
    """A clip in which everything moves: the first frames of another, each shifted further sideways."""
    with av.open(str(clip)) as container:
        frames = [
            frame.to_ndarray(format="rgb24") for frame in itertools.islice(container.decode(video=0), count)
        ]

    def window(index: int) -> np.ndarray:
        return np.roll(frames[index], 6 * index, axis=1)

    return write_clip(out, count, draw=window, g="30", crf="28")


def stills(url: str, title: str, bundle: Bundle, clips: list[Path]) -> list[bool]:
    """At 0.99 on `4g`. Every frame of the fixed camera, which is the last clip, is compared with its exact answer."""
    (spec, _, count), meaning = MODELS[title], bundle.manifest.meaning
    fixed = time_cell(url, spec, bundle, clips[-1], "4g", _STILL_FRAMES, count, min_agreement=LEVEL)
    with (
        cutline.connect(url, bundle.name, cut="input", codec="source") as split,
        closing(split.watch(clips[-1])) as frames,
    ):
        exact = list(itertools.islice(frames, WARM_UP, WARM_UP + _STILL_FRAMES))
    metric = "boxes" if meaning.task == "detection" else "top1"
    pairs = (
        (brief_output(one.result) for one in pair) for pair in zip(exact, fixed.predictions, strict=True)
    )
    agrees = statistics.fmean(agreement(metric, meaning, *pair, SURE_SCORE) for pair in pairs)
    with tempfile.TemporaryDirectory() as folder:
        clip = panned(clips[-1], Path(folder, "moving.mp4"), count + 2 * WARM_UP)
        moving, plain = (
            time_cell(url, spec, bundle, clip, "4g", count, count, **goal)
            for goal in ({"min_agreement": LEVEL}, {})
        )
    gain, kept = fixed.fps / fixed.relay_fps, (moving.fps / moving.relay_fps) / (plain.fps / plain.relay_fps)
    reused = statistics.fmean(one.reused for one in fixed.predictions)
    print_table(
        ["Model", "Fixed camera: gain on the relay", "Reused", "Agreement", "Moving: gain on exact"],
        [[title, f"{gain:.2f}", f"{reused:.0%}", f"{agrees:.1%}", f"{kept:.2f}"]],
    )
    return [
        verdict(f"{title} on a fixed camera at 1.5x the relay", f"{gain:.2f}x", gain >= 1.5),
        verdict(f"{title} agrees on {LEVEL} there", f"{agrees:.1%}", agrees >= LEVEL),
        verdict(f"{title} at 0.95x exact where everything moves", f"{kept:.2f}x", kept >= 0.95),
    ]


def _ms(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000


def _by_tensor(split: cutline.Split, file: bytes) -> Any:
    return split(split.preprocess(file))


def photos(url: str, title: str, bundle: Bundle, clips: list[Path]) -> list[bool]:
    """A frame of the last clip, as a JPEG of quality 85."""
    first_picture(clips[-1]).save(file := io.BytesIO(), "JPEG", quality=85)
    rows, gains = [], {}
    for link in LINKS:
        scenario = Scenario(link, LINKS[link])
        with (
            slowed(),
            application(url, bundle.name, scenario) as (new, _),
            application(url, bundle.name, scenario) as (old, _),
        ):
            ways = partial(new.predict, file.getvalue()), partial(_by_tensor, old, file.getvalue())
            ours, theirs = map(statistics.median, zip(*(map(_ms, ways) for _ in range(_PHOTOS)), strict=True))
            result = ways[0]().result
        gains[link] = theirs / ours
        rows.append(
            [
                title,
                link,
                f"{theirs:.0f}",
                f"{ours:.0f}",
                f"{gains[link]:.2f}",
                "on the device" if result.ran_locally else result.codec,
            ]
        )
    print_table(["Model", "Link", "By tensor, ms", "`predict`, ms", "Gain", "Its plan"], rows)
    met = [
        verdict(
            f"{title}: predict is no slower", f"at least {min(gains.values()):.2f}x", min(gains.values()) >= 1
        )
    ]
    if MODELS[title][0] == DETR:
        met.append(verdict("DETR on 3g at 2x", f"{gains['3g']:.2f}x", gains["3g"] >= 2))
    return met


def main() -> None:
    become_device()
    clips, asked, met = sorted(Path(sys.argv[1]).glob("*.mp4")), sys.argv[2:], []
    met += live(clips) if "live" in asked or not asked else []
    if asked == ["live"]:
        sys.exit(not all(met))
    parts = [part for part in (rates, stills, photos) if part.__name__ in asked] or [rates, stills, photos]
    for title in [title for title in MODELS if title in asked] or MODELS:
        bundle = Bundle(bundle_for(MODELS[title][0], size=MODELS[title][1]))
        with one_core_server(bundle.folder) as server:
            with slowed_bench(server.url, bundle.name, []):
                pass
            met += [ok for part in parts for ok in part(server.url, title, bundle, clips)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
