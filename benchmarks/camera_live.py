"""The part `live` of the benchmark `camera`: four RTSP cameras on loopback, one slowed device, and the link `3g`.

Each camera is a process that plays a clip at ten frames a second. The clip is coded afresh as a camera would code it, with
no B-frames and a keyframe every two seconds, at the clip's own bit rate.
A frame's age is counted from when its camera was due to make it.
"""

from __future__ import annotations

import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from benchmarks.cells import GRID_LINKS, application, slowed_bench
from benchmarks.rig import GRID_MODELS, SERVER_CORE, bundle_for, one_core_server, print_table, slowed, verdict
from cutline.server_process import ServerProcess
from tests.clips import write_clip
from tests.edge_client.rtsp import units_in

_CAMERAS, _FPS, _KEY_GAP, _FRAMES = 4, 10, 20, 200
_WARM_UP_S, _TIMED_S, _AFTER_FAULT_S = 3, 10, 6
_FIXED = {
    "source": {"cut": "input", "codec": "source"},
    "pixels": {"cut": "input", "codec": "pixels"},
    "on the device": {"cut": "output"},
}
# It prints its address, and then the time of each connection's first frame. The delay keeps the cameras' keyframes apart.
_CAMERA = f"""
import itertools, pickle, sys, time
from tests.edge_client.rtsp import camera_of_units
described, frames = pickle.load(open(sys.argv[1], "rb"))
def play():
    time.sleep(float(sys.argv[2]))
    print(time.time(), flush=True)
with camera_of_units(described, frames * 20, 1 / {_FPS}, on_play=play) as address:
    print(address, flush=True)
    sys.stdin.read()
"""


class Answer(NamedTuple):
    camera: int
    number: int
    at_s: float  # by the wall clock
    captured_at: float  # as Cutline has it
    plan: str


def footage(clip: Path, start_s: float, out: Path) -> Path:
    """Writes a camera's units for so much of a clip."""
    with av.open(str(clip)) as container:
        ticks = itertools.groupby(container.decode(video=0), lambda frame: int((frame.time - start_s) * _FPS))
        kept = (next(frames).to_ndarray(format="rgb24") for tick, frames in ticks if tick > 0)
        pictures, bit_rate = list(itertools.islice(kept, _FRAMES)), container.streams.video[0].bit_rate
    options = {"g": str(_KEY_GAP), "sc_threshold": "0", "tune": "zerolatency", "preset": "veryfast"}
    options["x264-params"] = "slice-max-size=60000"  # each unit must fit in one packet of RTP
    coded = write_clip(
        out.with_suffix(".h264"),
        len(pictures),
        draw=pictures.__getitem__,
        settings={"bit_rate": bit_rate},
        **options,
    )
    out.write_bytes(pickle.dumps(units_in(coded)))
    return out


@contextmanager
def playing(files: list[Path]) -> Iterator[list[subprocess.Popen[str]]]:
    with ExitStack() as stack:
        cameras = []
        for at, file in enumerate(files):
            command = [sys.executable, "-c", _CAMERA, file, str(at * _KEY_GAP / _FPS / len(files))]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            cameras.append(
                stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes))
            )
        yield cameras


def watch(
    url: str, name: str, cameras: list[Any], meanwhile: Callable[[], object], **options: Any
) -> tuple[list[Answer], float]:
    """Returns the answers that came after the warm-up, for as long as `meanwhile` then ran, and when that began."""
    addresses, answers = {str(at): one.stdout.readline().strip() for at, one in enumerate(cameras)}, []

    def wait_and_act() -> float:
        time.sleep(_WARM_UP_S)
        started = time.time()
        meanwhile()
        return started

    with (
        slowed(),
        application(url, name, GRID_LINKS[0], **options) as (split, _),
        closing(split.watch(addresses)) as frames,
        ThreadPoolExecutor(1) as pool,
    ):
        acting = pool.submit(wait_and_act)
        for one in itertools.takewhile(lambda _: not acting.done(), frames):
            plan = "on the device" if one.result.ran_locally else one.result.codec
            answers.append(Answer(int(one.source), one.index, time.time(), one.captured_at, plan))
    return [one for one in answers if one.at_s >= acting.result()], acting.result()


