"""What client, wire and server add to the compute on loopback, for a 100 kB payload."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import msgpack
import torch
from torch import nn

import cutline
from benchmarks.rig import SERVER_CORE, become_device, one_core_server, verdict

CALLS = 2000


# For scale: the same bytes through nothing but httpx, uvicorn, FastAPI and msgpack.
_BARE_SERVER = """
import os, socket, sys, fastapi, msgpack, uvicorn
os.sched_setaffinity(0, {int(sys.argv[1])})
app = fastapi.FastAPI()
@app.post("/")
async def echo(request: fastapi.Request):
    return fastapi.Response(msgpack.packb(len(msgpack.unpackb(await request.body()))))
listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
"""


def median_ms(call: Callable[[], Any]) -> float:
    return statistics.median(timeit.repeat(call, "gc.enable()", number=1, repeat=CALLS)) * 1000


def bare_ms(payload: bytes) -> float:
    with subprocess.Popen(
        [sys.executable, "-c", _BARE_SERVER, str(SERVER_CORE)], stdout=subprocess.PIPE
    ) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/"
            with httpx.Client(trust_env=False, timeout=30) as client:
                return median_ms(
                    lambda: msgpack.unpackb(client.post(url, content=msgpack.packb(payload)).content)
                )
        finally:
            server.kill()


def main() -> None:
    become_device()
    x = torch.randn(1, 25, 1000)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = cutline.prepare(
            nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten()), (x,), Path(scratch, "light")
        )
        with one_core_server(bundle.folder) as server:
            medians = {}
            for cut in ("output", "input"):  # the first is the compute alone
                with cutline.connect(server.url, "light", cut=cut, codec="raw", fallback=False) as split:
                    medians[cut] = median_ms(partial(split, x))
    print(f"{medians['input']:.2f} ms through the server, {medians['output']:.2f} ms on the device alone")
    print(f"{bare_ms(x.numpy().tobytes()):.2f} ms through bare httpx and FastAPI")
    added_ms = medians["input"] - medians["output"]
    sys.exit(not verdict("at most 2 ms over the compute", f"{added_ms:.2f} ms", added_ms <= 2))


if __name__ == "__main__":
    main()
