"""`watch` through killed servers and dead links, for a long time, and for many cameras at once.

The model is a small one with random weights. The argument is the videos' folder.
"""

from __future__ import annotations

import itertools
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
import torch
from torch import nn

import cutline
from benchmarks.faults import FaultyLink
from benchmarks.rig import verdict
from cutline.server_process import ServerProcess

SOURCE: dict[str, Any] = {"cut": "input", "codec": "source"}
_STRIKES, _LONG_FRAMES, _CAMERAS, _FLAT_MB = 20, 20_000, 16, 20


def looped(clip: Path, target: Path, frames: int, start: int = 0) -> Path:
    """So many of the clip's packets, from its `start`th keyframe on, and round again as often as it takes."""
    with av.open(str(target), "w") as output, av.open(str(clip)) as first:
        stream, written, offset = output.add_stream_from_template(first.streams.video[0]), 0, 0
        while written < frames:
            with av.open(str(clip)) as source:
                packets = [packet for packet in source.demux(video=0) if packet.size]
                length = max(packet.pts + packet.duration for packet in packets)
                keys = [index for index, packet in enumerate(packets) if packet.is_keyframe]
                for packet in packets[0 if written else keys[start % len(keys)] :][: frames - written]:
                    packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                    output.mux(packet)
                    written += 1
                offset += length
    return target


def outputs(split: cutline.Split, clip: Path) -> np.ndarray:
    return np.array([one.result.output for one in split.watch(clip)])


def faults(bundle: Path, clip: Path, expected: np.ndarray) -> bool:
    """Each fault strikes once the server is answering, and lasts until the device has answered five frames."""
    kinds, struck, own, seen = itertools.cycle(("killed", "black_hole", "cut_request", "cut_reply")), 0, 0, []
    with ExitStack() as stack:
        server = stack.enter_context(ServerProcess(bundle))
        link = stack.enter_context(FaultyLink(server.port))
        fault, served = None, 0
        for one in stack.enter_context(
            cutline.connect(link.url, bundle.name, deadline_ms=300, **SOURCE)
        ).watch(clip):
            seen.append(one)
            own, served = (own + 1, 0) if one.result.ran_locally else (0, served + 1)
            if not fault and served > 20 and struck < _STRIKES:
                fault, struck = next(kinds), struck + 1
                link.mode = "pass" if fault == "killed" else fault
                if fault == "killed":
                    server.process.kill()
            elif fault and own >= 5:
                if fault == "killed":
                    link.target_port = (server := stack.enter_context(ServerProcess(bundle))).port
                fault, link.mode = None, "pass"
            time.sleep(0.05 * (own > 0))
    is_right = [one.index for one in seen] == list(range(len(expected)))
    is_right = is_right and np.allclose([one.result.output for one in seen], expected, atol=1e-5)
    return verdict(
        "each frame is answered once, and right",
        f"{len(seen)} frames, {struck} faults",
        is_right and struck == _STRIKES,
    )


def memory(server: ServerProcess, name: str, clip: Path) -> bool:
    ends, sizes = (psutil.Process(), psutil.Process(server.process.pid)), []
    with cutline.connect(server.url, name, fallback=False, **SOURCE) as split:
        for one in split.watch(clip):
            if one.index in (_LONG_FRAMES // 10, _LONG_FRAMES - 50):
                sizes.append(np.array([end.memory_info().rss / 1e6 for end in ends]))
    device_mb, server_mb = sizes[1] - sizes[0]
    figure = f"the device grew by {device_mb:.1f} MB and the server by {server_mb:.1f} MB"
    return verdict(f"flat memory over {_LONG_FRAMES:,} frames", figure, max(device_mb, server_mb) < _FLAT_MB)


def cameras(url: str, name: str, clips: list[Path], local: cutline.Split) -> bool:
    def watch(clip: Path) -> np.ndarray:
        with cutline.connect(url, name, fallback=False, **SOURCE) as split:
            return outputs(split, clip)

    with ThreadPoolExecutor(len(clips)) as pool:
        answers = list(pool.map(watch, clips))
    right = sum(
        np.allclose(ours, outputs(local, clip), atol=1e-5) for ours, clip in zip(answers, clips, strict=True)
    )
    return verdict(
        "cameras at once each get their own answers", f"{right} of {len(clips)}", right == len(clips)
    )


def main() -> None:
    clips = sorted(Path(sys.argv[1]).glob("*.mp4"))
    model = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.Flatten(), nn.Linear(128, 10))
    with tempfile.TemporaryDirectory() as name:
        scratch, preprocess = Path(name), {"size": 32, "interpolation": "nearest"}
        bundle = cutline.prepare(model, (torch.rand(1, 3, 32, 32),), scratch / "small", preprocess=preprocess)
        short, long = (looped(clips[0], scratch / f"{count}.mp4", count) for count in (2000, _LONG_FRAMES))
        many = [looped(clips[-1], scratch / f"camera{at}.mp4", 100, 7 * at) for at in range(_CAMERAS)]
        with (
            ServerProcess(bundle.folder) as server,
            cutline.connect(server.url, bundle.name, cut="output") as local,
        ):
            met = [
                faults(bundle.folder, short, outputs(local, short)),
                cameras(server.url, bundle.name, many, local),
            ]
            met.append(memory(server, bundle.name, long))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
