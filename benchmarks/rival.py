"""What an engineer would build instead: float32 ONNX Runtime, here or behind FastAPI with the picture as WebP.

The tuned rival does the same on the fastest engine and precision that agrees well enough.
It shares no code with Cutline. Run as a program, this is its server.
"""

from __future__ import annotations

import io
import itertools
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
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import fastapi
import httpx
import numpy as np
import onnxruntime as ort
import uvicorn
from PIL import Image

Run = Callable[[np.ndarray], np.ndarray]  # from an 8-bit picture to class scores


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


def tuned(path: Path, pictures: Sequence[np.ndarray], level: float) -> tuple[Path, str]:
    """The fastest file and engine that agree this often with float32 on these pictures."""
    if not (chosen := path.with_suffix(".tuned")).exists():
        int8 = _quantised(path, pictures)
        runs = {
            way: local(*way)
            for way in ((path, "onnx"), (path, "f32"), (path, "bf16"), (int8, "onnx"), (int8, "f32"))
        }
        exact = cache(lambda index: runs[path, "onnx"](pictures[index]).argmax())
        for way in sorted(
            runs, key=lambda way: min(timeit.repeat(partial(runs[way], pictures[0]), number=1, repeat=4))
        ):
            misses = (index for index, one in enumerate(pictures) if runs[way](one).argmax() != exact(index))
            if next(itertools.islice(misses, round((1 - level) * len(pictures)), None), None) is None:
                chosen.write_text(f"{way[0].name} {way[1]}")
                break
    name, engine = chosen.read_text().split()
    return path.with_name(name), engine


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
def remote(url: str) -> Iterator[Run]:
    def post(picture: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(picture).save(file, "WEBP", lossless=True, method=0, quality=0)
        return np.frombuffer(client.post(url, content=file.getvalue()).content, np.float32)[None]

    with httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(keepalive_expiry=600)) as client:
        yield post


def _serve() -> None:
    os.sched_setaffinity(0, {int(sys.argv[2])})
    run, app = local(Path(sys.argv[1]), sys.argv[3]), fastapi.FastAPI()

    @app.post("/")
    async def predict(request: fastapi.Request) -> fastapi.Response:
        picture = np.asarray(Image.open(io.BytesIO(await request.body())).convert("RGB"))
        return fastapi.Response(run(picture).tobytes())

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=600)).run([listener])


if __name__ == "__main__":
    _serve()
