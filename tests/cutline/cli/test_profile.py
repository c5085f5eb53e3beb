"""The loading times that `cutline profile` reports."""

import csv
import json

import httpx
import pytest

import cutline
from dag.engines.backend import open_backend


@pytest.mark.parametrize(("engine", "loads_each_layer"), [("onnx", False), ("walker", True)])
def test_a_layer_has_a_load_time_only_if_it_is_loaded_alone(cli, tiny, tmp_path, engine, loads_each_layer):
    command = "profile", tiny.folder, "--engine", engine, "--device", "cpu", "--repeats", "1"
    table = tmp_path / "costs.csv"
    printed = cli(*command, "--csv", table).stdout
    assert ("load ms" in printed) == loads_each_layer and "Loading an engine took" in printed
    _, *rows = csv.DictReader(table.read_text().splitlines())
    assert {row["load_ms"] != "unmeasured" for row in rows} == {loads_each_layer}
    assert (
        cli("plan", "--dag", tiny.folder / "dag", "--device-costs", table, "--server-costs", table).returncode
        == 0
    )
    profile = json.loads(cli(*command, "--json").stdout)
    assert {layer["load_ms"] > 0 for layer in profile["layers"]} == {loads_each_layer}
    assert profile["making_ms"] > 0


def test_openvino_times_the_making_of_its_engines_too(tiny):
    pytest.importorskip("dag.engines.openvino.session")
    backend = open_backend(tiny, "openvino")
    backend.part(tiny.inputs, tiny.graph.outputs, "bfloat16")
    assert backend.making_ms > 0 and not backend.load_ms


def test_a_device_allows_for_the_time_that_its_server_took_to_make_an_engine(server):
    making_ms = httpx.get(f"{server.url}/models/tiny", trust_env=False).json()["profile"]["making_ms"]
    with cutline.connect(server.url, "tiny", cut="input") as split:
        assert split._session.load_s == making_ms / 1000 > 0
