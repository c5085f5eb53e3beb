import tracemalloc

import msgpack
import pytest
import torch
import zstandard

from benchmarks import fuzz
from shared import codecs, wire
from shared.errors import BadMessage, TooLarge
from tests import zoo
from tests.cloud_server.live import answer, assert_answers, fields, infer, refusal, running, send_by_hand


def nested(depth):
    return [nested(depth - 1)] if depth else []


BAD_REQUESTS = {
    "version": ({"cutline": 3}, 503, "wire_mismatch"),
    "fingerprint": ({"fingerprint": "other"}, 409, "weights_mismatch"),
    "cut": ({"cut": "blok"}, 422, "unknown_cut"),
    "local cut": ({"cut": "output"}, 422, "unknown_cut"),
    "endless cut": ({"cut": "block+" * 10_000 + "block"}, 400, "bad_message"),
    "codec": ({"codec": "gzip"}, 422, "bad_option"),
    "no tensors": ({"tensors": []}, 422, "bad_input"),
    "too many tensors": ({"tensors": [{"value": 1}] * 5000}, 400, "bad_message"),
    "input shape": ({"shapes": [[1, 4, 32, 32]]}, 422, "bad_input"),
    "huge shapes": ({"shapes": [[2**30, 3, 32, 32]]}, 413, "too_large"),
    "nesting": ({"trace": nested(100)}, 413, "too_large"),
    "items": ({"trace": [[0] * 8000] * 30}, 413, "too_large"),
    "extension": ({"trace": [msgpack.ExtType(1, b"")]}, 400, "bad_message"),
    "timeout": ({"timeout_ms": float("nan")}, 400, "bad_message"),
}
BAD_RECORDS = {
    "dtype": ({"dtype": "float64"}, 422, "bad_input"),
    "unknown dtype": ({"dtype": "object"}, 400, "bad_message"),
    "shape": ({"shape": [1, 16, 8, 8]}, 422, "bad_input"),
    "negative shape": ({"shape": [-1]}, 400, "bad_message"),
    "lying shape": ({"shape": [2**30, 16, 16, 16]}, 413, "too_large"),
    "short data": ({"data": [b"abc"]}, 400, "bad_message"),
    "bomb": ({"codec": "zstd", "data": [zstandard.compress(bytes(2**24))] * 5}, 400, "bad_message"),
    "value": ({"value": "text"}, 400, "bad_message"),
    "sparse": ({"sparse": ["torch.sparse_coo", None]}, 422, "bad_input"),
}


@pytest.mark.parametrize("case", [*BAD_REQUESTS, *BAD_RECORDS])
def test_a_bad_request_gets_its_code_and_the_server_goes_on(http, tiny, case):
    changes, *expected = (BAD_REQUESTS | BAD_RECORDS)[case]
    bad = fields(tiny)
    (bad if case in BAD_REQUESTS else bad["tensors"][0]).update(changes)
    assert refusal(infer(http, bad)) == tuple(expected)
    assert_answers(infer(http, fields(tiny)))


def test_truncated_and_foreign_bodies(http, tiny):
    for body in (b"", msgpack.packb(fields(tiny))[:-9], b'{"cut": "block"}', b"\x90", b"\xdc\xff\xff" * 1000):
        assert refusal(http.post("/models/tiny/infer", content=body)) == (400, "bad_message")


def test_unknown_names_get_the_nearest(http, tiny):
    response = infer(http, fields(tiny), "tinny")
    assert refusal(response) == (404, "unknown_model")
    assert "'tiny'" in response.json()["message"]
    assert "'block'" in infer(http, fields(tiny) | {"cut": "blok"}).json()["message"]
    assert refusal(http.get("/nothing")) == (404, "not_found")
    assert refusal(http.delete("/models")) == (405, "method_not_allowed")


def test_only_listed_files_are_served(live, tiny):
    assert live.http.get("/models/tiny/files/dag").content == (tiny.folder / "dag").read_bytes()
    for path in ("tiny/files/..%2Ftiny%2Fdag", "tiny/files/layers", "gated/files/model.pkl"):
        assert refusal(live.http.get(f"/models/{path}")) == (404, "not_found")


def test_a_body_over_the_limit_is_refused_before_it_is_sent(server):
    with send_by_hand(server.port, b"", length=10**12) as link:
        assert link.recv(12) == b"HTTP/1.1 413"


def test_a_body_of_no_declared_length_is_cut_off_at_the_limit(http):
    response = http.put("/models/tiny/profiles/pi", content=(b" " * 2**20 for _ in range(9)))
    assert refusal(response) == (413, "too_large")


def test_refusals_allocate_nothing():
    record = {
        "dtype": "float32",
        "shape": [1024],
        "codec": "zstd",
        "data": [zstandard.compress(bytes(2**26))],
    }
    tracemalloc.start()
    try:
        with pytest.raises(BadMessage):
            codecs.decode([record])
        with pytest.raises(TooLarge):
            codecs.decode([record | {"shape": [2**30]}])
        with pytest.raises(TooLarge):  # its indices would take 8 bytes per element and axis
            codecs.decode([record | {"shape": [2**24, *[1] * 15], "sparse": ["torch.sparse_coo", None]}])
        with pytest.raises(BadMessage):
            wire.unpack(wire.Request, b"\xdc\xff\xff" * 1000)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_the_defaults_admit_a_64_mb_tensor(live, odd):
    model, bundle = odd["centred"]
    large = torch.rand(4, 2**22)
    response = infer(live.http, fuzz.infer_fields(bundle, "input", "raw", [large]), "centred")
    assert torch.allclose(answer(response), model(large))


def test_mutated_requests_give_no_500(live, tiny, odd):
    profile = live.http.get("/models/spare").json()["profile"]
    seeds = fuzz.captured_seeds(tiny, profile) + fuzz.replay_seeds(*odd["gated"][::-1]) * 2
    codes, faults = fuzz.fuzz(live.http, seeds, 500)
    assert faults == []
    assert {"ok", "bad_message", "bad_input", "too_large"} <= codes.keys()
    assert_answers(infer(live.http, fields(tiny)))
    zoo.eventually(lambda: live.state.scheduler.bytes.total == live.state.scheduler.places.total == 0)


def test_a_sparse_tensor_that_the_walker_cannot_take_is_the_requests_fault(tiny):
    request = fields(tiny)
    request["tensors"][0]["sparse"] = ["torch.sparse_coo", None]
    with running(tiny.folder, device="cpu", engine="walker") as live:
        assert refusal(infer(live.http, request)) == (422, "layer_failed")
