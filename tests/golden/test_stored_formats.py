"""What earlier releases stored must still work. Never regenerate these files: add a folder.

Every model has random weights. In `v1`, it is `zoo.Tiny`, and `scores.json` is its answer to the bundle's example.
`v2` is from 6253c8b, and `answers.json` has each model's output for `photo.png`. `pets` gives logits, `finder` is a detector
of DETR's kind, `tags` is a multi-label Hugging Face model, `shares` ends in a softmax and `odds` in a sigmoid. `device` and
`server` are the two ends' CUTLINE_HOME. The notes in `device/servers` are named by model, not by address.
`v3` is from 536cd79, and is laid out like `v2`. `birds` takes `v2`'s photo, and `words` the `ids` in `answers.json`.
"""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import msgpack
import numpy as np
import pytest
import torch

import cutline
from cutline.server_process import ServerProcess
from dag.bundle.reader import Bundle
from dag.engines.backend import open_backend
from dag.pytorch.tensors import to_tensors
from dag.tables.costs import read_costs
from shared import codecs, wire
from shared.tokens import read_tokens
from tests import zoo

V1 = Path(__file__).parent / "v1"
SCORES = json.loads((V1 / "scores.json").read_text())
V2 = Path(__file__).parent / "v2"
PHOTO, ANSWERS = V2 / "photo.png", json.loads((V2 / "answers.json").read_text())
V3 = Path(__file__).parent / "v3"
ANSWERS |= json.loads((V3 / "answers.json").read_text())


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


