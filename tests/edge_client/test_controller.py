"""The controller and the real call in simulated scenarios. The clock and every timing are made up, so decisions repeat.

By default, running locally takes 200 ms. Sending the input takes 50 ms, plus 70 kB on the link.
"""

import logging
import random
import statistics
from collections import deque
from contextlib import ExitStack
from dataclasses import replace

import pytest

from benchmarks.regret import KINDS, regret
from benchmarks.simulation.scenario import Scenario, steady
from benchmarks.simulation.world import Camera, simulated
from dag.planning.costs import Machine, Payload
from dag.planning.planner import Planner
from edge_client.adapt.records import Size
from edge_client.network.deadlines import PINNED, Traffic
from edge_client.network.remote import Trip
from shared.codecs import RAW
from shared.errors import DeadlineExceeded, Overloaded, TooLarge, Unauthorized, Unavailable
from shared.messages import CodecSpeed, Engine

ONNX = Engine("onnx")


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda mbps, **how: stack.enter_context(simulated(Scenario(steady(mbps), **how)))


def cuts(world, count, after_s=1.5, **how):
    return [world.call(after_s, **how).cut for _ in range(count)]


def jobs(world, name):
    return [at_s for at_s, one in world.clock.started if one == name]


def failing(error, *kinds):
    return lambda kind: error if kind in kinds else None


def test_a_plan_names_its_cut_its_codec_and_the_engine_of_each_end_that_computes(connect):
    for mbps, cut, engines in ((20, "input", (None, ONNX)), (1, "output", (ONNX, None))):
        first = connect(mbps).controller.routes["call"][0].plan.first
        assert (first.cut, first.codec, first.device, first.server) == (cut, RAW, *engines)


@pytest.mark.parametrize("change", [{"mbps": steady(2)}, {"queue_ms": 400}, {"load": steady(6)}])
def test_a_slower_link_or_a_busy_server_brings_the_work_home(connect, change):
    world = connect(20)
    assert set(cuts(world, 10)) == {"input"}
    vars(world.scenario).update(change)
    assert cuts(world, 5)[-1] == "output"


@pytest.mark.parametrize("start_s", [5, 5.2, 5.4, 5.6])
def test_a_link_that_is_ten_times_faster_or_slower_is_followed_within_two_seconds(connect, start_s):
    world = connect(0.8)
    for mbps, cut in ((8, "input"), (0.8, "output")) * 2:
        world.calls(start_s)
        world.scenario.mbps = steady(mbps)
        world.calls(2)
        assert {one.cut for one in world.calls(3)} == {cut}


def test_a_hot_device_sends_its_work_away_and_takes_it_back_when_a_call_finds_it_cool(connect):
    world = connect(2)
    world.scenario.heat = steady(3)
    assert cuts(world, 5)[-1] == "input"
    assert 1 <= cuts(world, 35).count("output") <= 4
    world.scenario.heat = steady(1)
    assert cuts(world, 25)[-2:] == ["output"] * 2


def test_noise_around_a_tie_does_not_flap(connect):
    world, chance, seen = connect(3.73), random.Random(0), []
    for _ in range(200):
        world.scenario.mbps = steady(3.73 * chance.uniform(0.9, 1.1))
        seen += cuts(world, 1)
    assert sum(map(str.__ne__, seen, seen[1:])) <= 2


def test_a_jittery_link_does_not_keep_the_device_planning(connect, monkeypatch):
    world, planned, best = connect(20), [], Planner.best
    monkeypatch.setattr(Planner, "best", lambda *given: planned.append(1) or best(*given))
    for mbps in ([20] * 5 + [24] * 5) * 10:
        world.scenario.mbps = steady(mbps)
        assert cuts(world, 1, after_s=0.1) == ["input"]
    assert len(planned) <= 3


def test_a_call_plans_nothing_and_takes_no_lock(connect, monkeypatch):
    world = connect(20, level=0.99)
    world.calls(5)
    world.controller.step = lambda: 100
    monkeypatch.setattr(world.controller, "_lock", None)
    for name in ("best", "plans", "score"):
        monkeypatch.delattr(Planner, name)
    assert len(world.calls(5)) > 50


def test_the_controller_steps_about_once_a_second_and_sleeps_without_calls(connect):
    world = connect(1000, rtt_ms=1, server_ms=5)
    assert len(world.calls(20)) > 1500 and world.steps <= 30
    world.clock.wait(3)
    steps, world.server.probed = world.steps, []
    world.clock.wait(600)
    assert world.steps == steps and not world.server.probed


