"""What earlier releases stored and sent must still work. Never regenerate these files: add a folder.

The model is `zoo.Tiny` with random weights, and `scores.json` is its answer to the bundle's example.
"""

import json
from pathlib import Path

import httpx
import msgpack
import numpy as np
import pytest
import torch

import cutline
from cutline.server_process import ServerProcess
from dag.bundle.reader import Bundle
from dag.pytorch.tensors import to_tensors
from dag.tables.costs import read_costs
from shared import codecs, wire
from tests import zoo

V1 = Path(__file__).parent / "v1"
SCORES = json.loads((V1 / "scores.json").read_text())


@pytest.fixture(scope="module")
def url():
    with ServerProcess(V1 / "tiny") as server:
        yield server.url


@pytest.mark.parametrize("engine", ["onnx", "walker"])
def test_a_bundle_opens_whole(url, engine):
    bundle = Bundle(V1 / "tiny")
    assert bundle.manifest.labels == zoo.LABELS and bundle.manifest.preprocess.size == (32, 32)
    with cutline.connect(url, "tiny", cut="block.conv2", codec="raw", engine=engine, fallback=False) as split:
        assert split(*to_tensors(bundle.example_inputs()))[0].tolist() == pytest.approx(SCORES, abs=1e-5)


@pytest.mark.parametrize(
    ("codec", "error"),
    {
        "raw": 1e-5,
        "pixels": 1e-5,
        "zstd": 1e-5,
        "float16": 1e-3,
        "q8": 5e-3,
        "jpeg98": 0.02,
        "q4": 0.05,
    }.items(),
)
def test_a_request_is_answered(url, codec, error):
    reply = msgpack.unpackb(
        httpx.post(f"{url}/models/tiny/infer", content=(V1 / f"request-{codec}.msgpack").read_bytes()).content
    )
    (record,) = reply["tensors"]
    assert (reply["cutline"], record["dtype"], record["shape"], record["codec"]) == (
        1,
        "float32",
        [1, 10],
        "raw",
    )
    assert np.frombuffer(record["data"][0], "<f4").tolist() == pytest.approx(SCORES, abs=error)


def test_a_raw_request_is_written_byte_for_byte():
    bundle = Bundle(V1 / "tiny")
    (x,) = bundle.example_inputs()
    request = wire.Request(
        fingerprint=bundle.fingerprint,
        cut="input",
        shapes=[list(x.shape)],
        tensors=[codecs.encode(x, codecs.RAW)],
    )
    assert wire.pack(request) == (V1 / "request-raw.msgpack").read_bytes()
    torch.testing.assert_close(torch.from_numpy(x), zoo.image())


def test_a_profile_and_a_calibration_still_plan(url):
    query = {"model": "tiny", "link": "3g", "cut": "block", "min_agreement": 0.9}
    profile = json.loads((V1 / "profile.json").read_text())
    plan = httpx.post(f"{url}/partition/best", params=query, json=profile).json()
    assert plan["edge"] == "golden" and plan["codec"].startswith("q")
    costs = read_costs(V1 / "tiny" / "dag", None, V1 / "profile.csv", V1 / "profile.csv")
    assert costs.device_ms == pytest.approx(
        {layer["name"]: layer["time_ms"] for layer in profile["layers"]}, abs=1e-4
    )
