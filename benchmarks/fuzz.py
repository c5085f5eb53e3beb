"""Seeded mutated requests, then schemathesis, against our own server: no 500, hang or crash."""

from __future__ import annotations

import argparse
import copy
import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import msgpack
import torch
import zstandard
from PIL import Image
from torch import nn

import cutline
from benchmarks.rig import print_table, verdict
from cutline.server_process import ServerProcess
from dag.bundle.reader import Bundle
from dag.engines.backend import open_backend
from dag.pytorch.paused import ForwardPass
from dag.pytorch.tensors import DTYPES, to_array, to_tensors
from dag.replay.trace import record_trace
from shared import codecs, wire
from shared.codecs import CODECS

_HANG_S = 30
_BOMB = zstandard.compress(bytes(2**27))
_ODD: list[Any] = [
    *(None, True, False, 0, 1, -1, 2, 3, 255, 65536, 2**31 - 1, 2**31, 2**63 - 1, -(2**63), 2**64 - 1),
    *(
        0.5,
        1e308,
        float("inf"),
        float("nan"),
        "",
        "x" * 5000,
        "../dag",
        "input",
        "output",
        "input+input",
        "\0",
    ),
    *(b"", b"\xff" * 9, _BOMB, [], [[]], [0], [None], [b""], [1, 2, 3], {}, {"value": 1}, {"leaf": 99}),
    *({"kind": "object", "type": "builtins:object"}, {"device": "cuda:9"}, {"kind": "list", "items": []}),
    *(["torch.sparse_coo", None], ["torch.sparse_bsr", [0, 0]], [0.1, 0], [[0.1], [0], 7]),
    msgpack.ExtType(1, b""),
]
_KEYS = "value sparse scale channels_last trace warm timeout_ms type kind attributes fields leaf".split()  # noqa: SIM905


@dataclass(frozen=True)
class Seed:
    """A request that the server accepts. `fields` is a photo's bytes, msgpack for Cutline's `infer`, or else JSON."""

    method: str
    path: str
    fields: Any
    raw: bytes = b""  # tensors behind the JSON, in the Open Inference Protocol

    @property
    def is_msgpack(self) -> bool:
        return self.path.startswith("/models") and self.path.endswith("/infer")


def infer_fields(bundle: Bundle, cut: str, codec: str, inputs: Sequence[torch.Tensor]) -> dict[str, Any]:
    shapes = [list(leaf.shape) for leaf in inputs]
    values = open_backend(bundle, "walker").part(bundle.inputs, bundle.cut(cut).crossing)(inputs, shapes)
    return _fields(bundle, cut, codec, values, shapes=shapes)


def _fields(bundle: Bundle, cut: str, codec: str, values: Sequence[Any], **more: Any) -> dict[str, Any]:
    tensors = [codecs.encode(to_array(value), CODECS[codec]) for value in values]
    request = wire.Request(fingerprint=bundle.fingerprint, cut=cut, codec=codec, tensors=tensors, **more)
    return msgpack.unpackb(wire.pack(request))


def captured_seeds(bundle: Bundle, profile: Any) -> list[Seed]:
    base = f"/models/{bundle.name}"
    return [
        *(
            Seed(
                "POST", f"{base}/infer", infer_fields(bundle, cut, codec, to_tensors(bundle.example_inputs()))
            )
            for cut in bundle.cuts[:-1:4]
            for codec in CODECS
        ),
        *[Seed("PUT", f"{base}/profiles/fuzz", profile)] * 2,
        *[Seed("POST", f"/partition/best?model={bundle.name}&link=4g", profile)] * 4,
        *any_client_seeds(bundle) * 4,
    ]


def any_client_seeds(bundle: Bundle) -> list[Seed]:
    (array,), name, seeds = bundle.example_inputs(), bundle.name, []
    for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"):
        Image.linear_gradient("L").resize((40, 30)).convert("RGB").save(file := io.BytesIO(), kind)
        seeds.append(Seed("POST", f"/models/{name}/predict", file.getvalue()))
    tensor = {"name": bundle.manifest.signature.names[0], "shape": list(array.shape), "datatype": "FP32"}
    rest = {"id": "1", "outputs": [{"name": "output", "parameters": {"binary_data": True}}]}
    small = {"shape": [1, 3, 2, 2], "data": [0.5] * 12}
    binary = {"parameters": {"binary_data_size": array.nbytes}}
    report = {"name": "fuzz", "model": name, "version": bundle.fingerprint, "calls": 2, "redos": 1}
    report |= {"plan": {"cut": "input", "codec": "raw"}, "link": {"bandwidth_mbps": 1, "rtt_ms": 1}}
    return [
        *seeds,
        *[Seed("POST", f"/v2/models/{name}/infer", {"inputs": [tensor | small]} | rest)] * 3,
        *[Seed("POST", f"/v2/models/{name}/infer", {"inputs": [tensor | binary]} | rest, array.tobytes())]
        * 3,
        Seed("POST", "/devices", report),
    ]


