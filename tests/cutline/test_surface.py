"""What programs may rely on. Entries can be added here, but never removed or changed."""

import dataclasses
import inspect

import httpx
import typer.main

import cutline
from cutline import Result, Split
from cutline.cli import app

GOAL = "objective min-agreement keep-input may-send earliest-cut max-memory-mb power-w"
ACCESS = "server model edge token ca-file"
MODEL = "weights num-classes random-weights"
LINK = "link bandwidth-mbps rtt-ms downlink-mbps"
STUDIED = (
    f"slowdown server-speedup codec engine device source trust-code {MODEL} "
    "input-shape example size mean std outputs depth"
)
COMMANDS = {
    "demo": "",
    "token": "",
    "cache": "clear model json",
    "prepare": f"out {MODEL} input-shape example size mean std labels task outputs depth layers dag trust-code",
    "serve": "host port tls-cert tls-key insecure device engine token trust-code precision max-batch max-queue "
    "max-queue-mb max-body-mb engine-cache-mb keep-old-s parent",
    "infer": f"{ACCESS} {GOAL} source {MODEL} cut codec engine device deadline-ms fallback version "
    "top fps out min-score classes draw json",
    "profile": f"{ACCESS} source {MODEL} engine device max-memory-mb repeats csv json",
    "plan": f"{ACCESS} {GOAL} {LINK} {STUDIED} cut cuts dag costs device-costs server-costs csv plot report json",
    "bench": f"{ACCESS} {GOAL} {LINK} {STUDIED} trace cuts inputs repeats csv plot report json",
    "calibrate": "cuts codecs metric max-samples engine device precision all json",
    "memory": "batch size input-shape dtype weights num-classes random-weights json",
    "evaluate": f"{ACCESS} cuts codec min-agreement source {MODEL} json engine device",
    "prune": f"rate out data steps batch-size learning-rate {MODEL} size mean std labels json device",
}
ROUTES = """
    GET / | GET /partition/best | POST /partition/best | POST /models/{name}/infer | POST /probe | GET /models
    GET /models/{name} | GET /models/{name}/files/{file} | GET /models/{name}/profiles/{edge}
    PUT /models/{name}/profiles/{edge} | POST /models/{name}/unload | POST /models/{name}/reload | GET /device
    POST /device/release | POST /device/reset-peak | GET /metrics | GET /health/live | GET /health/ready
    DELETE /models/{name}/profiles/{edge} | GET /devices | POST /devices | POST /models/{name}/predict
    GET /v2 | GET /v2/health/live | GET /v2/health/ready
    GET /v2/models/{name} | GET /v2/models/{name}/ready | POST /v2/models/{name}/infer
    GET /v2/models/{name}/versions/{version} | GET /v2/models/{name}/versions/{version}/ready
    GET /v2/models/{name}/config | GET /v2/models/{name}/versions/{version}/config
    POST /v2/models/{name}/versions/{version}/infer
"""


def parameters(function):
    return {
        name: None if p.default is p.empty else p.default
        for name, p in inspect.signature(function).parameters.items()
    }


def test_python_names():
    assert cutline.__all__ == [
        "CutlineError",
        "Prediction",
        "Result",
        "Split",
        "bench",
        "calibrate",
        "connect",
        "create_app",
        "plan",
        "prepare",
    ]
    assert list(parameters(cutline.prepare)) == [
        "model",
        "args",
        "out",
        "kwargs",
        "depth",
        "preprocess",
        "labels",
        "outputs",
        "task",
    ]
    unset = "url name model min_agreement earliest_cut max_memory_mb power_w edge token ca_file deadline_ms version may_send"
    assert parameters(cutline.connect) == {
        **dict.fromkeys(unset.split()),
        **dict.fromkeys(["cut", "codec", "engine", "device"], "auto"),
        **{"objective": "latency", "keep_input": False, "fallback": True},
    }
    assert [name for name in dir(Split) if not name.startswith("_")] == [
        "close",
        "cuts",
        "labels",
        "module",
        "predict",
        "preprocess",
        "run",
        "stream",
        "watch",
    ]
    fields = " ".join(field.name for field in dataclasses.fields(Result))
    assert fields == "output cut codec engines bytes_sent ran_locally timings fallback redone version index"


def test_commands_and_flags():
    found = {
        name: {param.opts[0][2:] for param in command.params if param.opts[0].startswith("--")}
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in COMMANDS.items()}


def test_routes(server):
    paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    found = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    assert found | {"GET /"} == {route.strip() for route in ROUTES.strip().replace("\n", "|").split("|")}
