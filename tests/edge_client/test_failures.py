"""A device that can finish answers in bounded time, whatever the link, a proxy or the disk does."""

import base64
import gc
import resource
import shutil
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import msgpack
import pytest
import torch

import cutline
from tests import zoo
from tests.edge_client.links import canned, larger_than
from tests.zoo import assert_same, eventually

MODEL = zoo.tiny_model().requires_grad_(False)
X = zoo.image(5)
FIXED = {"cut": "block", "codec": "raw"}


def answered(split, x=X):
    result = split.run(x)
    assert_same(result.output, MODEL(x))
    return result


def promised_ms(link):
    """The deadline that each request for inference told the server."""
    tails = [sent.rpartition(b"\xaatimeout_ms") for _, sent in link.requests]
    return [msgpack.unpackb(tail[:9]) for _, found, tail in tails if found]


def register_profile(server, edge, layer_ms):
    """A device that is this slow in each layer. It then downloads no layers to measure itself."""
    profile = httpx.get(f"{server.url}/models/tiny", trust_env=False).json()["profile"]
    layers = [layer | {"time_ms": layer_ms} for layer in profile["layers"]]
    profile |= {"engine": "onnx", "device": "cpu", "threads": 1, "layers": layers}
    httpx.put(f"{server.url}/models/tiny/profiles/{edge}", json=profile, trust_env=False).raise_for_status()


