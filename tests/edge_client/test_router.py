"""The router and its jobs on simulated calls. The clock and every timing are made up, so that decisions are repeatable."""

import logging
import random
from contextlib import ExitStack
from dataclasses import replace
from threading import Event
from types import SimpleNamespace

import pytest

from dag.planning.costs import Machine, Payload, bundle_costs
from dag.planning.plan import Pass
from dag.planning.planner import Planner
from edge_client.jobs import Prober, Replanner
from edge_client.network.remote import Trip
from edge_client.routing.deadlines import PINNED, Traffic
from edge_client.routing.records import Record, Size
from edge_client.routing.router import Router
from edge_client.routing.setup import Setup
from edge_client.session import Session
from shared import wire
from shared.codecs import RAW
from shared.errors import DeadlineExceeded, Overloaded, TooLarge, Unauthorized, Unavailable
from shared.messages import Engine
from shared.options import Goal

RTT_MS, SENT_BYTES = 10, 70_000
WALKER, ONNX = Engine("walker"), Engine("onnx")


class World(Session):
    """Running locally takes 200 ms. Sending the input takes 50 ms, plus 70 kB on the link."""

    def __init__(self, bundle, mbps, server_ms=40, cut=None, can_finish=True):
        costs, layers = bundle_costs(bundle), bundle.graph.layers
        payloads = {value: Payload(1e7) for value in costs.payloads}
        payloads |= {bundle.inputs[0]: Payload(SENT_BYTES), bundle.graph.outputs[0]: Payload(40)}
        machines = {
            side: Machine({engine: dict.fromkeys(layers, total / len(layers))})
            for side, engine, total in (("device", WALKER, 200), ("server", ONNX, server_ms))
        }
        self.now, self.loaded, self.mbps, self.queue_ms, self.heat, self.error = 0.0, True, mbps, 0, 1, None
        self.making, self.probed, self.replanner, self.prober = lambda: None, [], Replanner(), Prober(0)
        self.device, self.remote = SimpleNamespace(share=lambda: None), SimpleNamespace(closed=Event())
        setup = Setup(Goal(), cut, None, can_finish, None, lambda one: self.loaded or one.local)
        self.router = Router(replace(costs, payloads=payloads, **machines), setup, lambda: self.now)
        self.router.server_warmed(Pass("input", RAW, None, ONNX), self.trip(0))
        self.probe(0)
        self.probe()
        self.router.first_plan()

    def trip(self, size_bytes):
        upload_ms = size_bytes * 8e-3 / self.mbps
        return Trip(size_bytes, 0, upload_ms + RTT_MS, upload_ms, 0, self.queue_ms)

    def probe(self, size_bytes=10_000):
        self.probed.append(size_bytes)
        self.router.learn_probe(size_bytes, self.trip(size_bytes), 0)

    def warm(self, plan):
        raise Unavailable("It answers probes, and has no engine.")

    def make_ready(self, plan):
        self.wanted.append(plan.first.cut)
        yield self.making()

    def call(self, after_s=1.5, factor=1):
        self.now, self.wanted = self.now + after_s, []
        list(self.replanner.improve(self))
        self.decision = decision = self.router.choose(Size(factor))
        if decision.plan.first.local:
            record = Record(decision, 200 * self.heat * factor)
        elif self.error:
            record = Record(decision, sent_bytes=SENT_BYTES * factor, waited_ms=60_000, error=self.error)
        else:
            reply = wire.Reply(engine="onnx", compute_ms=40 * factor)
            record = Record(decision, sent_bytes=SENT_BYTES, trip=self.trip(SENT_BYTES), reply=reply)
        self.router.learn(record)
        return decision.plan.first.cut


def test_a_plan_names_its_cut_its_codec_and_the_engine_of_each_end_that_computes(tiny):
    for mbps, cut, engines in ((20, "input", (None, ONNX)), (1, "output", (WALKER, None))):
        first = World(tiny, mbps).router.choose(Size()).plan.first
        assert (first.cut, first.codec, first.device, first.server) == (cut, RAW, *engines)


@pytest.mark.parametrize("change", [{"mbps": 2}, {"queue_ms": 400}])
def test_a_slower_link_or_a_busy_server_brings_the_work_home(tiny, change):
    world = World(tiny, mbps=20)
    assert {world.call() for _ in range(10)} == {"input"}
    vars(world).update(change)
    assert [world.call() for _ in range(5)][-1] == "output"


def test_one_probe_finds_a_faster_link_and_the_switch_waits_for_its_engine(tiny):
    world = World(tiny, mbps=2)
    assert world.call() == "output"
    world.mbps, world.loaded = 20, False
    world.probe()
    assert (world.call(), world.wanted) == ("output", ["input"])
    world.loaded = True
    assert world.call() == "input"