def scene(url: str, name: str, title: str, files: list[Path]) -> list[bool]:
    rows, figures = [], {}
    for plan, options in {"auto": {}, **_FIXED}.items():
        with playing(files) as cameras:
            answers, _ = watch(url, name, cameras, lambda: time.sleep(_TIMED_S), **options)
            began_at = [float(one.stdout.readline()) for one in cameras]
        made_at = np.array([began_at[one.camera] + one.number / _FPS for one in answers])
        late_s = np.percentile([one.at_s for one in answers] - made_at, 95)
        off_ms = 1000 * np.median([one.captured_at for one in answers] - made_at)
        counts = Counter(one.camera for one in answers)
        share = min(counts[at] for at in range(len(files))) * len(files) / len(answers)
        figures[plan] = fps, *_ = len(answers) / _TIMED_S, late_s, share
        plans = dict(Counter(one.plan for one in answers))
        rows.append([plan, f"{fps:.1f}", f"{late_s:.2f}", f"{share:.0%}", f"{off_ms:.0f}", plans])
    rates = (one.with_suffix(".h264").stat().st_size * 8e-3 * _FPS / _FRAMES for one in files)
    print(f"{title}, at {', '.join(f'{one:.0f}' for one in rates)} kbit/s:\n")
    print_table(
        ["Plan", "Frames/s", "Age at p95, s", "Least share", "`captured_at` late by, ms", "Frames"], rows
    )
    fps, late_s, share = figures.pop("auto")
    gain = fps / max(figures.values())[0]
    return [
        verdict(f"{title}: under 1 s from capture to answer at p95", f"{late_s:.2f} s", late_s < 1),
        verdict(f"{title}: each camera gets 80% of an even share", f"{share:.0%}", share >= 0.8),
        verdict(f"{title}: 0.9x the best fixed plan's frame rate", f"{gain:.2f}x", gain >= 0.9),
    ]


def faults(stack: ExitStack, server: Any, bundle: Path, files: list[Path]) -> list[bool]:
    """Kills the server, starts it again, and then kills the last camera."""
    moments = {}

    def strike() -> None:
        time.sleep(1)
        server.process.kill()
        # A child inherits this thread's core. `one_core_server` would fork the device, which would pause it.
        os.sched_setaffinity(0, {SERVER_CORE})
        stack.enter_context(ServerProcess(bundle, port=server.port))
        moments["back"] = time.time()
        time.sleep(_AFTER_FAULT_S)
        cameras[-1].kill()
        moments["camera"] = time.time()
        time.sleep(_AFTER_FAULT_S)
        moments["end"] = time.time()

    def longest_pause_s(count: int, start_s: float, end_s: float) -> float:
        times = [[one.at_s for one in answers if one.camera == at] for at in range(count)]
        pairs = (pair for each in times for pair in itertools.pairwise([started, *each, moments["end"]]))
        return max(
            min(after, end_s) - before for before, after in pairs if after > start_s and before < end_s
        )

    with playing(files) as cameras:
        answers, started = watch(server.url, bundle.name, cameras, strike)
    server_s = longest_pause_s(len(files), started, moments["camera"])
    camera_s = longest_pause_s(len(files) - 1, moments["camera"], moments["end"])
    served = (one.at_s for one in answers if one.at_s > moments["back"] and one.plan != "on the device")
    back_s = next(served, np.inf) - moments["back"]
    return [
        verdict("a killed server pauses no camera for over 2 s", f"{server_s:.2f} s", server_s <= 2),
        verdict("it answers within 5 s of its return", f"{back_s:.2f} s", back_s <= 5),
        verdict("a killed camera pauses no other for over 2 s", f"{camera_s:.2f} s", camera_s <= 2),
    ]


def live(clips: list[Path]) -> list[bool]:
    """Runs ResNet-18 on four parts of the last clip, which is a fixed camera's, and then on a mix of all the clips."""
    bundle = bundle_for(GRID_MODELS["ResNet-18"])
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        parts = [footage(clips[-1], at * _FRAMES / _FPS, folder / f"part{at}") for at in range(_CAMERAS)]
        others = [footage(clip, 0, folder / f"other{at}") for at, clip in enumerate(clips[:-1])]
        server = stack.enter_context(one_core_server(bundle))
        with slowed_bench(server.url, bundle.name, []):
            pass
        met = scene(server.url, bundle.name, "Four fixed cameras", parts)
        met += scene(server.url, bundle.name, "Mixed cameras", (others + parts)[:_CAMERAS])
        return met + faults(stack, server, bundle, parts)
