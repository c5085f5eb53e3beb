"""The fitted codec through a real server. The model has random weights, centred so that its classes are close."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch

import cutline
from benchmarks.faults import FaultyLink
from cutline.server_process import ServerProcess
from dag.bundle.reader import Bundle
from shared import codecs
from shared.errors import NoPlan
from tests import zoo
from tests.clips import scene
from tests.cloud_server.live import answer, fields, infer, metric, refusal

LEVEL, TWO_TENSORS = 0.99, "block.conv2"
SAMPLES, UNSEEN = (
    torch.cat([zoo.image(seed) for seed in seeds]) for seeds in (range(200), range(1000, 1300))
)
X = UNSEEN[:1]


@pytest.fixture(scope="module")
@torch.no_grad()
def model():
    made = zoo.tiny_model()
    made.fc.bias -= made(SAMPLES).mean(0)
    return made.requires_grad_(False)


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    preprocess = {"size": 32, "mean": zoo.MEAN.flatten().tolist(), "std": zoo.STD.flatten().tolist()}
    folder = tmp_path_factory.mktemp("fitted") / "tiny"
    made = cutline.prepare(model, (X,), folder, labels=zoo.LABELS, preprocess=preprocess)
    cutline.calibrate(made, SAMPLES, cuts=["input", TWO_TENSORS, "cat"], device="cpu")
    return made


@pytest.fixture(scope="module")
def served(bundle):
    with ServerProcess(bundle.folder, "--device", "cpu") as process:
        yield process


@pytest.fixture
def spare(bundle, tmp_path, fresh_home):
    """A copy that a test may change."""
    return shutil.copytree(bundle.folder, tmp_path / "tiny")


def assert_close_and_lossy(result, expected):
    error = (torch.as_tensor(result.output) - expected).abs().max()
    assert result.codec.startswith("fitted") and not result.fallback and 1e-5 < error < 0.02


def fitted_fields(bundle, encoder=None):
    record = codecs.encode(X.numpy(), codecs.RATES[0].using(encoder or bundle.encoders("input")[0]))
    return fields(bundle, cut="input") | {"codec": "fitted1", "tensors": [record]}


@pytest.mark.parametrize("cut", ["input", TWO_TENSORS])
@pytest.mark.parametrize("own", [False, True], ids=["fetched", "hooks"])
def test_it_sends_any_size_and_batch_in_fewer_bytes(served, model, cut, own):
    options = {"model": model if own else None, "cut": cut, "fallback": False}
    with (
        cutline.connect(served.url, "tiny", codec="fitted", **options) as split,
        cutline.connect(served.url, "tiny", codec="float16", **options) as plain,
    ):
        for x in (X, UNSEEN[:5], zoo.image(7, 2, 45, 70)):
            assert_close_and_lossy(result := split.run(x), model(x))
            assert result.bytes_sent < 0.85 * plain.run(x).bytes_sent


@pytest.mark.parametrize(
    "change", [lambda x: x * 1e8, lambda x: x.index_fill(3, torch.tensor([5]), torch.nan)]
)
def test_a_wild_input_gets_the_exact_answer(served, model, change):
    with cutline.connect(served.url, "tiny", cut="input", codec="fitted", fallback=False) as split:
        zoo.assert_same((result := split.run(change(X))).output, model(change(X)))
    assert codecs.CODECS[result.codec].exact


def test_the_check_keeps_the_level_and_any_rate_may_be_chosen(served, model):
    options = {"cut": "input", "codec": "fitted", "min_agreement": LEVEL, "fallback": False}
    with cutline.connect(served.url, "tiny", **options) as split:
        results = [split.run(x[None]) for x in UNSEEN]
    assert (
        torch.cat([one.output for one in results]).argmax(1) == model(UNSEEN).argmax(1)
    ).double().mean() >= LEVEL
    assert np.mean([one.codec.startswith("fitted") and not one.redone for one in results]) > 0.5


def test_pictures_and_frames_are_decoded_here_and_sent_fitted(served):
    frames = [scene(7 * index) for index in range(6)]
    with (
        cutline.connect(served.url, "tiny", cut="input", codec="fitted") as split,
        cutline.connect(served.url, "tiny", cut="output") as exact,
    ):
        for frame, one in zip(
            [frames[0], *frames], [split.predict(frames[0]), *split.watch(frames)], strict=True
        ):
            assert_close_and_lossy(one.result, torch.as_tensor(exact.predict(frame).result.output))


def test_the_planner_weighs_it_by_its_measured_bytes_and_keeps_every_limit(cli, served, bundle):
    at = "--server", served.url, "--model", "tiny"
    cli("profile", *at, "--device", "cpu")
    asked = *at, "--bandwidth-mbps", 0.01, "--rtt-ms", 10, "--min-agreement", 0.9
    plan = json.loads(cli("plan", *asked, "--cut", "input", "--codec", "fitted", "--json").stdout)
    sizes = {trial.sent_bytes for trial in bundle.calibration().trials if trial.codec == plan["codec"]}
    assert plan["codec"].startswith("fitted") and plan["predicted_ms"]["encode"] > 0
    assert plan["redo"] or plan["bytes_sent"] in sizes
    benched = cli(
        "bench", *at, "--codec", "fitted", "--cuts", "input", "--link", "lan", "--repeats", 2, "--json"
    )
    assert {row["codec"] for row in json.loads(benched.stdout)["rows"] if row["cut"] != "output"} == {
        "fitted1"
    }
    with pytest.raises(NoPlan, match="keep_input"):
        cutline.connect(served.url, "tiny", cut="input", codec="fitted", keep_input=True)


def test_without_a_fit_the_error_says_what_to_calibrate(served, server):
    with pytest.raises(NoPlan, match=r"at the cut 'stem'.* --cuts input,block.conv2,cat,stem$"):
        cutline.connect(served.url, "tiny", cut="stem", codec="fitted")
    with pytest.raises(NoPlan, match="needs a calibration"):
        cutline.connect(server.url, "tiny", codec="fitted")


def test_requests_are_batched_and_a_bad_one_fails_alone(served, bundle, model):
    good = fitted_fields(bundle)
    (record,) = good["tensors"]
    cut_short, huge = record | {"data": record["data"][:-1]}, record | {"shape": [1, 3, 2**14, 2**14]}
    with httpx.Client(base_url=served.url, trust_env=False) as http, ThreadPoolExecutor(8) as pool:
        bodies = [
            good,
            good | {"tensors": [cut_short]},
            good | {"tensors": [huge]},
            good | {"cut": "stem"},
        ] * 8
        replies = list(pool.map(lambda body: infer(http, body), bodies))
        assert metric(http, "cutline_batch_size_count")
    assert all(torch.allclose(answer(reply), model(X), atol=0.02) for reply in replies[::4])
    assert list(map(refusal, replies[1:4])) == [(400, "bad_message"), (413, "too_large"), (422, "bad_input")]


def test_a_device_keeps_only_the_encoder_that_it_uses_and_starts_from_it_offline(
    served, bundle, model, fresh_home
):
    fits = bundle.calibration().fits
    digests = {digest for fit in bundle.calibration().every_fit for digest in (fit.encoder, fit.decoder)}
    options, wanted = {"cut": "input", "codec": "fitted"}, fits["input"][0].encoder
    with FaultyLink(served.port) as link:
        cutline.connect(link.url, "tiny", **options).close()
        assert digests & {path.name for path in fresh_home.glob("cache/files/*")} == {wanted}
        (fresh_home / "cache" / "files" / wanted).write_bytes(b"damaged")
        link.canned = b"HTTP/1.1 502 Bad Gateway\r\ncontent-length: 0\r\n\r\n"
        with cutline.connect(link.url, "tiny", **options) as split:
            zoo.assert_same(split(X), model(X))
            link.canned = None
            zoo.eventually(lambda: not split.run(X).fallback)
            assert_close_and_lossy(split.run(X), model(X))


_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy as np, cutline
with cutline.connect(sys.argv[1], "tiny", cut=sys.argv[2], codec="fitted", fallback=False) as split:
    result = split.run(np.load(sys.argv[3]))
print(result.codec, result.bytes_sent, *result.output[0])
"""


