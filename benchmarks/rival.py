"""What an engineer would build instead: float32 ONNX Runtime, here or behind FastAPI with the picture as WebP.

It shares no code with Cutline. Run as a program, this is its server.
"""

from __future__ import annotations

import io
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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


def local(path: Path) -> Run:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda picture: session.run(None, {"picture": picture})[0]


@contextmanager
def server(path: Path, core: int) -> Iterator[str]:
    with subprocess.Popen([sys.executable, __file__, path, str(core)], stdout=subprocess.PIPE) as process:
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
    run, app = local(Path(sys.argv[1])), fastapi.FastAPI()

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
