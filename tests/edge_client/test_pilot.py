"""The pilot on simulated calls: every timing here is made up, so that the decisions are repeatable."""

import random
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from dag.planning.costs import Payload, bundle_costs
from edge_client.adapt.pilot import Pilot
from edge_client.network.remote import Trip
from shared import wire
from shared.options import Goal

RTT_MS, SENT_BYTES = 10, 70_000


@pytest.fixture(autouse=True)
def _calls_are_far_apart(monkeypatch):
    monkeypatch.setattr("edge_client.adapt.pilot._SEARCH_EVERY_S", 0)


class World:
    """Running locally takes 200 ms. Sending the input takes 50 ms, plus 70 kB on the link."""

    def __init__(self, bundle, mbps, server_ms=40, cut=None):
        costs, layers = bundle_costs(bundle), bundle.graph.layers
        payloads = {value: Payload(1e7) for value in costs.payloads}
        payloads |= {bundle.inputs[0]: Payload(SENT_BYTES), bundle.graph.outputs[0]: Payload(40)}
        times = {
            side: dict.fromkeys(layers, total / len(layers))
            for side, total in (("device_ms", 200), ("server_ms", server_ms))
        }
        self.loaded, self.mbps, self.queue_ms, self.heat = True, mbps, 0, 1
        runner = SimpleNamespace(bundle=bundle, is_loaded=lambda cut: self.loaded or cut.local)
        self.pilot = Pilot(runner, replace(costs, payloads=payloads, **times), Goal(), cut, "auto", True)
        self.pilot.warm_cuts.add("input")
        self.pilot.estimates.add_ping(Trip(0, 0, RTT_MS, 0, 0))
        self.probe()
        self.pilot.first_route()

    def trip(self, size_bytes):
        upload_ms = size_bytes * 8e-3 / self.mbps
        return Trip(size_bytes, 0, upload_ms + RTT_MS, upload_ms, 0)

    def probe(self):
        self.pilot.estimates.add_trip(self.trip(10_000))

    def call(self):
        self.pilot.search()
        route = self.pilot.route(1, "call")
        reply = None if route.cut.local else wire.Reply(engine="onnx", queue_ms=self.queue_ms, compute_ms=40)
        head_ms = 200 * self.heat if route.cut.local else 0
        self.pilot.observe(
            route,
            SimpleNamespace(
                started=time.perf_counter(),
                head_ms=head_ms,
                reply=reply,
                trip=self.trip(SENT_BYTES),
                failure=None,
            ),
            1,
            0,
        )
        return route.cut.key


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
    assert world.call() == "output"
    assert [route.cut.key for route in world.pilot.wanted()] == ["input"]
    world.loaded = True
    assert world.call() == "input"


def test_a_hot_device_sends_its_work_away(tiny):
    world = World(tiny, mbps=2)
    world.heat = 3
    assert [world.call() for _ in range(5)][-1] == "input"


def test_noise_around_a_tie_does_not_flap(tiny):
    world, chance, cuts = World(tiny, mbps=3.73), random.Random(0), []
    for _ in range(200):
        world.mbps, world.heat = 3.73 * chance.uniform(0.88, 1.12), chance.uniform(0.95, 1.05)
        world.probe()
        cuts.append(world.call())
    assert len(set(cuts)) == 1


def test_calls_that_are_slowed_by_making_engines_move_no_plan(tiny):
    world = World(tiny, mbps=2)
    with world.pilot.making_engines():
        world.heat = 3
        assert {world.call() for _ in range(10)} == {"output"}
    assert [world.call() for _ in range(5)][-1] == "input"


@pytest.mark.parametrize(("mbps", "wanted"), [(5, []), (20, ["input"])])
def test_soon_after_making_engines_only_a_large_gain_is_worth_more(tiny, mbps, wanted):
    world = World(tiny, mbps=1.5)
    world.mbps, world.loaded = mbps, False
    world.probe()
    world.call()
    assert world.pilot.wanted()
    with world.pilot.making_engines():
        time.sleep(0.2)
    world.call()
    assert [route.cut.key for route in world.pilot.wanted()] == wanted


def test_a_pause_within_one_upload_is_not_a_slow_link(tiny):
    estimates = World(tiny, mbps=1000).pilot.estimates
    before = estimates.link.bandwidth_mbps
    estimates.add_trip(Trip(SENT_BYTES, 0, RTT_MS + 10, 10, 0))
    assert estimates.link.bandwidth_mbps > 0.75 * before


def frames(world, use):
    """The cut that the next frame gets, by how many requests are under way."""
    cuts = []
    for world.pilot.in_flight in range(4):
        cuts.append(world.pilot.route(1, use).cut.key)
    return cuts


def test_a_stream_runs_whole_frames_on_the_device_while_the_server_has_enough(tiny):
    assert frames(World(tiny, mbps=20, server_ms=200), "stream") == ["input", "input", "output", "output"]


def test_frames_are_not_shared_where_that_would_hold_them_up_or_overrule_the_caller(tiny):
    assert set(frames(World(tiny, mbps=1000, server_ms=10), "stream")) == {"input"}
    assert set(frames(World(tiny, mbps=0.1, server_ms=200), "stream")) == {"output"}
    assert set(frames(World(tiny, mbps=20, server_ms=100), "latest")) == {"input"}
    assert set(frames(World(tiny, mbps=20, server_ms=200, cut=tiny.cut("input")), "stream")) == {"input"}


def test_a_call_moves_to_a_ready_route_without_searching_all_cuts(tiny, monkeypatch):
    world = World(tiny, mbps=20)
    monkeypatch.delattr("dag.planning.planner.Planner.best")
    world.mbps = 2
    world.probe()
    assert world.pilot.route(1, "call").cut.key == "output"


def test_a_plan_that_no_call_follows_asks_for_no_engines(tiny):
    world = World(tiny, mbps=2)
    world.pilot.search()
    world.mbps, world.loaded = 20, False
    world.probe()
    world.pilot.search()
    assert not world.pilot.wanted()
    world.call()
    world.pilot.search()
    assert world.pilot.wanted()
