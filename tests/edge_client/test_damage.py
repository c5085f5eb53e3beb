"""Bytes that change on the link or on a disk never change an answer."""

import os

import httpx
import msgpack
import pytest
from xxhash import xxh3_64_hexdigest

import cutline
from benchmarks import damage
from benchmarks.faults import FaultyLink
from benchmarks.fuzz import infer_fields
from cutline.server_process import ServerProcess
from tests.cloud_server.live import refusal

EXPECTED = damage.words(0)(damage.IDS)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    return [cutline.prepare(damage.words(seed), (damage.IDS,), folder / f"words{seed}") for seed in (0, 1)]


@pytest.fixture(scope="module")
def guarded(bundles):
    with ServerProcess(bundles[0].folder, env=os.environ | {"CUTLINE_TOKEN": damage.TOKEN}) as server:
        yield server


@pytest.mark.parametrize("fallback", [True, False])
@pytest.mark.parametrize(
    ("mode", "near", "in_body"),
    [
        ("flip_request", b"\xa4data", True),
        ("flip_request", b"fingerprint", True),
        ("flip_reply", b"\xa4data", True),
        ("flip_request", b"Bearer ", False),
        ("flip_request", b"POST /models/", False),
    ],
)
def test_a_flipped_bit_costs_neither_the_answer_nor_its_value(guarded, mode, near, in_body, fallback):
    options = {"cut": "1", "codec": "raw", "token": damage.TOKEN, "device": "cpu", "fallback": fallback}
    with FaultyLink(guarded.port) as link, cutline.connect(link.url, "words0", **options) as split:
        link.flip_at = lambda data: (
            8 * (data.index(near) + len(near) + 7 * in_body if near in data else len(data))
        )
        link.mode = mode
        found = damage.outcome(split, EXPECTED)
    assert (link.mode, found) == ("pass", "right, on the device" if fallback and in_body else "right")


def test_the_checksum_is_xxh3_and_is_required(guarded, bundles):
    body = msgpack.packb(infer_fields(bundles[0], "input", "raw", [damage.IDS]))
    with httpx.Client(headers={"authorization": f"Bearer {damage.TOKEN}"}, trust_env=False) as http:
        without, right, wrong = (
            http.post(f"{guarded.url}/models/words0/infer", content=body, headers=headers)
            for headers in ({}, {"cutline-xxh3": xxh3_64_hexdigest(body)}, {"cutline-xxh3": "1"})
        )
    assert (right.status_code, right.headers["cutline-xxh3"]) == (200, xxh3_64_hexdigest(right.content))
    assert refusal(without) == refusal(wrong) == (400, "damaged")


@pytest.mark.parametrize("how", damage.SPOILERS)
def test_a_bundle_and_a_cache_that_are_spoilt_under_load_change_no_answer(bundles, how, tmp_path, fresh_home):
    outcomes = damage.spoil_under_load(bundles[0].folder, bundles[1].folder, how, tmp_path)
    assert outcomes["right"] >= 2 and outcomes["right, on the device"] >= 1
    assert not {name for name in outcomes if not name.startswith("right") and not name.endswith("at connect")}
