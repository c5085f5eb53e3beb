import itertools
import math
import random
from dataclasses import replace

import networkx as nx
import pytest

from dag.graph.cuts import resolve_cut
from dag.graph.nodes import Graph
from dag.planning.costs import Costs, Machine, Payload
from dag.planning.energy import power_on
from dag.planning.planner import Planner
from dag.planning.report import make_plan
from dag.planning.timing import Conditions, plan_times
from shared.calibration import Calibration, Trial
from shared.errors import BadOption, NoPlan, UnknownCut
from shared.messages import CodecSpeed, Engine
from shared.options import LINKS, Goal, Link, resolve_link


def machine(layer_ms, codecs=None):
    return Machine({Engine(): layer_ms}, codecs or {})


def random_costs(chance):
    args = {"input": []}
    values = [("input", index) for index in range(chance.randint(1, 2))]
    for number in range(chance.randint(1, 9)):
        args[f"n{number}"] = chance.sample(values[-chance.choice([2, 99]) :], 1) + chance.sample(
            values, chance.randint(0, 1)
        )
        values += [(f"n{number}", index) for index in range(chance.choice([1, 1, 2]))]
    feeding = {value[0] for used in args.values() for value in used}
    args["output"] = [(node, 0) for node in args if node not in feeding or chance.random() < 0.1]
    graph = Graph(args)
    payloads = {}
    for value in values:
        size = 10 ** chance.uniform(2, 5.5)
        packed = {"zstd": size * chance.uniform(0.3, 1)} | (
            {"pixels": size / 8} if value == ("input", 0) else {}
        )
        payloads[value] = Payload(size, packed, value[0] == "input")

    def speeds():
        return {
            name: CodecSpeed(encode_ms_per_mb=chance.uniform(0, 99), decode_ms_per_mb=chance.uniform(0, 99))
            for name in ("zstd", "pixels")
        }

    device, server = ({layer: 10 ** chance.uniform(-1, top) for layer in graph.layers} for top in (2.5, 1.5))
    return Costs(graph, machine(device, speeds()), machine(server, speeds()), payloads)


def price(costs, goal, link, device, codec):
    """One plan's cost, straight from the definition and without the planner's code."""
    graph = costs.graph
    compute, up, wait, down = power_on(link, goal.power_w) if goal.objective == "energy" else (1, 1, 1, 1)
    remote = [layer for layer in graph.layers if layer not in device]
    total = compute * sum(costs.device.layer_ms[layer] for layer in graph.layers if layer in device)
    if not remote:
        return total
    total += wait * (link.rtt_ms + sum(costs.server.layer_ms[layer] for layer in remote))
    for value in {value for layer in remote for value in graph.args[layer] if value[0] in device}:
        payload = costs.payloads[value]
        if goal.keep_input and payload.exposes_input:
            return math.inf
        used = "zstd" if codec == "pixels" and "pixels" not in payload.packed_bytes else codec
        total += up * payload.packed_bytes.get(used, payload.size_bytes) * 8e-3 / link.bandwidth_mbps
        if used != "raw":
            coding = (
                compute * costs.device.codecs[used].encode_ms_per_mb
                + wait * costs.server.codecs[used].decode_ms_per_mb
            )
            total += coding * payload.size_bytes / 1e6
    for value in {value for value in graph.outputs if value[0] in remote}:
        payload = costs.payloads[value]
        packs = codec != "raw" and payload.size_bytes >= 65536
        total += (
            down * (payload.packed_bytes["zstd"] if packs else payload.size_bytes) * 8e-3 / link.downlink_mbps
        )
        coding = (
            compute * costs.device.codecs["zstd"].decode_ms_per_mb
            + wait * costs.server.codecs["zstd"].encode_ms_per_mb
        )
        total += packs * coding * payload.size_bytes / 1e6
    return total


def valid_device_sets(graph):
    for picks in itertools.product([False, True], repeat=len(graph.layers)):
        device = {"input", *itertools.compress(graph.layers, picks)}
        if all(value[0] in device for layer in device for value in graph.args[layer]):
            yield device


def test_the_plan_equals_brute_force_on_random_dags():
    not_prefixes = 0
    for seed in range(400):
        chance = random.Random(seed)
        costs = random_costs(chance)
        graph = costs.graph
        link = Link(
            bandwidth_mbps=10 ** chance.uniform(0, 2.5), rtt_ms=chance.uniform(0, 30), downlink_mbps=50
        )
        goal = Goal(
            objective=chance.choice(["latency", "latency", "energy"]),
            power_w=5,
            keep_input=chance.random() < 0.3,
            earliest_cut=chance.choice([None, None, graph.layers[0]]),
        )
        best = min(
            price(costs, goal, link, device, codec)
            for device in valid_device_sets(graph)
            if goal.earliest_cut in (None, *device)
            for codec in ("raw", "zstd", "pixels")
        )
        plan = make_plan(Planner(costs, goal), Conditions(link))
        assert price(costs, goal, link, resolve_cut(graph, plan.cut).device, plan.codec) == pytest.approx(
            best
        ), seed
        claimed = plan.predicted_ms.total if goal.objective == "latency" else plan.estimated_energy_j * 1000
        assert claimed == pytest.approx(best), seed
        assert resolve_cut(graph, plan.layer_states).key == plan.cut, seed
        not_prefixes += "+" in plan.cut
    assert not_prefixes > 20


