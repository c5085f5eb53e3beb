"""How quick each codec is on this machine, and how small it makes a value."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dag.bundle.manifest import ValueInfo
from shared import codecs
from shared.arrays import Tagged
from shared.messages import CodecSpeed

_SAMPLED_VALUES = 2**18
_WINDOW_S = 0.03  # long enough to average over a scheduler's or a throttle's pauses


def measure(info: ValueInfo, value: Any) -> None:
    """Record an array's size, raw and under each exact codec. A large one is judged from evenly spread values."""
    if not isinstance(value, np.ndarray | Tagged):
        return
    info.size_bytes = value.nbytes
    flat = (value.array if isinstance(value, Tagged) else value).reshape(-1)
    sample = flat[:: len(flat) // _SAMPLED_VALUES | 1]
    packed = codecs.encoded_bytes(codecs.encode(sample, codecs.ZSTD))
    info.packed_bytes = {"zstd": round(packed * len(flat) / max(len(sample), 1))}
    if info.exposes_input and (record := codecs.encode(value, codecs.PIXELS))["codec"] == "pixels":
        info.packed_bytes["pixels"] = codecs.encoded_bytes(record)


def codec_speeds() -> dict[str, CodecSpeed]:
    """Timed on synthetic data: a feature map that is half zeros, and an image about as noisy as a photo."""
    noise: Callable[..., Any] = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    features = noise((1, 128, 28, 28)).clip(0)
    grey = noise((1, 1, 224, 224)).cumsum(3) * 5 + 128
    image = (grey + noise((1, 3, 224, 224))).clip(0, 255).round() / 255
    return {
        name: _speed(codec, image if codec.for_images else features)
        for name, codec in codecs.CODECS.items()
        if name == codec.timed_as
    }


def _speed(codec: codecs.Codec, array: np.ndarray) -> CodecSpeed:
    encode_ms = _mean_ms(lambda: [bytes(part) for part in codecs.encode(array, codec)["data"]])
    decode_ms = _mean_ms(partial(codecs.decode, [codecs.encode(array, codec)]))
    megabytes = array.nbytes / 1e6
    return CodecSpeed(encode_ms_per_mb=encode_ms / megabytes, decode_ms_per_mb=decode_ms / megabytes)


def _mean_ms(run: Callable[[], Any]) -> float:
    run()
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < _WINDOW_S or count < 3:
        run()
        count += 1
    return elapsed * 1000 / count