def replay_seeds(bundle: Bundle, model: nn.Module) -> list[Seed]:
    replay, args = bundle.manifest.replay, tuple(to_tensors(bundle.example_inputs()))
    assert replay is not None
    seeds = []
    for name in bundle.cuts[:-1]:
        run = partial(record_trace, model, replay.units, bundle.manifest.signature, replay.cuts[name])
        with ForwardPass(partial(run, (args, {}))) as forward:
            trace, tensors = forward.value
        for codec in ("raw", "zstd", "pixels", "float16", "q4", "jpeg90"):
            fields = _fields(bundle, name, codec, tensors, trace=trace)
            seeds.append(Seed("POST", f"/models/{bundle.name}/infer", fields))
    return seeds


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def _scramble(data: bytes, rng: random.Random) -> bytes:
    edited = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 8))):
        # Headers, ours and those of zstd and JPEG, are near the start.
        at = rng.randrange(min(len(edited), rng.choice((16, 300, 2**30))) + 1)
        edited[at : at + rng.choice((0, 1, 1, 1, 4, 2**30))] = rng.randbytes(rng.choice((0, 1, 1, 1, 4)))
    return bytes(edited)


def _restructure(fields: Any, rng: random.Random) -> None:
    places = list(_places(fields))
    parent, key = rng.choice(places)
    value, odd, dice = parent[key], copy.deepcopy(rng.choice(_ODD)), rng.random()
    if dice < 0.1:
        del parent[key]
    elif dice < 0.2:
        other, other_key = rng.choice(places)
        parent[key] = copy.deepcopy(other[other_key])
    elif dice < 0.23:
        for _ in range(rng.choice((1, 50, 100))):
            parent[key] = [parent[key]]
    elif dice < 0.5:
        parent[key] = odd
    elif isinstance(value, dict):
        value[rng.choice(_KEYS)] = odd
    elif isinstance(value, list):
        value.extend(value[-1:] * rng.choice((1, 20)))
    elif isinstance(value, bytes):
        parent[key] = _scramble(value, rng)
    elif isinstance(value, str):
        parent[key] = rng.choice(sorted(DTYPES) if key == "dtype" else list(CODECS))
    else:
        parent[key] = rng.choice((0, 1, 2, 7, 31, 4096, 2**31 - 1))


def _lie(fields: Any, rng: random.Random) -> None:
    """Shapes that agree with each other, and so pass the first checks, but not with the data."""
    rows = rng.choice((0, 2, 1000, 2**20, 2**31 - 1))
    for shape in (*fields["shapes"], *(record["shape"] for record in fields["tensors"])):
        shape[0] = rows


def _plant_bomb(fields: Any, rng: random.Random) -> None:
    parts = rng.choice(fields["tensors"])["data"]
    index = rng.randrange(len(parts))
    if (frame := parts[index].find(b"\xff\xc0")) >= 0 and parts[index].startswith(b"\xff\xd8"):
        parts[index] = parts[index][: frame + 5] + b"\xff\xdc" * 2 + parts[index][frame + 9 :]
    else:  # a frame that admits its size, or one behind the honest frame's header
        parts[index] = rng.choice((_BOMB, parts[index][:7] + _BOMB[10:]))


def mutate(seed: Seed, rng: random.Random) -> bytes:
    if isinstance(seed.fields, bytes):
        return _scramble(seed.fields, rng)
    fields, binary, dice = copy.deepcopy(seed.fields), seed.is_msgpack, rng.random()
    if binary and dice < 0.16:
        (_lie if dice < 0.06 else _plant_bomb)(fields, rng)
    elif dice < 0.8:
        for _ in range(rng.choice((1, 1, 2, 3))):
            _restructure(fields, rng)
    body = msgpack.packb(fields) if binary else json.dumps(fields, default=lambda _: "\ud800").encode()
    return _scramble(body, rng) if dice >= 0.8 else body


