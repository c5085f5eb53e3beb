"""Chooses the backend for exact answers: the one that is named, or the fastest on this machine that is right."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from dag.bundle.reader import Bundle
from dag.devices import GPU, cuda_obstacle, device_kind, has_nvidia_gpu, has_torch, pick_device
from dag.engines import candidates
from dag.engines.backend import Backend, backend_named, open_backend
from dag.engines.candidates import ONLY_BY_NAME, Candidate, layer_files, timed_candidates
from dag.engines.providers import ProviderBackend
from dag.engines.providers.catalogue import NO_DEVICE, SETTINGS, Provider, find_providers
from dag.engines.trust import GAIN
from dag.graph.cuts import Cut
from dag.graph.nodes import OUTPUT
from shared.calibration import Calibration
from shared.errors import BadOption

_NO_TORCH = 'it needs torch. In the Cutline checkout, run: pip install ".[torch]"'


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
    if (engine, device) != ("auto", "auto") or not layer_files(bundle, head):
        return open_backend(bundle, engine, device if device == "auto" else pick_device(device), calibration)
    tried = timed_candidates(bundle, head)
    # CUDA may have broken since it was timed. A provider needs no such check, since the CPU steps in for it.
    if _fastest(tried).device == "cuda:0" and cuda_obstacle():
        tried = timed_candidates(bundle, head, again=True)
    best, trusted = _fastest(tried), tried[0]
    for one in tried if best is trusted else ():
        if one.obstacle not in (None, NO_DEVICE, ONLY_BY_NAME):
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
    bundle, has_layers = backend.bundle, bool(layer_files(backend.bundle, head))
    found = timed_candidates(bundle, head) if is_auto and has_layers else candidates.find_candidates(bundle)
    rows = {str(one): one for one in found}
    rows |= {str(one): one for one in _unweighed(bundle) if str(one) not in rows}
    used = str(backend)
    rows[used] = rows.get(used, Candidate(backend.name, backend.device))._replace(obstacle=None)
    untimed = [one for name, one in rows.items() if one.time_ms is None and (is_auto or name == used)]
    if has_layers and any(not one.obstacle for one in untimed):
        tried = candidates.try_out(bundle, head, list(dict.fromkeys([found[0], *untimed])))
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