def test_a_device_without_torch_uses_it(served, model, tmp_path):
    np.save(tmp_path / "x.npy", X)
    command = [sys.executable, "-c", _WITHOUT_TORCH, served.url, TWO_TENSORS, tmp_path / "x.npy"]
    codec, sent_bytes, *scores = subprocess.run(
        command, capture_output=True, text=True, check=True
    ).stdout.split()
    assert codec == "fitted1" and int(sent_bytes) < 16_000
    assert list(map(float, scores)) == pytest.approx(model(X)[0].tolist(), abs=0.02)


def test_after_a_new_calibration_no_message_is_misread_and_every_call_is_answered(
    spare, bundle, model, monkeypatch
):
    monkeypatch.setattr("edge_client.client.REPORT_EVERY_S", 0.2)
    options = {"cut": "input", "codec": "fitted"}
    with (
        ServerProcess(spare) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
        cutline.connect(server.url, "tiny", fallback=False, **options) as follower,
        cutline.connect(server.url, "tiny", model, fallback=False, **options) as stayer,
        cutline.connect(server.url, "tiny", model, **options) as finisher,
    ):
        cutline.calibrate(spare, UNSEEN[:60], cuts="input", device="cpu")
        http.get("/models/tiny")
        assert refusal(infer(http, fitted_fields(bundle))) == (409, "other_calibration")
        for _ in range(3):
            zoo.assert_same(stayer(X), model(X))
        zoo.eventually(lambda: "another calibration" in (finisher.run(X).fallback or ""))
        zoo.eventually(lambda: not torch.allclose(follower(X), model(X), atol=1e-5))
        assert_close_and_lossy(follower.run(X), model(X))


def test_a_server_does_without_a_damaged_fit_until_it_is_mended(spare, bundle, model):
    path = spare / "fits" / Bundle(spare).calibration().fits["input"][0].decoder
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + b"?")
    with ServerProcess(spare) as server:
        assert any(f"{path} is missing or damaged" in line for line in server.log)
        with cutline.connect(server.url, "tiny", cut="input", codec="jpeg98", min_agreement=0.9) as split:
            assert split.run(X).codec == "jpeg98"
        with pytest.raises(NoPlan, match="needs a calibration"):
            cutline.connect(server.url, "tiny", codec="fitted")
        path.write_bytes(whole)
        with cutline.connect(server.url, "tiny", cut="input", codec="fitted") as split:
            assert_close_and_lossy(split.run(X), model(X))
