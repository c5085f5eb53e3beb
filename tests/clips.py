"""Made-up videos, in which every frame differs from the others."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image


def scene(index, height=48, width=64):
    rows, columns = np.mgrid[:height, :width]
    waves = [np.sin((columns * (1 + c) + rows * 2) / 9 + index * (0.3 + 0.11 * c)) for c in range(3)]
    return (127 + 120 * np.stack(waves, -1) * np.cos(index / 7)).astype(np.uint8)


def write_clip(path, frames=30, codec="libx264", times=None, turn=None, draw=scene, first=0, **options):
    """`turn` is counter-clockwise degrees, and whether to mirror."""
    with av.open(
        str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}
    ) as container:
        options = {"g": "10", **options} | ({"x265-params": "log-level=none"} if codec == "libx265" else {})
        stream = container.add_stream(codec, rate=10, options=options)
        stream.height, stream.width = draw(0).shape[:2]
        stream.codec_context.time_base = Fraction(1, 1000 if times else 10)
        if turn:
            stream.set_display_rotation(*turn)
        for index in range(frames):
            frame = av.VideoFrame.from_ndarray(draw(first + index), "rgb24")
            frame.pts = round(times[index] * 1000) if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def pictures(path):
    """As any program would decode them."""
    with av.open(str(path)) as container:
        return [Image.fromarray(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