def fuzz(http: httpx.Client, seeds: list[Seed], count: int, first: int = 0) -> tuple[Counter[str], list[str]]:
    """How often each code was answered, and the faults. Request `n` depends on `n` and the seeds alone."""
    codes, faults = Counter[str](), list[str]()
    for number in range(first, first + count):
        rng = random.Random(number)
        seed = rng.choice(seeds)
        kind = wire.MEDIA_TYPE if seed.is_msgpack else "application/json"
        headers = {"content-type": kind, "x-request-id": f"fuzz-{number}"}
        body = mutate(seed, rng)
        headers |= {"inference-header-content-length": str(len(body))} if seed.raw else {}
        headers |= {wire.CHECKSUM: wire.checksum(body)} if seed.is_msgpack else {}
        try:
            reply = http.request(
                seed.method, seed.path, content=body + seed.raw, headers=headers, timeout=_HANG_S
            )
        except httpx.TransportError as error:
            return codes, [*faults, f"request {number} hung or crashed the server: {error!r}"]
        code = "ok" if reply.is_success else reply.json()["code"]
        codes[code] += 1
        if reply.status_code >= 500 and code not in ("deadline_exceeded", "wire_mismatch"):
            faults.append(f"request {number} to {seed.path}: {reply.status_code} {code}")
    return codes, faults


class Gated(nn.Module):
    """Branches on a value, so it can only be split by replay."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.third = nn.Conv2d(3, 4, 3, 2), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 2, 1)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        x = self.second(self.first(x))
        return {"map": self.third(x if x.sum() > 0 else -x)}


def _schemathesis(url: str, bundle: Bundle, folder: Path, examples: int) -> bool:
    """The model and link are pinned, or nearly every request would end at their names."""
    values = {"name": bundle.name, "model": bundle.name, "link": "4g", "version": bundle.fingerprint}
    pinned = "[parameters]\n" + "".join(f'{key} = "{value}"\n' for key, value in values.items())
    (folder / "schemathesis.toml").write_text(pinned)
    alias = f"schemathesis.serializer.alias({wire.MEDIA_TYPE!r}, 'application/octet-stream')"
    (folder / "hooks.py").write_text(f"import schemathesis\n{alias}\n")
    env = {**os.environ, "SCHEMATHESIS_HOOKS": "hooks"}
    command = [str(Path(sys.executable).with_name("schemathesis")), "run", f"{url}/openapi.json", "--seed=0"]
    command += [f"--max-examples={examples}", f"--request-timeout={_HANG_S}", "--phases=coverage,fuzzing"]
    command += ["--checks=not_a_server_error,status_code_conformance,response_schema_conformance"]
    return subprocess.run(command, cwd=folder, env=env, stdout=sys.stderr).returncode == 0


def main() -> None:
    from tests import zoo

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="The number of the first request.")
    parser.add_argument("--examples", type=int, default=25, help="Per route, for schemathesis; 0 skips it.")
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), Gated().eval()
        tiny = cutline.prepare(zoo.tiny_model(), (zoo.image(),), folder / "tiny", preprocess={"size": 32})
        gated = cutline.prepare(model, (zoo.image(),), folder / "gated")
        env = {**os.environ, "CUTLINE_HOME": name, "CUTLINE_TOKEN": ""}
        with (
            ServerProcess(tiny.folder, gated.folder, "--trust-code", env=env) as server,
            httpx.Client(base_url=server.url, trust_env=False) as http,
        ):
            profile = http.get("/models/tiny").json()["profile"]
            profile["codecs"] = {codec: {"encode_ms_per_mb": 1.0} for codec in sorted(profile["codecs"])}
            seeds = captured_seeds(tiny, profile) + replay_seeds(gated, model) * 2
            codes, faults = fuzz(http, seeds, options.requests, options.first)
            print_table(["Answer", "Requests"], [list(row) for row in codes.most_common()])
            figure = "; ".join([f"{len(faults)} faults in {codes.total():,}", *faults[:10]])
            met = verdict("no 500, hang or crash on mutated requests", figure, not faults)
            if options.examples:
                passed = _schemathesis(server.url, tiny, folder, options.examples)
                met &= verdict("schemathesis", "no failure" if passed else "see its report", passed)
            if not met:
                sys.stderr.writelines(line for line in list(server.log) if not re.search(r": 4\d\d ", line))
    sys.exit(not met)


if __name__ == "__main__":
    main()
