"""How quick each codec is on this machine, and how small it makes a value."""

from __future__ import annotations

import io
import math
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import parse_headers
from typing import Any

import numpy as np

from dag.bundle.manifest import ValueInfo
from shared import codecs, wire
from shared.arrays import Tagged
from shared.codecs.records import DECODER
from shared.codecs.transforms import PROBES, Transform
from shared.messages import CodecSpeed

_SAMPLED_VALUES = 2**18
_TIMED_COMPONENTS, _TIMED_BLOCK = 128, (1, 3, 16, 16)
_WINDOW_S = 0.03  # long enough to average over a scheduler's or a throttle's pauses
_CALL_RUNS, _CALL_IDLE_S = 5, 0.03
# A real call was measured to spend this many times its messages' time at each end: as long again on checks, routing and
# system calls, and as long as both of those in the HTTP library.
_CALL_PARTS = 4


def measure(info: ValueInfo, value: Any) -> None:
    """Records an array's size, raw and under each exact codec. A large array is judged from a sample."""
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
    """Times each codec on a made-up feature map that is half zeros, or on an image about as noisy as a photo."""
    noise: Callable[..., Any] = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    features = noise((1, 128, 28, 28)).clip(0)
    grey = noise((1, 1, 224, 224)).cumsum(3) * 5 + 128
    image = (grey + noise((1, 3, 224, 224))).clip(0, 255).round() / 255
    rows, size = _TIMED_COMPONENTS + PROBES, math.prod(_TIMED_BLOCK)
    mean, spreads = np.full((size, 1), 0.5, np.float32), np.full(rows, 3, np.float32)
    fit = Transform(b"", _TIMED_BLOCK, mean, spreads, noise((rows, size)) / 2)
    return {
        name: _speed(codec, image if codec.for_images else features)
        for name, codec in codecs.CODECS.items()
        if name == codec.timed_as and codec is not codecs.FITTED
    } | {codecs.FITTED.name: _speed(codecs.FITTED.using(fit), image, fit)}


def fitted_work(encoder: Transform) -> float:
    """Estimates how many times longer this encoder takes for a byte than the one that a profile times."""
    components = len(encoder.matrix) / _TIMED_COMPONENTS
    return (3 + 2 * components + components * math.prod(_TIMED_BLOCK) / encoder.mean.size) / 6


def _speed(codec: codecs.Codec, array: np.ndarray, fit: Transform | None = None) -> CodecSpeed:
    encode_ms = _cold_ms(lambda: [bytes(part) for part in codecs.encode(array, codec)["data"]])
    decode_ms = _cold_ms(partial(codecs.decode, [codecs.encode(array, codec) | {DECODER: fit}]))
    megabytes = array.nbytes / 1e6
    return CodecSpeed(encode_ms_per_mb=encode_ms / megabytes, decode_ms_per_mb=decode_ms / megabytes)


def call_ms() -> float:
    """Estimates a request's fixed cost at this end, by packing and reading messages that are sent nowhere."""
    scores = np.zeros((1, 1000), np.float32)
    head = b"content-length: 4096\r\ncontent-type: application/msgpack\r\n\r\n"

    def exchange() -> None:
        message: Any
        for message in (wire.Request(fingerprint="", cut="", shapes=[[1, 1000]]), wire.Reply(engine="")):
            message.tensors = [codecs.encode(scores, codecs.RAW)]
            with closing(socket.socket()):
                parse_headers(io.BytesIO(head))
            codecs.decode(wire.unpack(type(message), wire.pack(message)).tensors)

    return _CALL_PARTS * _cold_ms(exchange, _CALL_RUNS, _CALL_IDLE_S)


def _cold_ms(run: Callable[[], Any], runs: int = 3, idle_s: float = 0.004) -> float:
    """Times `run` after a wait, as in a real call. With cold caches it can take several times as long as in a loop.

    A run is too short to show a throttle's pauses, so its processor time is scaled as a longer loop's was.
    """
    run()
    started, cpu_started, count = time.perf_counter(), time.thread_time(), 0
    while (elapsed_s := time.perf_counter() - started) < _WINDOW_S or count < 3:
        run()
        count += 1
    stretch, cold_s = elapsed_s / (time.thread_time() - cpu_started or elapsed_s), []
    for _ in range(runs):
        time.sleep(idle_s)
        cpu_started = time.thread_time()
        run()
        cold_s.append(time.thread_time() - cpu_started)
    return max(elapsed_s / count, statistics.median(cold_s) * stretch) * 1000
