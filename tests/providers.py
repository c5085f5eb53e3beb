"""Real providers of ONNX Runtime, and faults to give them. `.ci/run` installs a GPU in software for WebGPU."""

import os

import onnxruntime
import psutil
import pytest

from dag.engines import choice
from dag.engines.providers import catalogue

NAMES = sorted({"webgpu", *catalogue.built_in(onnxruntime.get_available_providers()), *catalogue.plugins()})
ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"

# Each changes the real library, in the provider's process alone.
_PATCH = """
import os, sys, time
if sys.orig_argv[1].endswith("worker.py"):
    import onnxruntime as ort
    Session, Options = ort.InferenceSession, ort.SessionOptions
    load, run = Session.__init__, Session.run
    {}
"""
FAULTS = {
    "crashes as it loads": "Session.__init__ = lambda *args, **kwargs: os.abort()",
    "crashes as it runs": "Session.run = lambda *args: os.abort()",
    "falls back": "Options.add_provider_for_devices = lambda *args: None; "
    "Session.__init__ = lambda *args, **kwargs: load(*args, providers=['CPUExecutionProvider'])",
    "is wrong": "Session.run = lambda *args: [x * 1.01 if x.dtype.kind == 'f' else x for x in run(*args)]",
}


def inject(code, folder, monkeypatch):
    """Into the providers' processes that start from now on."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_PATCH.format(code))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("dag.engines.providers._workers", {})


def skip_unless_usable(name, bundle):
    trusted, *others = choice.find_candidates(bundle)
    if not (found := [one for one in others if one.engine == name]):
        pytest.skip(f"the provider {name} is not installed")
    if name != "webgpu" or "VK_ICD_FILENAMES" not in os.environ:  # where a driver is named, it must work
        tried = choice.try_out(bundle, bundle.cut("output"), [trusted, found[0]._replace(obstacle=None)])[1]
        if tried.time_ms is None:
            pytest.skip(f"the provider {name} does not run here: {tried.obstacle}")


def make_fastest(name, monkeypatch):
    """Every engine is really run and checked. Only the times are made up."""
    run = choice._run

    def timed(backend, *args, **kwargs):
        return run(backend, *args, **kwargs)[0], 1.0 if backend.name == name else 10.0

    monkeypatch.setattr(choice, "_run", timed)
    monkeypatch.setattr(choice, "_MOST_RUNS", 1)


def workers(parent=None):
    found = psutil.Process(parent).children()
    return [
        one
        for one in found
        if one.status() != "zombie" and any("worker.py" in word for word in one.cmdline())
    ]