def test_a_hot_device_sends_its_work_away_and_takes_it_back_when_a_call_finds_it_cool(tiny):
    world = World(tiny, mbps=2)
    world.heat = 3
    assert [world.call() for _ in range(5)][-1] == "input"
    assert [world.call() for _ in range(45)].count("output") == 2
    world.heat = 1
    assert [world.call() for _ in range(25)][-2:] == ["output"] * 2


def test_noise_around_a_tie_does_not_flap(tiny):
    world, chance, cuts = World(tiny, mbps=3.73), random.Random(0), []
    for _ in range(200):
        world.mbps, world.heat = 3.73 * chance.uniform(0.88, 1.12), chance.uniform(0.95, 1.05)
        world.probe()
        cuts.append(world.call())
    assert len(set(cuts)) == 1


def test_a_jittery_link_does_not_keep_the_device_planning(tiny, monkeypatch):
    world, planned, plans = World(tiny, mbps=20), [], Planner.plans
    monkeypatch.setattr(Planner, "plans", lambda *given: planned.append(world.now) or plans(*given))
    for mbps in ([20] * 5 + [30] * 5) * 10:
        world.mbps = mbps
        assert world.call(after_s=0.1) == "input"
    assert 0 < len(planned) <= 3


def test_calls_that_are_slowed_by_making_engines_move_no_plan(tiny):
    world = World(tiny, mbps=2)
    with world.router.disturbed():
        world.heat = 3
        assert {world.call() for _ in range(10)} == {"output"}
    assert [world.call() for _ in range(5)][-1] == "input"


@pytest.mark.parametrize(("mbps", "wanted"), [(5, []), (20, ["input"])])
def test_soon_after_making_engines_only_a_large_gain_is_worth_more(tiny, mbps, wanted):
    world = World(tiny, mbps=1.5)
    world.mbps, world.loaded = mbps, False
    world.probe()
    world.making = lambda: setattr(world, "now", world.now + 1)
    world.call()
    assert world.wanted == ["input"]
    world.call()
    assert world.wanted == wanted


def test_a_plan_whose_engines_cannot_be_made_is_put_off(tiny):
    world = World(tiny, mbps=2)
    world.mbps, world.loaded = 20, False
    world.probe()
    world.making = lambda: world.warm(None)
    world.call()
    world.making = lambda: None
    asked = [world.call() == "output" and world.wanted for _ in range(22)]
    assert asked[:19] == [[]] * 19 and asked[-1] == ["input"]


@pytest.mark.parametrize("is_closed", [False, True])
def test_engines_that_are_cut_off_by_closing_the_client_are_not_blamed_on_the_server(
    tiny, monkeypatch, is_closed
):
    world, logged = World(tiny, mbps=2), []
    monkeypatch.setattr(logging.getLogger("cutline"), "info", lambda *line: logged.append(line))
    world.mbps, world.loaded = 20, False
    world.probe()
    world.making = lambda: (is_closed and world.remote.closed.set()) or world.warm(None)
    world.call()
    assert bool(logged) != is_closed


def test_a_plan_whose_engines_were_cut_off_by_silence_is_tried_once_the_server_is_back(tiny):
    world = World(tiny, mbps=2)
    world.mbps, world.loaded = 20, False
    world.probe()
    world.making = lambda: world.router.server_failed(DeadlineExceeded("Silence.")) or world.warm(None)
    world.call()
    world.making = lambda: None
    world.router.server_found()
    assert (world.call(), world.wanted) == ("output", ["input"])


def test_a_pause_within_one_upload_is_not_a_slow_link(tiny):
    router = World(tiny, mbps=1000).router
    before = router.estimates.conditions(Size()).link.bandwidth_mbps
    router.learn_probe(SENT_BYTES, Trip(SENT_BYTES, 0, RTT_MS + 10, 10, 0), 0)
    assert router.estimates.conditions(Size()).link.bandwidth_mbps > 0.75 * before


def call_in_a_lull(world):
    """The probes find 20 Mbit/s, and a call that is sent then meets 1."""
    world.mbps = 20
    world.probe()
    world.mbps = 1
    return world.call()


def test_after_one_slow_upload_the_next_good_probe_is_believed(tiny):
    world = World(tiny, mbps=20)
    assert [call_in_a_lull(world) for _ in range(2)] == ["input"] * 2


def test_a_link_that_only_looks_fast_gets_few_calls_until_it_is_steady(tiny):
    world = World(tiny, mbps=20)
    assert [call_in_a_lull(world) for _ in range(100)].count("input") <= 10
    world.mbps = 20
    cuts = [world.probe() or world.call() for _ in range(150)]
    assert set(cuts[-50:]) == {"input"}


def frames(world, use):
    """The cuts of four frames in a row, none of which has been answered."""
    return [world.router.choose(Size(), use).plan.first.cut for _ in range(4)]


