"""Runs queued requests for one cut as a batch, redoes a draft's unsure rows, and encodes the replies."""

from __future__ import annotations

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from cloud_server.models.served import Served
from dag.engines.rows import Checked, Rows, redo_close_rows
from dag.graph.cuts import Cut
from dag.graph.structure import Structure
from dag.pytorch.tensors import moved, to_array
from shared import codecs, wire
from shared.errors import CutlineError, OutOfMemory, Unavailable, one_line, shortage


class DeviceBroken(Unavailable):
    """The GPU has failed. After a CUDA assert or an illegal access, every call fails until the process restarts."""

    code = "device_broken"


@dataclass(eq=False)
class Job:
    """A decoded request in the queue, with the engines that will run it."""

    served: Served
    cut: Cut
    request: wire.Request
    inputs: list[Any]  # its decoded tensors, on the host
    tail: Any
    exact_tail: Any  # for the rows that fail the request's check
    received: float  # perf_counter, at the body's last byte
    is_alone: bool = False  # it is never batched
    sender: str = ""
    arrived: float = field(default_factory=time.perf_counter)  # in the queue
    is_first: bool = True  # none of its sender's was waiting when it came
    done: Future[wire.Reply] = field(default_factory=Future)
    grown_bytes: int = 0  # see Served.grown_bytes

    @property
    def expired(self) -> bool:
        timeout_ms = self.request.timeout_ms
        return timeout_ms is not None and (time.perf_counter() - self.received) * 1000 > timeout_ms

    def batches_with(self, other: Job) -> bool:
        return (
            not (self.is_alone or other.is_alone)
            and self.tail is other.tail
            and self.request.shapes == other.request.shapes
        )


def run_batch(jobs: list[Job]) -> None:
    """Runs the jobs, and gives each its reply or its error. One that makes a layer fail does not fail the others."""
    started = time.perf_counter()
    if len(jobs) > 1 and _run_together(jobs, started):
        return
    for job in jobs:
        try:
            begun = time.perf_counter()
            outputs, structure = _run(job, job.tail, job.request, moved(job.inputs, job.served.device))
            _answer(job, outputs, started, (time.perf_counter() - begun) * 1000, structure)
        except Exception as error:
            _fail(job, error)


def _run_together(jobs: list[Job], started: float) -> bool:
    """Runs the jobs as one batch. Returns False, with none answered, if they must be run singly."""
    first = jobs[0]
    shapes = first.served.batched_shapes(first.cut, first.request.shapes, len(jobs))
    if shapes is None:
        return False
    try:
        begun = time.perf_counter()
        placed = [moved(job.inputs, first.served.device) for job in jobs]
        inputs = [torch.cat(rows) for rows in zip(*placed, strict=True)]
        outputs, _ = _run(first, first.tail, first.request.model_copy(update={"shapes": shapes}), inputs)
    except Exception:  # each job meets the error again by itself, if it is the cause
        return False
    share_ms = (time.perf_counter() - begun) * 1000 / len(jobs)
    for job, *rows in zip(jobs, *(output.chunk(len(jobs)) for output in outputs), strict=True):
        try:
            _answer(job, rows, started, share_ms)
        except Exception as error:
            _fail(job, error)
    return True


def _run(job: Job, tail: Any, request: wire.Request, inputs: list[Any]) -> tuple[list[Any], Structure]:
    job.grown_bytes = max(job.grown_bytes, job.served.grown_bytes(job.cut, request.shapes))
    outputs, structure = job.served.run(tail, job.cut, request, inputs)
    return moved(outputs, "cpu"), structure


def _checked(job: Job, outputs: list[Any]) -> tuple[list[Any], Checked | None]:
    """Returns a draft's outputs with its close rows redone exactly, and what the check found."""
    request, cut = job.request, job.cut
    if not request.check or job.tail is job.exact_tail:
        return outputs, None

    def redo(rows: Rows) -> list[Any]:
        return _run(
            job, job.exact_tail, request.model_copy(update={"shapes": rows.shapes}), rows.take(job.inputs)
        )[0]

    (place, margin), values = request.check, [*cut.crossing, *cut.returned]
    return redo_close_rows(job.served.bundle, values, request.shapes, outputs, place, margin, redo)


def _answer(
    job: Job, outputs: list[Any], started: float, compute_ms: float, structure: Structure = None
) -> None:
    outputs, checked = _checked(job, outputs)
    codec = codecs.CODECS[job.request.codec]
    reply = wire.Reply(
        tensors=[codecs.encode_reply(leaf, codec) for leaf in map(to_array, outputs)],
        engine=job.served.engine_of(job.tail, job.request.shapes),
        queue_ms=(started - job.arrived) * 1000,
        compute_ms=compute_ms,
        checked=checked,
        structure=structure,
    )
    job.done.set_result(reply)


def _fail(job: Job, error: Exception) -> None:
    error = classify(error, job.served.device)
    if isinstance(error, CutlineError):  # its frames would keep the failed run's tensors until a collection
        error.__traceback__ = error.__cause__ = error.__context__ = None
    job.request.tensors, job.inputs = [], []
    job.done.set_exception(error)


def classify(error: Exception, device: torch.device) -> Exception:
    """Turns a lack of memory or a broken GPU into its Cutline error, and returns any other error as it is."""
    if isinstance(shortage(error), OutOfMemory):
        return OutOfMemory(
            "The server ran out of memory for this request. Send a smaller one, or try again.", 1
        )
    if device.type == "cuda" and "CUDA" in str(error.__cause__ or error):
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as sticky:
            return DeviceBroken(
                f"The server's GPU has failed, and the server must be restarted: {one_line(sticky)}", 5
            )
    return error
