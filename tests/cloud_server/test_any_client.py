import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from PIL import Image
from torch import nn
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import cutline
from tests import zoo
from tests.cloud_server.live import metric, running


def photo(size=(50, 40), kind="JPEG"):
    Image.effect_mandelbrot(size, (-2, -1, 1, 1), 20).convert("RGB").save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_predict_gives_what_infer_gives(http, server, cli, tmp_path):
    (tmp_path / "cat.jpg").write_bytes(photo())
    command = "infer", tmp_path / "cat.jpg", "--server", server.url, "--model", "tiny", "--cut", "input"
    expected = json.loads(cli(*command, "--json", "--top", 3).stdout)
    as_curl = {"content-type": "application/x-www-form-urlencoded"}
    found = http.post("/models/tiny/predict?top=3", content=photo(), headers=as_curl).json()
    assert found.keys() == expected.keys() - {"file", "source"}
    assert (found["top"], found["version"]) == (expected["top"], expected["version"])


def _bomb():
    Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "body", "cause"),
    [
        ("tiny", {"content": b"hello"}, "not a readable photo"),
        ("tiny", {"content": photo(kind="EPS")}, "not a readable photo"),
        ("tiny", {"content": photo()[:-200]}, "runcated"),
        ("tiny", {"content": _bomb()}, "more than 64 megapixels"),
        ("tiny", {}, "--data-binary"),
        ("tiny", {"files": {"file": photo()}}, "--data-binary"),
        ("words", {"content": photo()}, "no preprocessing"),
    ],
    ids=range(7),
)
def test_a_bad_photo_is_refused_with_its_cause(live, name, body, cause):
    response = live.http.post(f"/models/{name}/predict", **body)
    assert response.status_code == 422 and cause in response.json()["message"]
    assert live.state.scheduler.bytes.total == 0


def tensor(x, **changes):
    return {"name": "x", "shape": list(x.shape), "datatype": "FP32", "data": x.tolist()} | changes


def test_both_share_the_queue_the_batches_and_the_metrics(live):
    http, scheduler = live.http, live.state.scheduler
    before = metric(http, "cutline_requests_total", model="tiny"), metric(http, "cutline_batch_size_count")
    bodies = [("/models/tiny/predict", {"content": photo()})]
    bodies += [("/v2/models/tiny/infer", {"json": {"inputs": [tensor(zoo.image())]}})]
    with ThreadPoolExecutor(6) as pool:
        with live.held():
            futures = [pool.submit(http.post, path, **body) for path, body in bodies * 3]
            zoo.eventually(lambda: scheduler.waiting == 6)
            assert [http.post(path, **body).status_code for path, body in bodies] == [429, 429]
        assert [future.result().status_code for future in futures] == [200] * 6
    zoo.eventually(lambda: metric(http, "cutline_requests_total", model="tiny") == before[0] + 7)
    assert metric(http, "cutline_batch_size_count") < before[1] + 7


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(50, 8), nn.Linear(8, 2)

    def forward(self, input_ids, attention_mask):
        logits = self.out((self.embed(input_ids) * attention_mask[..., None]).sum(1))
        return {"logits": logits, "positive": logits[:, 1] > 0, "ids": input_ids}


@pytest.fixture(scope="module")
def served(tiny, odd, tmp_path_factory):
    model, ids = Sentiment().eval(), torch.randint(50, (2, 5))
    inputs = {"input_ids": ids, "attention_mask": ids > 10}
    text = cutline.prepare(model, (), tmp_path_factory.mktemp("text") / "text", inputs)
    with (
        running(tiny, text, odd["gated"][1], token="secret", trust_code=True, device="cpu") as live,
        triton.InferenceServerClient(f"127.0.0.1:{live.port}") as client,
    ):
        yield client, model


TOKEN = {"Authorization": "Bearer secret"}


def ask(client, name, inputs, binary, outputs=None, **options):
    given = [
        triton.InferInput(key, list(x.shape), np_to_triton_dtype(x.numpy().dtype)).set_data_from_numpy(
            x.numpy(), binary
        )
        for key, x in inputs.items()
    ]
    wanted = outputs and [triton.InferRequestedOutput(one, binary) for one in outputs]
    return client.infer(name, given, outputs=wanted, headers=dict(TOKEN), **options)


