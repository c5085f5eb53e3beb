"""Finds the providers of ONNX Runtime that are installed, and lists the options that each is given."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dag.devices import has_nvidia_gpu
from dag.engines.providers.process import PATIENCE_S, Crashed, Worker
from dag.profiling.kept import kept
from shared.errors import EngineFailed


class Settings(NamedTuple):
    install: str = ""  # how to get the provider, for messages
    options: Mapping[str, str] = {}
    patience_s: float = PATIENCE_S

    @property
    def compiles_slowly(self) -> bool:
        return self.patience_s > PATIENCE_S


_ONNXRUNTIME_GPU = "Install onnxruntime-gpu in place of onnxruntime"
# A provider that is not listed here runs with its defaults.
SETTINGS = {
    "webgpu": Settings('With Python 3.11 or later, in the Cutline checkout, run: pip install ".[gpu]"'),
    "cuda": Settings(_ONNXRUNTIME_GPU, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}),
    "tensorrt": Settings(f"{_ONNXRUNTIME_GPU}, and TensorRT", patience_s=1800),
    "nvtensorrtrtx": Settings("For an RTX 30 or later, run: pip install onnxruntime-ep-nv-tensorrt-rtx"),
    # Its default format computes in float16, whatever the graph says.
    "coreml": Settings("It comes with onnxruntime on macOS", {"ModelFormat": "MLProgram"}),
    "dml": Settings("On Windows, install onnxruntime-directml in place of onnxruntime"),
}
NO_DEVICE = "it finds no GPU that it can use. Check the driver, which on Linux must have Vulkan for WebGPU"
_PLUGIN = "onnxruntime_ep_"
_PLAIN = {"CPUExecutionProvider", "AzureExecutionProvider"}  # every build has these


class Provider(NamedTuple):
    full_name: str = ""
    plugin: str = ""  # the module of its plugin, unless it is built in
    obstacle: str | None = None


def plugins() -> dict[str, str]:
    """Returns the module of each installed plugin, by its provider's short name."""
    modules = {path.parent.name for entry in sys.path for path in Path(entry).glob(f"{_PLUGIN}*/__init__.py")}
    return {module.removeprefix(_PLUGIN).replace("_", ""): module for module in sorted(modules)}


def built_in(full_names: list[str]) -> dict[str, Provider]:
    """Returns the accelerators among ONNX Runtime's own providers, by short name."""
    others = (one for one in full_names if one not in _PLAIN)
    return {one.removesuffix("ExecutionProvider").lower(): Provider(one) for one in others}


def find_providers(again: bool = False) -> dict[str, Provider]:
    """Returns the providers by short name. `cpu` is among them, with an obstacle, only if importing ONNX Runtime crashes."""
    if plugins() or has_nvidia_gpu():  # importing ONNX Runtime can abort a Jetson, so a worker tries that too
        return {name: Provider(*fields) for name, fields in kept("providers", _ask_workers, again).items()}
    import onnxruntime

    return built_in(onnxruntime.get_available_providers())


def _ask_workers() -> dict[str, Provider]:
    try:
        found = built_in(Worker().providers)
    except EngineFailed as error:
        found = {"cpu": Provider(obstacle=str(error))} if isinstance(error, Crashed) else {}
    for name, plugin in plugins().items():
        try:
            offered = Worker(plugin).providers
            found[name] = Provider(offered[0], plugin) if offered else Provider("", plugin, NO_DEVICE)
        except EngineFailed as error:
            found[name] = Provider("", plugin, str(error))
    return found
