"""Chooses the backend for exact answers: the one that is named, or the fastest on this machine that is right.

The candidates are timed on a bundle's example, and `survey` says of each why it is not used.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from dag.bundle.reader import Bundle
from dag.devices import GPU, as_captured, cuda_obstacle, device_kind, has_nvidia_gpu, has_torch, pick_device
from dag.engines.backend import Backend, backend_named, open_backend
from dag.engines.compared import is_close, relative_error
from dag.engines.providers import ProviderBackend
from dag.engines.providers.catalogue import NO_DEVICE, SETTINGS, Provider, Settings, find_providers
from dag.engines.trust import GAIN
from dag.graph.cuts import Cut
from dag.graph.nodes import OUTPUT
from dag.profiling.kept import kept
from dag.profiling.stopwatch import time_ms
from shared.calibration import FLOAT32, Calibration
from shared.errors import BadOption, CutlineError, one_line

_NO_TORCH = 'it needs torch. In the Cutline checkout, run: pip install ".[torch]"'
_ONLY_BY_NAME = "it compiles for minutes at each start, so it runs only if it is named as the device"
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
        obstacle = provider.obstacle or (_ONLY_BY_NAME if is_slow else None)
        found.append(Candidate(name, GPU, obstacle, provider=provider))
    return found


def _layer_files(bundle: Bundle, head: Cut) -> list[str]:
    return bundle.layer_files(bundle.graph.between(bundle.inputs, head.head_values))


def try_out(bundle: Bundle, head: Cut, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Times the candidates that have no obstacle. The first is the trusted one, whose answer the others must match."""
    trusted, *others = candidates
    bundle.fetch([*_layer_files(bundle, head), *trusted.backend(bundle).files])
    wanted, trusted_ms = _run(trusted.backend(bundle), head)
    tried = (one if one.obstacle else _tried(one, one.backend(bundle), head, wanted) for one in others)
    return [trusted._replace(time_ms=trusted_ms, error=0.0), *tried]


def _timed_candidates(bundle: Bundle, head: Cut, again: bool = False) -> list[Candidate]:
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


def named_provider(engine: str, device: str) -> Provider | None:
    """Returns the provider of ONNX Runtime that `device` names, if any.

    `cuda` means torch's device, unless the engine is onnx or only the provider can use the GPU.
    """
    name, _, index = device.partition(":")
    if engine not in ("auto", "onnx") or name in ("auto", "cpu", "mps") or not (index or "0").isdecimal():
        return None
    prefers_torch = (engine, name) == ("auto", "cuda")
    if prefers_torch and has_torch() and not cuda_obstacle(int(index or 0)):
        return None
    provider = find_providers().get(name)
    if provider and provider.obstacle:  # the user may have mended it since
        provider = find_providers(again=True).get(name)
    if provider is None and name in SETTINGS and not prefers_torch:
        raise BadOption(f"The provider {name} is not installed. {SETTINGS[name].install}.")
    if provider and provider.obstacle == NO_DEVICE:
        raise BadOption(f"The provider {name} cannot be used: {NO_DEVICE}.")
    return provider


def tensor_device(engine: str, device: str) -> str:
    """Returns the device on which torch should hold an engine's tensors. Only the walker takes them on a GPU."""
    is_on_cpu = named_provider(engine, device) or (device == "auto" and engine not in ("auto", "walker"))
    return "cpu" if is_on_cpu else device


