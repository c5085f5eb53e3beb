"""Finds the engines that this machine has, and measures their times and errors on a bundle's example."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from dag.bundle.reader import Bundle
from dag.devices import GPU, as_captured, cuda_obstacle, has_nvidia_gpu, has_torch
from dag.engines.backend import Backend, backend_named, open_backend
from dag.engines.compared import is_close, relative_error
from dag.engines.providers import ProviderBackend
from dag.engines.providers.catalogue import SETTINGS, Provider, Settings, find_providers
from dag.graph.cuts import Cut
from dag.profiling.kept import kept
from dag.profiling.stopwatch import time_ms
from shared.calibration import FLOAT32, Calibration
from shared.errors import CutlineError, one_line

ONLY_BY_NAME = "it compiles for minutes at each start, so it runs only if it is named as the device"
_FEWEST_RUNS, _MOST_RUNS, _BUDGET_MS = 3, 10, 500  # a GPU may still be compiling in its first few


class Candidate(NamedTuple):
    """An engine that could give exact answers, with what is known of it on this machine."""

    engine: str
    device: str
    obstacle: str | None = None  # why it is not used
    time_ms: float | None = None
    error: float | None = None  # from the trusted engine's answer, as a share of that answer's largest value
    provider: Provider | None = None

    def __str__(self) -> str:
        return f"{self.engine} on {self.device}"

    def backend(self, bundle: Bundle, calibration: Calibration | None = None) -> Backend:
        if self.provider:
            return ProviderBackend(bundle, self.engine, self.provider, calibration)
        return backend_named(self.engine)(bundle, self.device, calibration)


def find_candidates(bundle: Bundle, again: bool = False) -> list[Candidate]:
    """Lists the trusted engine on the CPU, and then each accelerator's. `again` looks for the providers afresh."""
    providers = {} if bundle.manifest.no_onnx else find_providers(again)
    found = [Candidate(open_backend(bundle).name, "cpu")]
    if broken := providers.pop("cpu", None):
        found = [Candidate("walker", "cpu"), Candidate("onnx", "cpu", broken.obstacle)]
    if has_nvidia_gpu() and has_torch():
        found.append(Candidate("walker", "cuda:0", cuda_obstacle()))
    for name, provider in providers.items():
        is_slow = SETTINGS.get(name, Settings()).compiles_slowly
        obstacle = provider.obstacle or (ONLY_BY_NAME if is_slow else None)
        found.append(Candidate(name, GPU, obstacle, provider=provider))
    return found


def layer_files(bundle: Bundle, head: Cut) -> list[str]:
    return bundle.layer_files(bundle.graph.between(bundle.inputs, head.head_values))


def try_out(bundle: Bundle, head: Cut, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Times the candidates that have no obstacle. The first is the trusted one, whose answer the others must match."""
    trusted, *others = candidates
    bundle.fetch([*layer_files(bundle, head), *trusted.backend(bundle).files])
    wanted, trusted_ms = _run(trusted.backend(bundle), head)
    tried = (one if one.obstacle else _tried(one, one.backend(bundle), head, wanted) for one in others)
    return [trusted._replace(time_ms=trusted_ms, error=0.0), *tried]


def timed_candidates(bundle: Bundle, head: Cut, again: bool = False) -> list[Candidate]:
    """Returns the candidates with their times, as they were kept unless `again`. A CPU with no rival is not timed."""

    def find() -> list[Candidate]:
        found = find_candidates(bundle, again)
        return try_out(bundle, head, found) if any(not one.obstacle for one in found[1:]) else found

    name = f"{bundle.architecture} {head.key} {bundle.manifest.no_onnx}"
    stored = (Candidate(*fields) for fields in kept(name, find, again))
    return [one._replace(provider=one.provider and Provider(*one.provider)) for one in stored]


def _tried(candidate: Candidate, backend: Backend, head: Cut, wanted: list[Any]) -> Candidate:
    try:
        made, taken_ms = _run(backend, head)
    except (CutlineError, RuntimeError) as error:
        return candidate._replace(obstacle=one_line(error.__cause__ or error).rstrip("."))
    is_right = backend.is_trusted or all(map(is_close, made, wanted, wanted))
    return candidate._replace(
        obstacle=None if is_right else "its answer differs from the trusted engine's",
        time_ms=taken_ms,
        error=max(map(relative_error, made, wanted), default=0.0),
    )


def _run(backend: Backend, head: Cut) -> tuple[list[Any], float]:
    """Returns a head's answer and its best time. It goes from arrays to arrays, so that a GPU pays for its copies."""
    bundle, inputs = backend.bundle, backend.bundle.example_inputs()
    make = backend.part if backend.is_trusted else backend.unchecked_part  # no other may step in for it
    run = partial(make(bundle.inputs, head.head_values, FLOAT32), inputs, [leaf.shape for leaf in inputs])
    with as_captured(backend.device):
        made, times = run(), list[float]()
        for count in range(1, _MOST_RUNS + 1):
            times.append(time_ms(run, backend.device))
            if count >= _FEWEST_RUNS and count * min(times) > _BUDGET_MS:
                break
    return made, min(times)
