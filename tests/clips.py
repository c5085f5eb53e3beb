"""Made-up videos, in which every frame differs from the others."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image


def scene(index, height=48, width=64):
    rows, columns = np.mgrid[:height, :width]
    waves = [np.sin((columns * (1 + c) + rows * 2) / 9 + index * (0.3 + 0.11 * c)) for c in range(3)]
    return (127 + 120 * np.stack(waves, -1) * np.cos(index / 7)).astype(np.uint8)


def write_clip(
    path, frames=30, codec="libx264", times=None, turn=None, draw=scene, first=0, settings=None, **options
):
    """`turn` is counter-clockwise degrees, and whether to mirror. `settings` are the codec context's."""
    with av.open(
        str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}
    ) as container:
        options = {"g": "10"} | ({"x265-params": "log-level=none"} if codec == "libx265" else {}) | options
        stream = container.add_stream(codec, rate=10, options=options)
        stream.codec_context.height, stream.codec_context.width = draw(0).shape[:2]
        stream.codec_context.time_base = Fraction(1, 1000 if times else 10)
        for name, value in (settings or {}).items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        for index in range(frames):
            frame = av.VideoFrame.from_ndarray(draw(first + index), "rgb24")
            frame.pts = round(times[index] * 1000) if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def trimmed(path, out, start_s):
    """What `ffmpeg -ss START -i PATH -c copy OUT` writes: the packets from the keyframe before, timed from the start."""
    with av.open(str(path)) as source, av.open(str(out), "w") as target:
        stream, packets = source.streams.video[0], [one for one in source.demux(video=0) if one.size]
        copy = target.add_stream_from_template(stream)
        start = min(one.pts for one in packets) + round(start_s / stream.time_base)
        first = max(at for at, one in enumerate(packets) if one.is_keyframe and one.pts <= start)
        for packet in packets[first:]:
            packet.pts, packet.dts = packet.pts - start, None if packet.dts is None else packet.dts - start
            packet.stream = copy
            target.mux(packet)
    return out


def rgb(frame):
    bilinear, accurate_rnd, bitexact = 0x2, 0x40000, 0x80000
    return frame.to_ndarray(format="rgb24", interpolation=bilinear | accurate_rnd | bitexact)


def pictures(path):
    """As any program would decode them, with the rounding that is the same on every processor."""
    with av.open(str(path)) as container:
        return [Image.fromarray(rgb(frame)) for frame in container.decode(video=0)]