def choose_backend(
    bundle: Bundle, engine: str, device: str, head: Cut, calibration: Calibration | None = None
) -> Backend:
    """Opens the backend that the options `engine` and `device` ask for.

    If both are `auto` and `head` has layers, it times the engines on `head`, once for each machine and architecture.
    """
    if provider := named_provider(engine, device):
        if why := bundle.manifest.no_onnx:
            raise BadOption(f"{bundle.name} cannot run on {device}, since it has no ONNX graph: {why}.")
        return ProviderBackend(bundle, device, provider, calibration)
    if (engine, device) != ("auto", "auto") or not _layer_files(bundle, head):
        return open_backend(bundle, engine, device if device == "auto" else pick_device(device), calibration)
    tried = _timed_candidates(bundle, head)
    # CUDA may have broken since it was timed. A provider needs no such check, since the CPU steps in for it.
    if _fastest(tried).device == "cuda:0" and cuda_obstacle():
        tried = _timed_candidates(bundle, head, again=True)
    best, trusted = _fastest(tried), tried[0]
    for one in tried if best is trusted else ():
        if one.obstacle not in (None, NO_DEVICE, _ONLY_BY_NAME):
            logging.getLogger("cutline").warning("%s does not use %s: %s.", bundle.name, one, one.obstacle)
    on_cpu = open_backend(bundle, "walker" if trusted.engine == "walker" else "auto", "cpu", calibration)
    usable = {str(one): one.backend(bundle, calibration) for one in tried[1:] if not one.obstacle}
    usable |= {str(one): one for one in (on_cpu, *on_cpu.peers)}
    on_cpu.peers, chosen = [], usable.pop(str(best))
    chosen.peers = list(usable.values())
    return chosen


def server_backend(bundle: Bundle, engine: str, device: str, tensors_on: object) -> Backend:
    """Chooses as a server does, which takes a CUDA device that holds its tensors without timing it."""
    named = str(tensors_on) if device_kind(tensors_on) == "cuda" else device
    return choose_backend(bundle, engine, named, bundle.cut(OUTPUT))


def _fastest(tried: list[Candidate]) -> Candidate:
    """Picks the fastest candidate. An accelerator must clearly beat the CPU, since it takes longer to start."""
    usable = [one for one in tried if not one.obstacle]
    return min(usable, key=lambda one: (one.time_ms or 0) * (GAIN if one is tried[0] else 1))


def survey(backend: Backend, head: Cut, is_auto: bool) -> list[Candidate]:
    """Lists every engine that Cutline knows. Each has an obstacle, except `backend`, which is in use.

    `backend` is timed on `head`, and so are the others that can run if `auto` chose it.
    """
    bundle, has_layers = backend.bundle, bool(_layer_files(backend.bundle, head))
    found = _timed_candidates(bundle, head) if is_auto and has_layers else find_candidates(bundle)
    rows = {str(one): one for one in found}
    rows |= {str(one): one for one in _unweighed(bundle) if str(one) not in rows}
    used = str(backend)
    rows[used] = rows.get(used, Candidate(backend.name, backend.device))._replace(obstacle=None)
    untimed = [one for name, one in rows.items() if one.time_ms is None and (is_auto or name == used)]
    if has_layers and any(not one.obstacle for one in untimed):
        tried = try_out(bundle, head, list(dict.fromkeys([found[0], *untimed])))
        rows |= {str(one): one for one in tried if rows[str(one)].time_ms is None}

    def why_unused(one: Candidate) -> str | None:
        if one.obstacle or str(one) == used:
            return one.obstacle
        if not is_auto:
            return "it was not asked for"
        if one.engine == "openvino":
            return "it makes only drafts, unless it is named as the engine"
        return "it is not clearly faster" if has_layers else "no engine is timed under a memory limit"

    return [one._replace(obstacle=why_unused(one)) for one in rows.values()]


def _unweighed(bundle: Bundle) -> Iterator[Candidate]:
    """Yields a candidate for each known engine, so that the table also lists those that `auto` did not time."""
    for name in ("onnx", "openvino"):
        yield Candidate(name, "cpu", backend_named(name)(bundle).obstacle())
    yield Candidate("walker", "cpu", "it runs only what ONNX Runtime cannot" if has_torch() else _NO_TORCH)
    if has_nvidia_gpu():
        yield Candidate("walker", "cuda:0", _NO_TORCH)
    for name, settings in SETTINGS.items():
        missing = f"it is not installed. {settings.install}"
        yield Candidate(name, GPU, "the bundle has no ONNX graph" if bundle.manifest.no_onnx else missing)