@contextmanager
def disk_full(after_bytes=0):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (after_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_timeout_does_not_lengthen_the_next_deadline(link):
    with cutline.connect(link.url, "tiny", **FIXED) as split:
        answered(split)
        link.mode, link.only = "black_hole", larger_than(12_000)
        waits = [
            eventually(lambda: (r := answered(split)).bytes_sent and r).timings["total"] for _ in range(3)
        ]
    assert waits[2] < 3 * waits[0]


def test_nor_does_it_without_fallback(link, monkeypatch):
    from edge_client.network.deadlines import NO_FALLBACK

    monkeypatch.setattr("edge_client.exchange.NO_FALLBACK", NO_FALLBACK._replace(slack_s=0.4))
    with cutline.connect(link.url, "tiny", fallback=False, **FIXED) as split:
        answered(split)
        split._client.controller.catch_up()
        link.mode = "black_hole"
        link.requests.clear()
        for _ in range(3):
            with pytest.raises(cutline.CutlineError, match="in time"):
                split(X)
    assert len(set(promised_ms(link))) == 1


def test_many_threads_wait_no_longer_for_a_silent_link_than_one(link):
    def slowest_ms(threads):
        link.mode = "pass"
        with cutline.connect(link.url, "tiny", **FIXED) as split, ThreadPoolExecutor(threads) as pool:
            link.mode = "black_hole"
            return max(result.timings["total"] for result in pool.map(answered, [split] * threads))

    assert slowest_ms(32) < 3 * slowest_ms(1)


def test_many_threads_that_share_a_slow_link_are_all_answered_by_the_server(server):
    from cutline.study.links import Scenario, through
    from shared.options import Link

    with (
        through(server.url, Scenario("slow", Link(bandwidth_mbps=1.2, rtt_ms=20))) as (url, _),
        cutline.connect(url, "tiny", **FIXED) as split,
        ThreadPoolExecutor(20) as pool,
    ):
        answered(split)
        assert not any(result.ran_locally for result in pool.map(answered, [split] * 20))


def test_a_deadline_follows_its_own_input_and_not_another_threads(link):
    model, paused, done = zoo.tiny_model(), threading.Event(), threading.Event()

    def hold_the_small_call(_, args):
        if len(args[0]) == 1 and not done.is_set():
            paused.set()
            assert done.wait(30)

    with cutline.connect(link.url, "tiny", model, **FIXED) as split, ThreadPoolExecutor(1) as pool:
        model.stem.register_forward_pre_hook(hold_the_small_call)
        small = pool.submit(split.run, X)
        assert paused.wait(30)
        with pytest.raises(cutline.CutlineError), pytest.MonkeyPatch.context() as patch:
            patch.setattr(model.stem, "forward", lambda x: torch.zeros(-1))
            split(X.expand(10**6, -1, -1, -1))  # planned, and never run
        done.set()
        assert not small.result().ran_locally
    assert promised_ms(link)[-1] < 10_000


@pytest.mark.parametrize("refusal", [canned(413), canned(413, "too_large")], ids=["proxy", "server"])
@pytest.mark.parametrize("cut", ["auto", "input"])
def test_a_request_that_is_too_large_is_answered_and_not_sent_again(link, monkeypatch, refusal, cut):
    """This process's convolutions are slowed, so that the planner would rather send the input."""
    convolve = torch.nn.functional.conv2d
    monkeypatch.setattr(torch.nn.functional, "conv2d", lambda *given: time.sleep(0.01) or convolve(*given))
    link.canned, link.only = refusal, larger_than(300_000)
    large, small = torch.randn(300, 3, 32, 32), torch.randn(20, 3, 32, 32)
    with cutline.connect(
        link.url, "tiny", zoo.tiny_model(), cut=cut, edge="slowed", deadline_ms=60_000
    ) as split:
        first = answered(split, large)
        assert first.bytes_sent > 300_000 and first.ran_locally and first.fallback
        assert all(answered(split, large).bytes_sent < 300_000 for _ in range(3))
        assert cut == "auto" or not answered(split, small).ran_locally


@pytest.mark.parametrize("code", ["unknown_model", "weights_mismatch"])
def test_a_refusal_does_not_outlive_its_server(link, tiny, code):
    def outcome():
        try:
            return answered(split).fallback
        except cutline.CutlineError as error:
            return error.code

    with cutline.connect(link.url, "tiny", version=tiny.fingerprint, **FIXED) as split:
        link.canned = canned(503)
        answered(split)
        link.canned = canned(404 if code == "unknown_model" else 409, code).replace(b"Canned.", b"Restart")
        eventually(lambda: outcome() in (code, "Restart"))
        assert (outcome() == code) == (code == "weights_mismatch")
        link.canned, link.mode, link.cut_after_bytes = None, "cut_request", 0
        eventually(lambda: "Cannot reach" in outcome(), seconds=10)


def test_a_bad_download_for_another_plan_leaves_calls_alone(server, link, fresh_home):
    register_profile(server, "known", layer_ms=50)
    with cutline.connect(link.url, "tiny", edge="known", max_memory_mb=0.08, device="cpu") as split:
        link.canned, link.only = canned(200), lambda head: b"/files/" in head
        link.requests.clear()
        for _ in range(5):  # the server turns out so slow that every layer which fits is better run here
            split._client.controller.used.estimates.server.add(1e6)
        eventually(
            lambda: (
                answered(split, zoo.image(height=24)) and any(link.only(sent) for _, sent in link.requests)
            )
        )
        for _ in range(10):
            assert answered(split).cut == "input"
            time.sleep(0.05)


@pytest.mark.parametrize("online", [True, False], ids=["online", "offline"])
def test_a_complete_cache_is_enough_on_a_full_disk(link, fresh_home, online):
    cutline.connect(link.url, "tiny", **FIXED).close()
    lock = next(fresh_home.glob("cache/versions/*.json")).with_suffix(".lock")
    lock.unlink(missing_ok=True)
    (fresh_home / "edge-id").unlink()
    link.mode, link.cut_after_bytes = "pass" if online else "cut_request", 0
    with disk_full(), cutline.connect(link.url, "tiny", cut="block") as split:
        assert answered(split).ran_locally != online
    assert not lock.exists()


def test_a_download_that_does_not_fit_says_so_and_leaves_no_part(link, fresh_home):
    with disk_full(after_bytes=5000):
        with pytest.raises(cutline.CutlineError, match="CUTLINE_HOME"):
            cutline.connect(link.url, "tiny")
        with cutline.connect(link.url, "tiny", zoo.tiny_model(), **FIXED) as split:
            assert "CUTLINE_HOME" in answered(split).fallback
    assert not list(fresh_home.rglob("*.part"))


def test_a_cache_that_is_deleted_meanwhile_changes_no_answer(link, fresh_home):
    with cutline.connect(link.url, "tiny", **FIXED) as split:
        shutil.rmtree(fresh_home)
        link.canned = canned(503)
        assert answered(split).ran_locally


@pytest.mark.parametrize("fallback", [True, False])
def test_a_change_of_network_costs_one_dead_connection_and_not_all(link, fallback):
    with (
        cutline.connect(link.url, "tiny", fallback=fallback, **FIXED) as split,
        ThreadPoolExecutor(8) as pool,
    ):
        together = threading.Barrier(8)
        link.only = lambda head: b"/infer" in head and together.wait(30) < 0
        list(pool.map(answered, [split] * 8))
        link.only = lambda head: True
        link.change_network()
        link.requests.clear()
        eventually(lambda: not answered(split).ran_locally, seconds=60)
    assert sum(b"POST /devices" not in data for _, data in link.requests) <= (6 if fallback else 2)


def test_a_name_lookup_that_hangs_is_inside_the_deadline(link, monkeypatch):
    released = threading.Event()
    with cutline.connect(link.url, "tiny", deadline_ms=300, **FIXED) as split:
        link.mode, link.cut_after_bytes = "cut_request", 0
        answered(split)
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: released.wait(60) and [])
        eventually(lambda: "in time" in answered(split).fallback)
    released.set()