def test_a_stream_runs_whole_frames_on_the_device_while_the_server_has_enough(tiny):
    assert frames(World(tiny, mbps=20, server_ms=200), "stream") == ["input", "input", "output", "output"]


def test_frames_are_not_shared_where_that_would_hold_them_up_or_overrule_the_caller(tiny):
    assert set(frames(World(tiny, mbps=1000, server_ms=10), "stream")) == {"input"}
    assert set(frames(World(tiny, mbps=0.1, server_ms=200), "stream")) == {"output"}
    assert set(frames(World(tiny, mbps=20, server_ms=100), "latest")) == {"input"}
    assert set(frames(World(tiny, mbps=20, server_ms=200, cut=tiny.cut("input")), "stream")) == {"input"}


def test_a_call_moves_to_a_ready_plan_without_searching_all_cuts(tiny, monkeypatch):
    world = World(tiny, mbps=20)
    monkeypatch.delattr("dag.planning.planner.Planner.best")
    world.mbps = 2
    world.probe()
    assert world.router.choose(Size()).plan.first.cut == "output"


def test_a_plan_that_no_call_follows_asks_for_no_engines(tiny):
    world = World(tiny, mbps=2)
    world.router.search()
    world.mbps, world.loaded, world.now = 20, False, 5
    world.probe()
    assert not world.router.search()
    world.call()
    assert world.router.search()


def probed_bytes(world, seconds, calling=True):
    """As the upkeep would, ten times a second. Each request is counted with 500 bytes of headers."""
    world.probed = []
    for _ in range(seconds * 10):
        world.now += 0.1
        assert not calling or world.call(after_s=0) == "output"
        world.prober.find_server(world)
        world.prober.measure_link(world)
    return [size_bytes + 500 for size_bytes in world.probed]


@pytest.mark.parametrize("down", [False, True], ids=["slow link", "failing server"])
def test_probes_use_most_of_8_kb_per_second_and_no_more(tiny, down):
    world = World(tiny, mbps=1)
    if down:
        world.router.server_failed(Unavailable("No."))
    assert 5_000 < sum(probed_bytes(world, 120)) / 120 <= 8_000


def test_only_pings_are_sent_where_no_bandwidth_would_help(tiny):
    assert set(probed_bytes(World(tiny, mbps=20, server_ms=400), 30)) == {500}


def test_nothing_is_sent_for_a_device_that_makes_no_calls(tiny):
    world = World(tiny, mbps=1)
    assert not probed_bytes(world, 10, calling=False)
    world.router.server_failed(Unavailable("No."))
    assert probed_bytes(world, 50, calling=False)
    assert not probed_bytes(world, 60, calling=False)


def test_a_timeout_moves_the_plan_and_not_the_deadline(tiny):
    world = World(tiny, mbps=20)
    world.call()
    before, world.error = world.decision.wait_s(SENT_BYTES), DeadlineExceeded("Late.")
    world.call()
    world.router.server_found()
    assert world.call() == "output"
    assert world.decision.measured.link.bandwidth_mbps == pytest.approx(20)
    assert before == pytest.approx((28 + RTT_MS + 40) / 1000, rel=0.01)


def test_a_refused_size_is_avoided_and_smaller_ones_are_still_sent(tiny):
    world = World(tiny, mbps=20)
    world.error = TooLarge("Over the limit.")
    assert world.call(factor=10) == "input"
    world.error = None
    assert [world.call(factor=factor) for factor in (10, 2, 30, 1)] == ["output", "input", "output", "input"]


def test_the_servers_states(tiny):
    world = World(tiny, mbps=20, cut=tiny.cut("input"))
    router, world.error = world.router, Overloaded("Busy.", retry_after_s=5)
    assert (world.call(), world.call(), world.decision.reason) == ("input", "output", "Busy.")
    assert not world.misses_server
    world.now += 5
    assert world.misses_server
    router.server_failed(Unauthorized("Wrong token."))
    with pytest.raises(Unauthorized):
        world.call()
    router.server_failed(Unavailable("Gone."))
    assert (world.call(), world.decision.reason) == ("output", "Gone.")
    router.server_found()
    assert (world.call(), world.decision.reason) == ("input", None)


def test_requests_that_share_the_link_wait_longer_only_while_the_server_is_heard():
    traffic, under_way = Traffic(), ExitStack()
    for _ in range(32):
        under_way.enter_context(traffic.request(wait_s=0.1, now=100))
    assert traffic.deadline(PINNED, 100, 0.1) == pytest.approx(101.3)
    assert not traffic.is_overdue(100.05) and traffic.is_overdue(100.2)
    traffic.heard(101)
    assert traffic.deadline(PINNED, 100, 0.1) == pytest.approx(102.3)
    traffic.heard(500)
    assert traffic.deadline(PINNED, 100, 0.1) == pytest.approx(110.6)