def test_calls_that_are_slowed_by_background_work_move_no_plan(connect):
    world = connect(2)
    world.clock.start("make", lambda: world.clock.wait(18))
    world.scenario.heat = steady(3)
    assert set(cuts(world, 8)) == {"output"}
    assert cuts(world, 8)[-1] == "input"


@pytest.mark.parametrize(
    ("mbps", "making_s", "made_within_s"), [(50, 1, (0, 3)), (3, 5, (3, 15)), (3, 100, None)]
)
def test_an_engine_is_made_once_its_gain_would_pay_for_it(connect, mbps, making_s, made_within_s):
    world = connect(0.3, level=0.99, making_s=making_s, local_ms=400)
    world.calls(5)
    started, world.scenario.mbps = world.clock.now_s, steady(mbps)
    results = world.calls(90)
    made_after_s = [at_s - started for at_s in jobs(world, "make")]
    assert not any(one.fallback for one in results)
    assert made_within_s[0] < made_after_s[0] < made_within_s[1] if made_within_s else not made_after_s


@pytest.mark.parametrize("is_closed", [False, True])
def test_engines_that_cannot_be_made_are_put_off_and_blamed_only_on_an_open_client(
    connect, monkeypatch, is_closed
):
    world, logged = connect(0.3, level=0.99, local_ms=400), []
    monkeypatch.setattr(logging.getLogger("cutline"), "info", lambda *line: logged.append(line))
    world.scenario.mbps, world.scenario.failure = steady(50), failing(Unavailable("No engine."), "warm")
    if is_closed:
        world.server.closed.set()
    assert not any(one.fallback for one in world.calls(60))
    assert 3 <= len(jobs(world, "make")) <= 10 and bool(logged) != is_closed
    world.scenario.failure = failing(None)
    world.calls(61)
    assert world.replica.last_pass.precisions.server == "int8"


def test_a_pause_within_one_upload_is_not_a_slow_link(connect):
    estimates = (world := connect(1000)).replica.estimates
    world.calls(2)
    before = estimates.conditions(Size()).link.bandwidth_mbps
    estimates.update(deque([Trip(0, 70_000, 0, 10 + 10, 10, 0)]))
    assert estimates.conditions(Size()).link.bandwidth_mbps > 0.75 * before


def test_a_link_that_only_looks_fast_gets_few_calls_until_it_is_steady(connect):
    world = connect(20)
    # Probes find 20 Mbit/s, and a call meets 1.
    world.scenario.mbps = lambda at_s: 1 if world.session.traffic.requests else 20
    assert cuts(world, 100).count("input") <= 15
    world.scenario.mbps = steady(20)
    assert set(cuts(world, 80)[-50:]) == {"input"}


def test_a_stream_runs_whole_frames_on_the_device_while_the_server_has_enough(connect):
    assert 0.3 < statistics.fmean(one.ran_locally for one in connect(20, server_ms=200).stream(100)) < 0.7


def test_frames_are_not_shared_where_that_would_hold_them_up_or_overrule_the_caller(connect):
    def used(world, use="stream"):
        return {one.cut for one in world.stream(30, use)}

    assert used(connect(1000, server_ms=10)) == {"input"}
    assert used(connect(0.1, server_ms=200)) == {"output"}
    assert used(connect(20, server_ms=100), "latest") == {"input"}
    assert used(connect(20, server_ms=200, cut="input")) == {"input"}


def probed_bytes(world, seconds, calling=True):
    """Each request is counted with 500 bytes of headers."""
    world.server.probed = []
    if calling:
        assert {one.cut for one in world.calls(seconds)} == {"output"}
    else:
        world.clock.wait(seconds)
    return [size_bytes + 500 for size_bytes in world.server.probed]


@pytest.mark.parametrize("down", [False, True], ids=["slow link", "failing server"])
def test_probes_use_most_of_8_kb_per_second_and_no_more(connect, down):
    world = connect(1)
    if down:
        world.scenario.failure = failing(Unavailable("No."), "warm")
        world.session.health.lose(Unavailable("No."))
    assert 4_000 < sum(probed_bytes(world, 120)) / 120 <= 8_100


def test_only_pings_are_sent_where_no_bandwidth_would_help(connect):
    assert set(probed_bytes(connect(20, server_ms=400), 30)) == {500}