@pytest.mark.parametrize("status", [200, 403])
def test_a_captive_portal_during_the_first_download_is_a_fallback(link, fresh_home, status):
    link.canned, link.only = canned(status), lambda head: b"/files/" in head
    with cutline.connect(link.url, "tiny", zoo.tiny_model(), **FIXED) as split:
        assert answered(split).fallback
        link.canned = None
        eventually(lambda: not answered(split).ran_locally)


def test_the_users_model_runs_only_inside_the_users_calls(link, fresh_home):
    model, threads = zoo.tiny_model(), set()
    model.stem.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    link.canned = canned(503)
    with cutline.connect(link.url, "tiny", model) as split:
        link.canned = None
        eventually(lambda: not answered(split).fallback)
    assert threads == {threading.current_thread()}


def test_a_model_that_started_alone_is_checked_like_any_other(link, fresh_home):
    other = zoo.tiny_model()
    other.fc.bias.data += 1
    link.canned = canned(503)
    with cutline.connect(link.url, "tiny", other) as split:
        with pytest.raises(cutline.CutlineError, match="failed on the input"):
            split(X[:, :2])
        link.canned = None
        with pytest.raises(cutline.CutlineError, match="weights differ"):
            eventually(lambda: split(X) is None)
        with pytest.raises(cutline.CutlineError, match="weights differ"):
            split(X)


def test_the_memory_limit_holds_for_a_larger_batch(link):
    batch = zoo.image(batch=32)
    with cutline.connect(link.url, "tiny", max_memory_mb=1) as split:
        assert answered(split).ran_locally
        assert answered(split, batch).cut in ("input", "stem.0")
        with pytest.raises(cutline.CutlineError, match="max_memory_mb=1"):
            split(zoo.image(batch=100))
        link.canned = canned(503)
        with pytest.raises(cutline.CutlineError, match="503"):
            split(batch)
        assert answered(split).ran_locally


def test_a_password_in_the_address_is_sent_and_never_shown(link, capsys):
    url = link.url.replace("//", "//ann:s%40cret@")
    cutline.connect(url, "tiny", **FIXED).close()
    assert all(b"Basic " + base64.b64encode(b"ann:s@cret") in sent for _, sent in link.requests)
    link.canned = canned(401, headers='WWW-Authenticate: Basic realm="x"\r\n')
    for address, options, code in (
        (url, {}, "unauthorized"),
        (url, {"token": "t"}, "bad_option"),
        (url.replace("http", "ftp"), {}, "bad_option"),
        (url.replace("s%40", "cret/"), {}, "bad_option"),
    ):
        with pytest.raises(cutline.CutlineError) as raised:
            cutline.connect(address, "tiny", **options)
        assert raised.value.code == code
        assert (
            "cret"
            not in "".join(traceback.format_exception(raised.value.with_traceback(None)))
            + capsys.readouterr().err
        )


@pytest.mark.parametrize("own", [None, MODEL], ids=["fetched", "hooks"])
def test_a_closed_client_is_freed_without_a_collection(server, own):
    """An engine's threads and weights are invisible to the collector, which may therefore never come."""

    def alive():
        return sum(type(one).__name__ in ("Bundle", "InferenceSession") for one in gc.get_objects())

    gc.disable()
    try:
        before = alive()
        for _ in range(3):
            with cutline.connect(server.url, "tiny", own, cut="block") as split:
                split(X)
        del split
        assert alive() <= before
    finally:
        gc.enable()
