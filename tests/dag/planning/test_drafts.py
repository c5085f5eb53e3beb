"""Planning with drafts, on made-up costs: two layers of 100 ms on the device and 20 ms on the server, a third in int8."""

import copy
from dataclasses import replace

import pytest

from dag.graph.cuts import resolve_cut
from dag.graph.nodes import Graph
from dag.planning.costs import Costs, Machine, Payload
from dag.planning.planner import Planner
from dag.planning.report import make_plan
from dag.planning.timing import Conditions
from shared.calibration import Calibration, Drift, Precisions, Threshold, Trial
from shared.messages import Engine
from shared.options import Goal, Link

GRAPH = Graph({"input": [], "a": [("input", 0)], "b": [("a", 0)], "output": [("b", 0)]})
CHECKS = [
    Threshold(0, 0, 12, 0.04, 0.06),
    Threshold(0.2, 0.1, 2, 0.005, 0.0095),
    Threshold(0.4, 0.2, 0, 0.002, 0.004),
]


def trial(cut, codec, sent_bytes, checks=CHECKS, **precisions):
    figures = {
        "observed": 0.97,
        "agreement": 1 - checks[0].miss_rate,
        "low": 1 - checks[0].most_missed,
        "high": 1,
    }
    return Trial(
        cut=cut,
        codec=codec,
        sent_bytes=sent_bytes,
        reply_bytes=0,
        checks=checks,
        precisions=Precisions(**precisions),
        **figures,
    )


def machine(**times):
    return Machine({Engine("onnx", precision): layer_ms for precision, layer_ms in times.items()})


def costs_with(*trials):
    calibration = Calibration(fingerprint="", metric="top1", samples=400, rows=400, scores=0, trials=trials)
    payloads = {
        ("input", 0): Payload(100_000, exposes_input=True),
        ("a", 0): Payload(200_000),
        ("b", 0): Payload(0),
    }
    device, server = (
        machine(float32={"a": ms, "b": ms}, int8={"a": less, "b": less})
        for ms, less in ((100, 100 / 3), (20, 5))
    )
    return Costs(GRAPH, device, server, payloads, {"a": 1e6, "b": 1e6}, calibration=calibration, by_row=True)


LOCAL, REMOTE = trial("output", "raw", 0, device="int8"), trial("input", "raw", 0, server="int8")


def plan(costs, mbps, cut=None, rows=1, slowdown=1, **goal):
    now = Conditions(Link(bandwidth_mbps=mbps, rtt_ms=10), 0, slowdown, size_factor=rows, rows=rows)
    return make_plan(Planner(costs, Goal(**goal), cut and resolve_cut(GRAPH, cut)), now)


def test_the_expected_time_includes_the_best_redo():
    slow, quick = (plan(costs_with(LOCAL), mbps, min_agreement=0.99) for mbps in (1, 8))
    assert (slow.cut, slow.device_precision, slow.redo.cut, slow.redo_share) == (
        "output",
        "int8",
        "output",
        pytest.approx(0.1),
    )
    assert slow.predicted_ms.total == pytest.approx(200 / 3 + 0.1 * 200)
    assert (quick.redo.cut, quick.bytes_sent) == ("input", 10_000)
    assert quick.predicted_ms.total == pytest.approx(200 / 3 + 0.1 * (100 + 10 + 40))


def test_each_level_gets_the_smallest_margin_that_meets_it():
    plans = [plan(costs_with(LOCAL), 1, min_agreement=level) for level in (0.9, 0.99, 0.995, 0.999, None)]
    assert [(p.device_precision, p.redo and p.redo.margin) for p in plans] == [
        ("int8", None),
        ("int8", 0.2),
        ("int8", 0.4),
        ("float32", None),
        ("float32", None),
    ]