def test_nothing_is_sent_for_a_device_that_makes_no_calls(connect):
    world = connect(1)
    assert not probed_bytes(world, 10, calling=False)
    world.scenario.failure = failing(Unavailable("No."), "warm")
    world.session.health.lose(Unavailable("No."))
    world.controller.catch_up()
    assert probed_bytes(world, 52, calling=False)
    assert not probed_bytes(world, 60, calling=False)


def test_timeouts_move_the_plan_and_not_the_deadline(connect):
    world = connect(20)
    world.scenario.failure = failing(DeadlineExceeded("Late."), "call")
    waits_ms = [one.timings["round_trip"] for one in world.calls(25) if one.bytes_sent]
    assert 1 <= len(waits_ms) <= 3 and waits_ms == pytest.approx(
        [2 * (28 + 10 + 40) + 200] * len(waits_ms), rel=0.1
    )
    assert world.controller.routes["call"][0].measured.link.bandwidth_mbps == pytest.approx(20, rel=0.2)


def test_a_refused_size_is_avoided_and_smaller_ones_are_still_sent(connect):
    world = connect(20)
    world.scenario.failure = failing(TooLarge("Over the limit."), "call")
    assert world.call(factor=10).cut == "input"
    world.scenario.failure = failing(None)
    assert [world.call(factor=factor).cut for factor in (10, 2, 30, 1)] == [
        "output",
        "input",
        "output",
        "input",
    ]


def test_the_servers_states(connect):
    world = connect(20, cut="input")
    world.scenario.failure = failing(Overloaded("Busy.", retry_after_s=5), "call")
    first, second = world.call(), world.call()
    assert (first.cut, second.cut, second.fallback) == ("input", "output", "Busy.")
    assert not probed_bytes(world, 4, calling=False)
    world.scenario.failure = failing(Unauthorized("Wrong token."), "probe")
    with pytest.raises(Unauthorized):
        world.call(after_s=2)
    world.scenario.failure = failing(Unavailable("Gone."), "probe")
    assert world.call(after_s=2).fallback == "Gone."
    world.scenario.failure = failing(None)
    result = world.call(after_s=2)
    assert (result.cut, result.fallback) == ("input", None)


def test_requests_that_share_the_link_wait_longer_only_while_the_server_is_heard():
    traffic, under_way, pings = Traffic(), ExitStack(), []
    first, *_ = (under_way.enter_context(traffic.request(wait_s=0.1, now_s=100)) for _ in range(32))

    def deadline(now_s=100):
        return now_s + traffic.left_s(first, PINNED, False, now_s, lambda: pings.append(now_s))

    assert deadline() == deadline(100.05) == pytest.approx(101.3) == deadline(100.5) and pings == [100.5]
    traffic.heard_at = 101
    assert deadline() == pytest.approx(102.3)
    traffic.heard_at = 500
    assert deadline() == pytest.approx(110.6)


# Drafts


def plan_after(world, count):
    for _ in range(count):
        world.call(after_s=0.1)
    return world.controller.routes["call"][0].plan


def test_errors_that_grow_raise_the_margin_then_end_the_drafting_and_it_comes_back(connect):
    world = connect(0.3, level=0.99, is_visible=False)
    usual = plan_after(world, 200).check.margin
    world.scenario.errors = steady(2.5)
    assert plan_after(world, 500).check.margin > 1.6 * usual
    world.scenario.errors = steady(400)
    assert plan_after(world, 100).first.trial is None and not world.controller.audited(world.replica).drafting
    world.scenario.errors = steady(1)
    assert plan_after(world, 300).check.margin == usual and world.controller.audited(world.replica).drafting


def test_no_draft_answers_from_the_alarm_until_the_drafts_are_proven_again(connect):
    world = connect(0.3, level=0.99)
    world.calls(5)
    world.scenario.errors, world.misses = steady(400), 0
    world.calls(30)
    assert world.misses == 0


@pytest.mark.parametrize("times_the_usual_error", [1, 1.6])
def test_drafts_stop_while_nearly_every_margin_is_just_below_the_threshold(connect, times_the_usual_error):
    world = connect(0.3, level=0.99, errors=steady(times_the_usual_error), is_visible=False)

    def drafted_share(margin):
        world.scenario.margin = margin
        return statistics.fmean([plan_after(world, 1).first.trial is not None for _ in range(200)][100:])

    assert drafted_share(0.05) <= 0.05
    assert drafted_share(30) == 1