def chain(trials=None, offered=None):
    names = ["input", "a", "b", "c", "output"]
    graph = Graph({"input": []} | {after: [(before, 0)] for before, after in itertools.pairwise(names)})
    sizes = {"input": 50_000, "a": 400_000, "b": 100_000, "c": 100}
    return Costs(
        graph,
        machine({"a": 20, "b": 20, "c": 200}),
        machine({"a": 20, "b": 20, "c": 40}),
        {(name, 0): Payload(size, {}, name == "input") for name, size in sizes.items()},
        {"a": 1e6, "b": 2e6, "c": 50e6},
        calibration=trials and Calibration(fingerprint="", metric="top1", samples=400, trials=trials),
        offered=offered,
    )


def plan(costs, link="wifi", **goal):
    return make_plan(Planner(costs, Goal(**goal)), Conditions(LINKS[link]))


def test_end_cuts_compete_on_equal_terms_and_are_always_listed():
    assert plan(chain(), "3g").cut == "output"
    best = plan(chain(), "wifi")
    assert best.cut == "input" and "output" in [choice.cut for choice in best.runners_up]
    assert best.layer_states == {"input": 1, "a": 2, "b": 2, "c": 2}


def test_throughput_balances_the_stages():
    best = plan(chain(), "lan", objective="throughput")
    assert (best.cut, best.frames_per_s) == ("b", pytest.approx(25))


def test_limits_move_the_cut_and_the_reason_names_them():
    private = plan(chain(), keep_input=True)
    assert private.cut == "b" and "ruled out by keep_input" in private.reason
    assert plan(chain(), "3g", max_memory_mb=10).cut == "input"
    assert plan(chain(), "lan", earliest_cut="b").cut == "b"
    assert plan(chain(offered=["input", "a", "output"]), "lan", earliest_cut="b").cut == "output"


def test_where_nothing_fits_the_binding_limit_and_the_nearest_plan_are_named():
    with pytest.raises(NoPlan, match=r"max_memory_mb=0.5.*the cut 'a', needs 1.45 MB"):
        plan(chain(), keep_input=True, max_memory_mb=0.5)
    with pytest.raises(UnknownCut, match="Did you mean 'output'"):
        plan(chain(), earliest_cut="outptu")


def test_a_lossy_codec_is_chosen_only_where_its_lower_bound_meets_the_budget():
    def trial(codec, size, low):
        return Trial(
            cut="b",
            codec=codec,
            sent_bytes=size,
            reply_bytes=100,
            observed=1,
            agreement=0.999,
            low=low,
            high=1,
        )

    costs = chain([trial("q4", 8000, 0.985), trial("q6", 14000, 0.995)])
    assert plan(costs, "4g").codec == "raw"
    assert plan(costs, "4g", min_agreement=0.99).codec == "q6"
    assert plan(costs, "4g", min_agreement=0.95).codec == "q4"
    assert plan(costs, "4g", min_agreement=0.999).codec == "raw"
    assert "cutline calibrate" in plan(chain(), min_agreement=0.99).reason


def test_a_busy_server_moves_work_to_the_device():
    assert Planner(chain(), Goal()).best(Conditions(LINKS["lan"], queue_ms=500)).first.cut == "output"


@pytest.mark.parametrize("rate", [0, -1, math.inf, math.nan])
def test_a_rate_must_be_finite_and_positive(rate):
    with pytest.raises(BadOption, match="bandwidth_mbps must be a finite rate above zero"):
        resolve_link(None, rate, 10)


def test_a_long_tangle_gets_the_plan_that_a_flow_over_all_of_it_gives():
    """Too long for brute force, and long enough for most layers to be merged before the flow."""
    not_prefixes = 0
    for seed in range(40):
        chance, args = random.Random(seed), {"input": []}
        for number in range(60):
            args[f"n{number}"] = [(name, 0) for name in set(chance.choices(list(args)[-5:], k=2))]
        feeding = {value[0] for used in args.values() for value in used}
        graph = Graph(args | {"output": [(name, 0) for name in args if name not in feeding]})
        sizes = {name: 10 ** chance.uniform(3, 5) if name in feeding else 10 for name in args} | {
            "input": 5e5
        }
        device, server = ({layer: chance.uniform(0, top) for layer in graph.layers} for top in (9, 6))
        costs = Costs(
            graph,
            machine(device),
            machine(server),
            {(name, 0): Payload(size) for name, size in sizes.items()},
        )
        link = Link(bandwidth_mbps=10 ** chance.uniform(0.5, 2.5), rtt_ms=0, downlink_mbps=1e9)
        network = nx.DiGraph()
        for layer in graph.layers:
            network.add_edge("input", layer, capacity=round(server[layer] * 1e9))
            network.add_edge(layer, "server", capacity=round(device[layer] * 1e9))
            for name, _ in args[layer]:
                network.add_edge(name, ("sent", name), capacity=round(link.upload_ms(sizes[name]) * 1e9))
                network.add_edges_from([(("sent", name), layer), (layer, name)])
        plan = make_plan(Planner(costs, Goal()), Conditions(link))
        best = nx.minimum_cut_value(network, "input", "server") / 1e9
        assert plan.predicted_ms.total == pytest.approx(best), seed
        not_prefixes += "+" in plan.cut
    assert not_prefixes > 10


def test_http_is_charged_once_whether_a_round_trip_is_named_or_measured():
    costs = chain()
    costs = replace(costs, device=replace(costs.device, call_ms=8), server=replace(costs.server, call_ms=2))
    remote = Planner(costs, Goal(), resolve_cut(costs.graph, "input")).best(Conditions(LINKS["wifi"]))
    named = plan_times(remote, Conditions(Link(bandwidth_mbps=20, rtt_ms=10)))
    measured = plan_times(remote, Conditions(Link(bandwidth_mbps=20, rtt_ms=15), is_measured=True))
    assert (named.encode_ms, named.server_ms) == (8, 82)
    assert measured.total_ms == pytest.approx(named.total_ms)
