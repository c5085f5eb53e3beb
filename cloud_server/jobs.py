"""Running requests for one tail: decode, compute together where that is allowed, encode."""

from __future__ import annotations

import re
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from cloud_server.gpu import at_precision
from cloud_server.served import Served
from dag.graph.cuts import Cut
from shared import codecs, wire
from shared.codecs.records import DTYPES
from shared.errors import CutlineError, OutOfMemory, Unavailable, one_line

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|Failed to allocate|bad_alloc", re.IGNORECASE
)


class DeviceBroken(Unavailable):
    """After a CUDA assert or an illegal access, every later call fails until the process restarts."""

    code = "device_broken"


@dataclass(eq=False)
class Job:
    served: Served
    cut: Cut
    request: wire.Request
    tail: Any
    arrived: float  # perf_counter, at the body's last byte
    decoded_bytes: int
    done: Future[wire.Reply] = field(default_factory=Future)

    @property
    def expired(self) -> bool:
        timeout_ms = self.request.timeout_ms
        return timeout_ms is not None and (time.perf_counter() - self.arrived) * 1000 > timeout_ms

    def batches_with(self, other: Job) -> bool:
        return self.tail is other.tail and self.request.shapes == other.request.shapes


def run_batch(jobs: list[Job]) -> None:
    """Settle every job. One that cannot be decoded, or makes a layer fail, fails alone."""
    started = time.perf_counter()
    decoded: dict[Job, list[Any]] = {}
    for job in jobs:
        try:
            decoded[job] = codecs.decode(job.request.tensors, job.decoded_bytes, job.served.device)
        except Exception as error:
            _fail(job, error)
    if len(decoded) > 1 and _run_together(decoded, started):
        return
    for job, inputs in decoded.items():
        try:
            begun = time.perf_counter()
            if job.request.trace is not None and job.served.bundle.manifest.replay:
                with at_precision("float32", job.served.device):
                    outputs, structure = job.tail(job.request.trace, inputs)
            else:
                outputs, structure = job.tail(inputs, job.request.shapes), None
            outputs = _to_host(job, outputs)
            _answer(job, outputs, started, (time.perf_counter() - begun) * 1000, structure)
        except Exception as error:
            _fail(job, error)


def _run_together(decoded: dict[Job, list[Any]], started: float) -> bool:
    first = next(iter(decoded))
    shapes = first.served.batched_shapes(first.cut, first.request.shapes, len(decoded))
    if shapes is None:
        return False
    try:
        begun = time.perf_counter()
        outputs = _to_host(
            first, first.tail([torch.cat(rows) for rows in zip(*decoded.values(), strict=True)], shapes)
        )
    except Exception:  # each job meets the error again by itself, if it is the cause
        return False
    share_ms = (time.perf_counter() - begun) * 1000 / len(decoded)
    for job, *rows in zip(decoded, *(output.chunk(len(decoded)) for output in outputs), strict=True):
        try:
            _answer(job, rows, started, share_ms)
        except Exception as error:
            _fail(job, error)
    return True


def _to_host(job: Job, outputs: list[Any]) -> list[Any]:
    """GPU results, through pinned memory and in the dtypes that the model promises at any precision."""
    device, bundle = job.served.device, job.served.bundle
    if device.type != "cuda":
        return outputs
    # A failed kernel must show before there is pinned memory: freeing that in a broken context aborts the process.
    torch.cuda.synchronize(device)
    if not bundle.manifest.replay:
        dtypes = (bundle.info(value).dtype for value in job.cut.returned)
        outputs = [
            leaf.to(DTYPES[dtype]) if dtype else leaf for leaf, dtype in zip(outputs, dtypes, strict=True)
        ]
    outputs = [
        leaf.to("cpu", non_blocking=True) if isinstance(leaf, torch.Tensor) else leaf for leaf in outputs
    ]
    torch.cuda.synchronize(device)
    return outputs


def _answer(job: Job, outputs: list[Any], started: float, compute_ms: float, structure: Any = None) -> None:
    sizes = (leaf.numel() * leaf.element_size() if isinstance(leaf, torch.Tensor) else 0 for leaf in outputs)
    records = [
        codecs.encode(leaf, codecs.reply_codec(job.request.codec, size))
        for leaf, size in zip(outputs, sizes, strict=True)
    ]
    queue_ms = (started - job.arrived) * 1000
    reply = wire.Reply(
        tensors=records, engine=job.tail.engine, queue_ms=queue_ms, compute_ms=compute_ms, structure=structure
    )
    job.done.set_result(reply)


def _fail(job: Job, error: Exception) -> None:
    error = classify(error, job.served.device)
    if isinstance(error, CutlineError):  # its frames would keep the failed run's tensors until a collection
        error.__traceback__ = error.__cause__ = error.__context__ = None
    job.request.tensors = []
    job.done.set_exception(error)


def classify(error: Exception, device: torch.device) -> Exception:
    """Tell the machine's failures, which are worth a retry or a restart, from the request's own."""
    cause = error.__cause__ or error
    if isinstance(cause, MemoryError) or _OUT_OF_MEMORY.search(str(cause)):
        return OutOfMemory(
            "The server ran out of memory for this request. Send a smaller one, or try again.", 1
        )
    if device.type == "cuda" and "CUDA" in str(cause):
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as sticky:
            return DeviceBroken(
                f"The server's GPU has failed, and the server must be restarted: {one_line(sticky)}", 5
            )
    return error