def stored_request(codec):
    """With today's wire version. The records in it have not changed."""
    return (
        (V1 / f"request-{codec}.msgpack")
        .read_bytes()
        .replace(b"cutline\1", b"cutline%c" % wire.WIRE_VERSION, 1)
    )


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
def test_each_codecs_bytes_are_answered(url, codec, error):
    body = stored_request(codec)
    headers = {wire.CHECKSUM: wire.checksum(body)}
    reply = msgpack.unpackb(httpx.post(f"{url}/models/tiny/infer", content=body, headers=headers).content)
    (record,) = reply["tensors"]
    assert (reply["cutline"], record["dtype"], record["shape"], record["codec"]) == (
        wire.WIRE_VERSION,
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
    assert wire.pack(request) == stored_request("raw")
    torch.testing.assert_close(torch.from_numpy(x), zoo.image())


def test_a_profile_and_a_calibration_still_plan(url):
    query = {"model": "tiny", "link": "3g", "cut": "block", "min_agreement": 0.9}
    profile = json.loads((V1 / "profile.json").read_text())
    plan = httpx.post(f"{url}/partition/best", params=query, json=profile).json()
    assert plan["edge"] == "golden" and plan["codec"].startswith("q")
    costs = read_costs(V1 / "tiny" / "dag", None, V1 / "profile.csv", V1 / "profile.csv")
    assert costs.device.layer_ms == pytest.approx(
        {layer["name"]: layer["time_ms"] for layer in profile["layers"]}, abs=1e-4
    )


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    home = shutil.copytree(V2 / "server", tmp_path_factory.mktemp("server") / "home")
    shutil.copytree(V3 / "server", home, dirs_exist_ok=True)
    folders = [manifest.parent for stored in (V2, V3) for manifest in stored.glob("*/manifest.json")]
    with (
        ServerProcess(*folders, env={**os.environ, "CUTLINE_HOME": str(home)}) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        yield client


@pytest.fixture
def cached_url(fresh_home):
    """The address of a server that is away, with the stored device's memory of it."""
    for stored in (V2, V3):
        shutil.copytree(stored / "device", fresh_home, dirs_exist_ok=True)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        for note in list(fresh_home.glob("servers/*.json")):
            note.rename(note.with_stem(hashlib.sha256(f"{url} {note.stem}".encode()).hexdigest()[:32]))
        yield url


def logits_of(output):
    return (output["logits"] if isinstance(output, dict) else output)[0]


@pytest.mark.parametrize("name", ["pets", "finder", "tags", "shares", "odds"])
def test_a_bundle_keeps_its_fingerprint_its_preprocessing_and_its_answer(http, fresh_home, name):
    with cutline.connect(str(http.base_url), name, cut="input", fallback=False) as split:
        result = split.run(split.preprocess(PHOTO))
    assert result.version == json.loads((V2 / name / "manifest.json").read_text())["fingerprint"]
    np.testing.assert_allclose(logits_of(result.output), ANSWERS[name], atol=1e-5)


def test_a_detector_keeps_its_aspect_and_its_boxes(http):
    assert Bundle(V2 / "finder").manifest.preprocess.resized(36, 48) == (24, 32)
    boxes = http.post("/models/finder/predict", content=PHOTO.read_bytes()).json()["boxes"]
    for box, stored in zip(boxes, ANSWERS["finder boxes"], strict=True):
        assert box["label"] == stored["label"]
        assert [box["score"], *box["box"]] == pytest.approx([stored["score"], *stored["box"]], abs=0.02)


@pytest.mark.parametrize(("name", "metric"), [("pets", "top1"), ("finder", "boxes")])
def test_a_registered_profile_and_a_calibration_plan_a_draft(http, name, metric):
    calibration = http.get(f"/models/{name}").json()["calibration"]
    stored = json.loads((V2 / name / "calibration.json").read_text())
    assert (Bundle(V2 / name).calibration().metric, calibration["samples"]) == (metric, 120)
    assert calibration["ranges"] == {name: [*ends, [], []] for name, ends in stored["int8"]["ranges"].items()}
    trials = calibration["trials"]
    assert sorted(t["sent_bytes"] for t in trials) == sorted(
        t["sent_bytes"] for t in stored["trials"] + stored["precision_trials"]
    )
    query = {"model": name, "edge": "golden", "link": "3g", "cut": "input", "min_agreement": 0.9}
    assert http.get("/partition/best", params=query).json()["codec"].startswith("jpeg")


@pytest.mark.parametrize("name", ["pets", "finder"])
def test_a_device_starts_from_its_cache_without_the_server(cached_url, name):
    with cutline.connect(cached_url, name, edge="golden", min_agreement=0.9) as split:
        result = split.run(split.preprocess(PHOTO))
    assert result.ran_locally
    np.testing.assert_allclose(logits_of(result.output), ANSWERS[name], atol=0.02)  # it may draft in int8


def stored_top(name):
    values = np.array(ANSWERS[name])
    functions = {"pets": np.exp(values) / np.exp(values).sum(), "tags": 1 / (1 + np.exp(-values))}
    scores, labels = (
        functions.get(name, values),
        ["0", "1", "2"] if name == "shares" else ["cat", "dog", "猫", "fox"],
    )
    return [
        {"index": index, "label": labels[index], "score": pytest.approx(scores[index], abs=1e-5)}
        for index in np.argsort(-scores)
    ]


@pytest.mark.parametrize("name", ["pets", "tags", "shares", "odds"])
def test_a_stored_bundle_is_scored_as_its_model_means(http, cli, fresh_home, name):
    assert http.post(f"/models/{name}/predict", content=PHOTO.read_bytes()).json()["top"] == stored_top(name)
    printed = cli("infer", PHOTO, "--server", http.base_url, "--model", name, "--cut", "input", "--json")
    assert json.loads(printed.stdout)["top"] == stored_top(name)


def test_a_device_without_torch_reads_the_answer_from_its_stored_cache(cached_url):
    code = "import sys; sys.modules['torch'] = None; from cutline.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        code,
        "infer",
        PHOTO,
        "--server",
        cached_url,
        "--model",
        "pets",
        "--json",
    ]
    assert json.loads(subprocess.check_output(command))["top"] == stored_top("pets")


@pytest.mark.parametrize(
    ("name", "change", "labels"),
    [
        ("tags", lambda m: m.update(labels=None), ["cat", "dog", "猫"]),
        (
            "tags",
            lambda m: m["outline"]["config"].update(id2label={1: "cat", 2: "dog", 3: "猫"}),
            ["0", "cat", "dog"],
        ),
        ("finder", lambda m: m.update(labels=["cat", "dog"]), None),
    ],
)
def test_stored_labels_are_put_right_or_left_out(tmp_path, name, change, labels):
    path = shutil.copytree(V2 / name, tmp_path / name) / "manifest.json"
    change(manifest := json.loads(path.read_bytes()))
    path.write_text(json.dumps(manifest))
    assert Bundle(path.parent).manifest.labels == labels


@pytest.mark.parametrize("dropped", [None, "relu"])
def test_a_graph_from_before_the_list_of_trusted_operators_is_held_to_it(monkeypatch, dropped):
    from dag.engines.onnxruntime.operators import TRUSTED

    monkeypatch.setattr("dag.engines.onnxruntime.operators.TRUSTED", TRUSTED - {(dropped, "float")})
    bundle = Bundle(V1 / "tiny")
    assert open_backend(bundle).name == ("walker" if dropped else "onnx")
    told = json.loads(bundle.served_manifest)["no_onnx"]  # a device may have no torch to find out with
    assert "operator relu" in told if dropped else told is None


def answer_of(split, name):
    given = split.preprocess(PHOTO) if name == "birds" else torch.tensor(ANSWERS["ids"])
    result = split.run(given)
    assert result.version == json.loads((V3 / name / "manifest.json").read_text())["fingerprint"]
    np.testing.assert_allclose(result.output[0], ANSWERS[name], atol=1e-5)
    return result


@pytest.mark.parametrize("name", ["birds", "words"])
def test_a_third_generation_bundle_answers_as_it_did_at_every_cut(http, fresh_home, name):
    for cut in Bundle(V3 / name).cuts:
        with cutline.connect(str(http.base_url), name, cut=cut, codec="raw", fallback=False) as split:
            assert answer_of(split, name).cut == cut


@pytest.mark.parametrize("name", ["birds", "words"])
def test_a_third_generation_cache_starts_a_device_without_the_server(cached_url, name):
    with cutline.connect(cached_url, name, edge="golden") as split:
        assert answer_of(split, name).ran_locally


def test_a_third_generation_calibration_and_profiles_are_read_whole(http):
    stored = json.loads((V3 / "birds" / "calibration.json").read_text())
    assert http.get("/models/birds").json()["calibration"].items() >= stored.items()
    (registered,) = V3.glob("server/registered/birds/*/*.json")
    assert (
        http.get("/models/birds/profiles/golden").json().items() >= json.loads(registered.read_text()).items()
    )
    query = {"model": "birds", "edge": "golden", "link": "3g", "cut": "input", "min_agreement": 0.8}
    assert http.get("/partition/best", params=query).json()["codec"].startswith("jpeg")
    assert Bundle(V3 / "birds").manifest.labels == ["wren", "jay", "鷹", "owl"]
    costs = read_costs(V3 / "birds" / "dag", None, V3 / "profile.csv", V3 / "profile.csv")
    assert list(costs.device.layer_ms) == Bundle(V3 / "birds").graph.layers
    assert costs.calibration.samples == 120


def test_stored_tokens_keep_their_names_their_hashes_and_their_models():
    stored = json.loads((V3 / "tokens.json").read_text())["devices"]
    assert [one.model_dump() for one in read_tokens(V3 / "tokens.json").devices] == stored
    assert [(one["name"], one["models"]) for one in stored] == [("porch", None), ("shed", ["birds"])]