def test_tritons_client_reads_the_metadata(served, tiny):
    client, _ = served
    assert (
        client.is_server_live() and client.is_server_ready() and client.is_model_ready("tiny", headers=TOKEN)
    )
    assert not client.is_model_ready("other", headers=TOKEN)
    assert "binary_tensor_data" in client.get_server_metadata(headers=TOKEN)["extensions"]
    assert client.get_model_metadata("tiny", tiny.fingerprint, headers=TOKEN)["versions"] == [
        tiny.fingerprint
    ]
    text = client.get_model_metadata("text", headers=TOKEN)
    assert [tuple(one.values()) for one in text["inputs"] + text["outputs"]] == [
        ("input_ids", "INT64", [-1, -1]),
        ("attention_mask", "BOOL", [-1, -1]),
        ("logits", "FP32", [-1, 2]),
        ("positive", "BOOL", [-1]),
        ("ids", "INT64", [-1, -1]),
    ]
    assert client.get_model_metadata("gated", headers=TOKEN)["outputs"][0]["name"] == "map"
    with pytest.raises(InferenceServerException, match="needs a token"):
        client.get_model_metadata("tiny")


@pytest.mark.parametrize("binary", [True, False])
@torch.no_grad()
def test_tritons_client_gets_the_models_answers(served, odd, tiny, binary):
    (client, text), x, ids = served, zoo.image(3, batch=2), torch.randint(50, (3, 7))
    words = {"attention_mask": ids > 20, "input_ids": ids}
    cases = [
        ("tiny", {"x": x}, {"output": zoo.tiny_model()(x)}),
        ("text", words, text(**words)),
        ("gated", {"x": x}, odd["gated"][0](x)),
    ]
    for name, inputs, expected in cases:
        for outputs in (None, list(expected)[::-1]):
            result = ask(client, name, inputs, binary, outputs, request_id="7")
            assert result.get_response()["id"] == "7"
            for key, value in expected.items():
                zoo.assert_same(torch.tensor(result.as_numpy(key)), value)
    only = ask(client, "text", words, binary, ["logits"]).get_response()["outputs"]
    assert [one["name"] for one in only] == ["logits"]
    with pytest.raises(InferenceServerException, match="Did you mean 'logits'"):
        ask(client, "text", words, binary, ["logit"])
    with pytest.raises(InferenceServerException, match="uncompressed"):
        ask(client, "text", words, binary, request_compression_algorithm="gzip")


_X = np.zeros((1, 3, 32, 32), np.float32)
_IDS = {"name": "tokens", "shape": [1, 2], "datatype": "INT64"}


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("tiny", tensor(_X[:, :2]), "has shape (1, 2, 32, 32)"),
        ("tiny", tensor(_X, name="image"), "takes the inputs ['x']"),
        ("tiny", tensor(_X, datatype="FP64"), "the model takes float32"),
        ("tiny", tensor(_X, datatype="BYTES"), "datatype 'BYTES'"),
        ("tiny", tensor(_X, data=[0]), "needs 3,072 values"),
        ("tiny", tensor(_X, data=None), "neither data"),
        ("tiny", tensor(_X, parameters={"binary_data_size": 12288}), "0 are left"),
        ("tiny", tensor(_X, parameters={"shared_memory_region": "a"}), "not supported"),
        ("words", _IDS | {"data": [1, 2.5]}, "cannot hold"),
        ("words", _IDS | {"data": [1, 2**63]}, "cannot hold"),
        ("words", _IDS | {"data": [1, "2"]}, "cannot hold"),
        ("words", _IDS | {"data": [1, 10]}, "failed"),
    ],
    ids=range(12),
)
def test_bad_tensors_are_refused_with_their_cause(live, name, given, cause):
    response = live.http.post(f"/v2/models/{name}/infer", json={"inputs": [given]})
    assert response.status_code == 422 and cause in response.json()["error"]
