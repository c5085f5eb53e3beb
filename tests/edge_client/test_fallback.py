import pytest
import torch

import cutline
from benchmarks.resilience import FAULTS, run_through_faults
from shared.errors import DeadlineExceeded, Unauthorized, Unavailable, WeightsMismatch
from tests import zoo
from tests.edge_client.links import canned
from tests.zoo import assert_same, eventually

X = zoo.image(5)
EXPECTED = zoo.tiny_model()(X).detach()
FIXED = {"cut": "block", "codec": "raw"}


def test_no_call_is_lost_or_wrong_through_every_fault(tiny):
    inputs = [zoo.image(seed) for seed in range(5)]
    outcomes, _ = run_through_faults(
        tiny.folder, zoo.tiny_model(), inputs, "block.conv2", 500, strikes=1, calls_per_strike=6
    )
    assert all(outcome.right for outcome in outcomes)
    assert {outcome.fault for outcome in outcomes if outcome.request_lost} >= set(FAULTS)


def test_hooks_finish_from_what_they_computed_and_later_calls_do_not_wait(link):
    model, stems = zoo.tiny_model(), []
    with cutline.connect(link.url, "tiny", model, deadline_ms=300, **FIXED) as split:
        model.stem.register_forward_hook(lambda *_: stems.append(1))
        link.mode = "black_hole"
        first, second = split.run(X), split.run(X)
    assert len(stems) == 2
    assert first.ran_locally and first.bytes_sent and "did not answer in time" in first.fallback
    assert second.ran_locally and not second.bytes_sent and second.fallback
    assert_same(first.output, EXPECTED)


def test_the_deadline_covers_a_reply_that_trickles(link):
    with cutline.connect(link.url, "tiny", deadline_ms=400, fallback=False, **FIXED) as split:
        link.mode = "trickle"
        with pytest.raises(DeadlineExceeded):
            split(X)
        link.mode = "pass"
        assert_same(split(X), EXPECTED)


@pytest.mark.parametrize(
    "reply",
    [
        canned(500, "internal"),
        canned(502),
        canned(302),
        canned(404),
        canned(429, "overloaded"),
        canned(200),
        canned(403),
        canned(401),
        canned(400),
        canned(400, "bad_message"),
        b"SSH-2.0\r\n",
    ],
)
def test_a_failing_server_or_a_captive_portal_is_survived(link, reply):
    with cutline.connect(link.url, "tiny", **FIXED) as split:
        link.canned = reply
        result = split.run(X)
        assert result.ran_locally
        assert_same(result.output, EXPECTED)
        link.canned = None
        eventually(lambda: not split.run(X).ran_locally)


def test_retries_are_bounded_and_honour_retry_after(link):
    with cutline.connect(link.url, "tiny", fallback=False, **FIXED) as split:
        link.requests.clear()
        link.canned = canned(429, "overloaded", "Retry-After: 1\r\n")
        with pytest.raises(Unavailable) as raised:
            split(X)
    times = [when for when, data in link.requests if b"/infer" in data]
    assert raised.value.code == "overloaded" and len(times) == 3
    assert times[1] - times[0] >= 1 and times[2] - times[1] >= 1


@pytest.mark.parametrize(
    ("reply", "error"),
    [(canned(401, "unauthorized"), Unauthorized), (canned(409, "weights_mismatch"), WeightsMismatch)],
)
def test_a_wrong_token_or_other_weights_are_never_a_fallback(link, tiny, reply, error):
    with cutline.connect(link.url, "tiny", version=tiny.fingerprint, **FIXED) as split:
        link.canned = reply
        with pytest.raises(error):
            split(X)
    with pytest.raises(error):
        cutline.connect(link.url, "tiny", zoo.tiny_model())


def test_a_fallback_never_exceeds_the_memory_limit(link):
    with cutline.connect(link.url, "tiny", max_memory_mb=0.05) as split:
        link.canned = canned(503)
        with pytest.raises(Unavailable):
            split(X)


@pytest.mark.parametrize("own", [False, True], ids=["cached", "own model"])
def test_a_device_starts_without_its_server_and_finds_it_later(link, fresh_home, own):
    if not own:
        cutline.connect(link.url, "tiny", **FIXED).close()
    link.mode, link.cut_after_bytes = "cut_request", 0
    with cutline.connect(link.url, "tiny", zoo.tiny_model() if own else None, cut="block") as split:
        result = split.run(X)
        assert result.ran_locally and "Cannot reach" in result.fallback
        assert_same(result.output, EXPECTED)
        link.mode = "pass"
        eventually(lambda: not split.run(X).ran_locally)


def test_with_nothing_cached_a_dead_server_is_one_clear_error(link, fresh_home):
    link.mode, link.cut_after_bytes = "cut_request", 0
    with pytest.raises(Unavailable, match="Is cutline serve running"):
        cutline.connect(link.url, "tiny")
    with pytest.raises(Unavailable):
        cutline.connect(link.url, "tiny", torch.nn.Identity(), fallback=False)