def test_a_draft_that_is_a_little_slower_and_seldom_redone_wins_unless_energy_counts():
    seldom = [CHECKS[0], Threshold(0.2, 0.01, 2, 0.005, 0.0095)]
    costs = costs_with(trial("input", "jpeg90", 10_000), trial("input", "jpeg95", 22_000, seldom))
    costs = replace(costs, device=machine(float32={"a": 500, "b": 500}))
    best = plan(costs, 1, min_agreement=0.99)
    assert best.codec == "jpeg95" and f"takes {best.predicted_ms.total:.1f} ms" in best.reason
    assert plan(costs, 1, min_agreement=0.99, objective="energy", power_w=5).codec == "jpeg90"


def test_a_redo_on_the_server_costs_no_trip():
    best = plan(costs_with(REMOTE), 80, min_agreement=0.99)
    assert best.redo.on_server and best.bytes_sent == 100_000
    assert best.predicted_ms.total == pytest.approx(10 + 10 + 10 + 0.1 * 40)


def test_a_device_that_holds_only_the_head_may_redo_with_a_finer_codec_within_the_same_budget():
    surer = trial("a", "q6", 20_000, [Threshold(0, 0, 0, 0.002, 0.005)])
    costs = costs_with(trial("a", "q2", 5_000), surer)
    assert plan(costs, 0.3, cut="a", min_agreement=0.99).redo.cut == "output"
    best = plan(replace(costs, device=machine(float32={"a": 100})), 0.3, cut="a", min_agreement=0.99)
    assert (best.codec, best.redo.codec, best.redo.margin, best.bytes_sent) == ("q2", "q6", 0.4, 9_000)


def test_in_a_batch_any_close_row_costs_a_trip_and_only_it_costs_bytes():
    costs = costs_with(LOCAL)
    rowwise, whole = (
        plan(replace(costs, by_row=by_row), 8, rows=4, min_agreement=0.99) for by_row in (True, False)
    )
    assert rowwise.predicted_ms.round_trip == pytest.approx(10 * (1 - 0.9**4))
    assert (rowwise.bytes_sent, whole.bytes_sent) == (40_000, round(400_000 * (1 - 0.9**4)))


def test_a_redo_keeps_every_limit():
    costs = costs_with(LOCAL)
    assert plan(costs, 8, min_agreement=0.99, keep_input=True).redo.cut == "output"
    assert plan(costs, 8, min_agreement=0.99, earliest_cut="a").redo.cut == "output"
    assert plan(costs, 1, min_agreement=0.99, max_memory_mb=3).redo is None
    assert plan(costs, 1, min_agreement=0.99, max_memory_mb=5).memory_mb == pytest.approx(4.6)


def test_int8_that_is_slower_or_was_not_profiled_is_not_used():
    for times in ({"int8": {"a": 95, "b": 95}}, {}):
        best = plan(
            replace(costs_with(LOCAL), device=machine(float32={"a": 100, "b": 100}, **times)),
            1,
            min_agreement=0.99,
        )
        assert (best.device_precision, best.redo) == ("float32", None)


def test_a_slower_device_sends_its_work_away():
    own, slower = (plan(costs_with(), 2, slowdown=slowdown) for slowdown in (1, 5))
    assert (own.cut, slower.cut, slower.slowdown) == ("output", "input", 5)
    assert next(c for c in slower.runners_up if c.cut == "output").predicted_ms.total == 1000


@pytest.mark.parametrize("drift", [Drift(), Drift(1.7, 2.2), Drift(5, 40)], ids=str)
def test_a_recalibrated_planner_plans_as_a_new_one_would(drift):
    costs, goal = costs_with(LOCAL, REMOTE, trial("a", "q4", 9000)), Goal(min_agreement=0.99)
    old, now = Planner(costs, goal), Conditions(Link(bandwidth_mbps=8, rtt_ms=10))

    def findings(planner):
        return planner.plans(now), planner.best(now), planner.alone, planner.alone_ms, planner.exact

    before, calibration = findings(old), costs.calibration.drifted(drift)
    (new := copy.copy(old)).recalibrate(calibration)
    assert findings(new) == findings(Planner(replace(costs, calibration=calibration), goal))
    assert findings(old) == before
