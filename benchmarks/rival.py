"""What an engineer would build instead: float32 ONNX Runtime, here or behind FastAPI with the picture as WebP.

The tuned rival takes the engine, the precision and the JPEG quality that are quickest together and agree well enough.
It shares no code with Cutline. Run as a program, this is its server.
"""

from __future__ import annotations

import io
import itertools
import json
import os
import socket
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import fastapi
import httpx
import numpy as np
import onnxruntime as ort
import uvicorn
from PIL import Image

Run = Callable[[np.ndarray], np.ndarray]  # from an 8-bit picture to class scores
_QUALITIES = (98, 95, 90, 75)


def export(model: Any, example: Any, mean: Any, std: Any, path: Path) -> None:
    import torch

    class Normalising(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, picture: torch.Tensor) -> torch.Tensor:
            scaled = (picture.float() / 255 - torch.tensor(mean)) / torch.tensor(std)
            scores = self.model(scaled.permute(2, 0, 1)[None].contiguous())
            return (
                (scores.logits, scores.pred_boxes)
                if hasattr(scores, "pred_boxes")
                else getattr(scores, "logits", scores)
            )

    torch.onnx.export(Normalising().eval(), (torch.from_numpy(example),), path, dynamo=True, verbose=False)


def local(path: Path, engine: str = "onnx") -> Run:
    """`engine` is `onnx`, or one of OpenVINO's precisions."""
    if engine != "onnx":
        sys.modules["openvino_telemetry"] = None
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": engine, "INFERENCE_NUM_THREADS": 1}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda picture: request.infer([picture])[0]
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda picture: session.run(None, {"picture": picture})[0]


def _quantised(path: Path, pictures: Sequence[np.ndarray]) -> Path:
    """By ONNX Runtime's own tools: fixed ranges for a convolutional model, and dynamic ones for a transformer."""
    import onnx
    from onnxruntime import quantization

    feeds, target, model = (
        iter([{"picture": one} for one in pictures[:32]]),
        path.with_suffix(".int8.onnx"),
        onnx.load(path),
    )
    del model.graph.value_info[:]
    if sum(node.op_type == "Conv" for node in model.graph.node) > 1:
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantization.quantize_static(
            model, target, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
        )
    else:
        quantization.quantize_dynamic(model, target, ["MatMul", "Gemm"], per_channel=True)
    return target


def encoded(picture: np.ndarray, quality: int | None) -> bytes:
    """A JPEG at 4:4:4, or with no quality a lossless WebP."""
    file, image = io.BytesIO(), Image.fromarray(picture)
    if quality:
        image.save(file, "JPEG", quality=quality, subsampling=0)
    else:
        image.save(file, "WEBP", lossless=True, method=0, quality=0)
    return file.getvalue()


def decoded(file: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))


class Way(NamedTuple):
    path: Path
    engine: str = "onnx"
    quality: int | None = None


def tuned(path: Path, pictures: Sequence[np.ndarray], level: float) -> list[Way]:
    """The ways that agree this often with float32 on these pictures, and that no other beats in both time and bytes.

    The first is the fastest engine that agrees, with its lowest quality that does. Slower ones follow if they allow a lower.
    """
    if not (chosen := path.with_suffix(".ways")).exists():
        int8, ways, qualities = _quantised(path, pictures), [], [None, *_QUALITIES]
        engines = (path, "onnx"), (path, "f32"), (path, "bf16"), (int8, "onnx"), (int8, "f32")
        runs = {way: local(*way) for way in engines}
        exact = cache(lambda index: runs[path, "onnx"](pictures[index]).argmax())

        def agrees(run: Run, quality: int | None) -> bool:
            sent = (decoded(encoded(one, quality)) for one in pictures)
            misses = (index for index, one in enumerate(sent) if run(one).argmax() != exact(index))
            return next(itertools.islice(misses, round((1 - level) * len(pictures)), None), None) is None

        times = {
            way: min(timeit.repeat(partial(run, pictures[0]), number=1, repeat=4))
            for way, run in runs.items()
        }
        exact_s = min(times[path, "onnx"], times[path, "f32"])
        for way in sorted((one for one in runs if times[one] <= exact_s), key=times.__getitem__):
            if passed := list(itertools.takewhile(partial(agrees, runs[way]), qualities)):
                ways.append([way[0].name, way[1], passed[-1]])
                qualities = qualities[len(passed) :]
        chosen.write_text(json.dumps(ways))
    return [Way(path.with_name(name), *rest) for name, *rest in json.loads(chosen.read_text())]


@contextmanager
def server(path: Path, core: int, engine: str = "onnx") -> Iterator[str]:
    with subprocess.Popen(
        [sys.executable, __file__, path, str(core), engine], stdout=subprocess.PIPE
    ) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@contextmanager
def remote(url: str, quality: int | None) -> Iterator[Run]:
    def post(picture: np.ndarray) -> np.ndarray:
        return np.frombuffer(client.post(url, content=encoded(picture, quality)).content, np.float32)[None]

    with httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(keepalive_expiry=600)) as client:
        yield post


def _serve() -> None:
    os.sched_setaffinity(0, {int(sys.argv[2])})
    run, app = local(Path(sys.argv[1]), sys.argv[3]), fastapi.FastAPI()

    @app.post("/")
    async def predict(request: fastapi.Request) -> fastapi.Response:
        return fastapi.Response(run(decoded(await request.body())).tobytes())

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=600)).run([listener])


if __name__ == "__main__":
    _serve()
