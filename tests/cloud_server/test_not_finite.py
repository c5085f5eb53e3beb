"""JSON has no number for a NaN or an infinity."""

import json

import httpx
import numpy as np
import pytest
import torch
import tritonclient.http as triton

import cutline
from cutline.cli.show import print_json
from cutline.server_process import ServerProcess


class Log(torch.nn.Module):
    def forward(self, x):
        return x.log()


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_they_travel_as_text_that_tritons_client_reads(tmp_path):
    bundle = cutline.prepare(Log(), (torch.rand(1, 4) + 1,), tmp_path / "log")
    given = {"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [[0, -1, "Infinity", 1]]}
    with (
        ServerProcess(bundle.folder) as server,
        triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client,
    ):
        reply = httpx.post(f"{server.url}/v2/models/log/infer", json={"inputs": [given]}, trust_env=False)
        x = triton.InferInput("x", [1, 4], "FP32").set_data_from_numpy(
            np.float32([[0, -1, np.inf, 1]]), False
        )
        result = client.infer("log", [x], outputs=[triton.InferRequestedOutput("output", binary_data=False)])
    assert strictly(reply.text)["outputs"][0]["data"] == ["-Infinity", "NaN", "Infinity", 0]
    np.testing.assert_array_equal(result.as_numpy("output"), [[-np.inf, np.nan, np.inf, 0]])


def test_a_command_prints_them_as_text(capsys):
    print_json({"scores": [-np.inf, np.nan, 0.5]})
    assert strictly(capsys.readouterr().out) == {"scores": ["-Infinity", "NaN", 0.5]}