def passes_sent(world, run):
    """How many requests with work for the server are made while `run` lasts."""
    kinds = []
    world.scenario.failure = lambda kind: kinds.append(kind)
    run()
    return kinds.count("call") + kinds.count("audit")


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_spends_little_on_drafts_that_fail_however_often_its_inputs_change(connect, seed):
    """A camera that pans sets the alarm off again and again, and its drafts err far more than the samples' did."""
    video = {"frame_bytes": lambda index: 3000, "local_ms": 430, "server_ms": 90, "cut": "input"}
    world = connect(6, level=0.99, errors=steady(40), seed=seed, **video)
    world.scenario.traits = lambda at_s: 10 * (1 + at_s // 5)
    world.stream(20)
    assert passes_sent(world, lambda: world.stream(600)) <= 600 * 1.06


def test_trials_that_a_busy_server_declines_are_soon_left_off(connect):
    world = connect(20, level=0.99, cut="input")
    world.calls(5)
    world.scenario.traits, world.scenario.failure = steady(10), failing(Overloaded("Busy."), "audit")
    for _ in range(500):
        world.call()
    assert 12 <= len(jobs(world, "audit")) <= 30
    world.scenario.failure = failing(None)
    for _ in range(100):
        world.call()
    assert world.replica.last_pass.trial


def test_drafts_that_are_in_flight_at_the_alarm_are_redone(connect):
    world = connect(6, level=0.99, frame_bytes=lambda index: 3000, local_ms=430, server_ms=90, cut="input")
    world.stream(60)
    world.scenario.errors, world.misses = steady(400), 0
    assert sum(one.redone for one in world.stream(200)) > 1
    assert world.misses == 0


def test_drafts_come_back_after_each_of_many_changes_that_do_them_no_harm(connect):
    world = connect(0.3, level=0.99)
    for scene in range(1, 8):
        world.scenario.traits = steady(10 * scene)
        drafted = [world.call(after_s=0.1).engines["device"] == "onnx-int8" for _ in range(100)]
        assert 70 <= sum(drafted) <= 90


@pytest.mark.parametrize("seed", range(5))
def test_steady_inputs_stay_drafted_and_are_hardly_redone_more_than_calibration_expects(connect, seed):
    world = connect(0.3, level=0.99, seed=seed)
    usual = plan_after(world, 1)
    checks = [plan_after(world, 1).check for _ in range(1000)]
    assert all(checks) and statistics.fmean(one.redo_share for one in checks) <= usual.check.redo_share + 0.01


def test_an_audit_does_not_fill_a_slow_idle_link_with_raw_tensors(connect):
    replica = (world := connect(1, level=0.99, input_bytes=100_000)).replica
    codecs = {"zstd": CodecSpeed(encode_ms_per_mb=30)}
    replica.costs = replace(replica.costs, device=Machine(replica.costs.device.times, codecs))
    replica.learn_payloads({("input", 0): Payload(600_000, {"zstd": 90_000})})
    world.controller.catch_up()
    route = world.controller.routes["call"][0]
    audit = route.decide_audit(route.decide(Size()), is_aside=True).plan.first
    assert (audit.cut, audit.codec.name) == ("input", "zstd")


def test_without_the_server_the_device_drafts_by_itself(connect):
    world = connect(80, level=0.99)
    route = world.controller.routes["call"][0]
    assert route.plan.first.precisions.server == "int8"
    world.device.load(route.planner.alone, True)
    world.session.health.lose(Unavailable("Gone."))
    world.controller.catch_up()
    alone = world.controller.routes["call"][0].decide(Size()).plan
    assert (alone.first.cut, alone.first.precisions.device, alone.redo.cut) == ("output", "int8", "output")


# Stalls and collapse


@pytest.mark.parametrize("seed", range(5))
def test_no_call_of_a_large_model_stalls_on_a_healthy_link(connect, seed):
    """ViT-B/16 on wifi, whose every engine and exact pass takes the slow device seconds."""
    world = connect(19, local_ms=3000, server_ms=450, making_s=3, level=0.99, seed=seed)
    totals = [one.timings["total"] for one in world.calls(120) if not one.redone]
    assert max(totals) < 2 * statistics.median(totals) and jobs(world, "audit")


@pytest.mark.parametrize("first_mbps", [1.1, 19], ids=["3g", "slowed just before the first frame"])
@pytest.mark.parametrize("cut", [None, "input"])
def test_a_video_that_comes_in_bursts_fills_the_link_and_never_loses_the_server(connect, first_mbps, cut):
    def frame_bytes(index):
        return 50_000 if index % 60 == 0 else 13_000 if index // 60 % 2 else 2_000

    world = connect(first_mbps, rtt_ms=100, local_ms=400, server_ms=60, frame_bytes=frame_bytes, cut=cut)
    started, world.scenario.mbps = world.clock.now_s, steady(1.1)
    results = world.stream(360)
    assert not any(one.fallback for one in results)
    assert {one.codec for one in results if not one.ran_locally} == {"source"}
    least_s = sum(max((frame_bytes(index) + 450) * 8e-6 / 1.1, 0.06) for index in range(360))
    assert world.clock.now_s - started < 1.15 * least_s


def cameras(count, key_bytes, frame_bytes, key_gap=20):
    """At ten frames a second, with their keyframes at different times."""

    def camera(shift):
        def is_key(index):
            return index == 0 or (index + shift) % key_gap == 0

        return Camera(
            10, lambda index: key_bytes if is_key(index) else frame_bytes(index + 7 * shift), is_key
        )

    return [camera(at * key_gap // count) for at in range(count)]


LIVE = {
    "rtt_ms": 100,
    "local_ms": 250,
    "server_ms": 35,
    "input_bytes": 95_000,
    "frame_bytes": lambda index: 0,
}
SCENES = {
    "two that the link carries": cameras(2, 25_000, lambda index: 2_500),
    "four that it carries": cameras(4, 20_000, lambda index: 1_000),
    "two in bursts": cameras(2, 35_000, lambda index: 16_000 if index // 50 % 2 else 1_000, key_gap=60),
    "four that it cannot carry": cameras(4, 100_000, lambda index: 15_000),
}


@pytest.mark.parametrize("scene", SCENES)
def test_cameras_on_a_slow_link_are_answered_soon_and_nearly_as_often_as_by_the_best_fixed_plan(scene):
    def watch(**how):
        with simulated(Scenario(steady(1.1), **LIVE, **how)) as world:
            return world.watch(SCENES[scene], 30)

    watched, fixed = watch(), [watch(cut="input", codec="source"), watch(cut="output")]
    assert statistics.quantiles([one.late_s for one in watched], n=20)[-1] < 1
    assert len(watched) >= 0.9 * max(map(len, fixed))
    assert {one.result.codec for one in watched if not one.result.ran_locally} <= {"source"}


def test_one_slow_probe_does_not_keep_the_device_from_a_server_that_is_back(connect):
    world = connect(20)
    world.calls(3)
    world.scenario.failure = failing(Unavailable("Gone."), "call")
    assert world.call().fallback
    world.session.probes.append(Trip(0, 4500, 0, 150, 0, 0))  # a busy device was late to read its reply
    world.controller.catch_up()
    assert world.controller.routes["call"][0].plan.first.cut == "input"


def test_live_frames_do_not_queue_for_a_device_that_has_lost_its_server(connect):
    world = connect(1.1, **LIVE)
    world.watch(SCENES["four that it carries"], 5)
    world.scenario.failure = failing(Unavailable("Gone."), "call", "probe")
    watched = world.watch(SCENES["four that it carries"], 10)[8:]
    assert all(one.result.ran_locally and one.late_s < 0.45 for one in watched) and len(watched) > 20


@pytest.mark.parametrize("frame_bytes", [300, 9_000])
def test_a_round_trip_that_grows_under_a_stream_is_not_taken_for_a_slow_link(connect, frame_bytes):
    world = connect(19, rtt_ms=20, local_ms=430, server_ms=90, frame_bytes=lambda index: frame_bytes)
    world.scenario.rtt_ms = 100
    assert not any(one.ran_locally for one in world.stream(250))
    link = world.controller.routes["stream"][0].expected.link
    assert link.rtt_ms == pytest.approx(100, abs=10) and link.bandwidth_mbps > 5


@pytest.mark.parametrize("place", range(len(KINDS)), ids=KINDS)
def test_the_controller_stays_near_the_best_fixed_plan_and_keeps_its_level(place):
    _, ratios, misses, calls = zip(*(regret(place + len(KINDS) * seed) for seed in range(6)), strict=True)
    assert statistics.geometric_mean(ratios) < 1.15 and max(ratios) < 1.6 and sum(misses) < 0.01 * sum(calls)
