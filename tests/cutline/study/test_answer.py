"""The verdicts, the tables, the CSV and the charts of a study agree, on made-up costs and made-up measurements."""

import base64
import csv
import re
from dataclasses import replace
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pytest

from cutline.cli import show
from cutline.cli.study import _finish
from cutline.study.answer import Answer
from cutline.study.links import Scenario, scenarios_for
from cutline.study.plot import link_panel
from cutline.study.predictor import Predictor
from cutline.study.regions import find_regions
from cutline.study.rows import COLUMNS
from cutline.study.setup import Setup
from dag.graph.nodes import INPUT, OUTPUT, Graph
from dag.planning.costs import Costs, Machine, Payload
from dag.planning.timing import Times
from shared.messages import Engine
from shared.options import LINKS, ClientOptions, Link, WhatIf, build
from tests.dag.planning.test_drafts import LOCAL, REMOTE, costs_with, trial

NAMED = scenarios_for("3g,4g,wifi,lan", None, None, None)
DRAFTS = costs_with(LOCAL, REMOTE, trial("input", "jpeg90", 10_000), trial("a", "q4", 20_000))
GOALS = [{}, {"objective": "throughput"}, {"objective": "energy", "power_w": 5}]


def chain(sizes, device_ms=200, server_ms=50):
    """Layers of equal times. `sizes` has the bytes of the input and of each layer, by name."""
    names = list(sizes)
    graph = Graph({INPUT: []} | {b: [(a, 0)] for a, b in zip(names, [*names[1:], OUTPUT], strict=True)})
    machines = (
        Machine({Engine(): dict.fromkeys(names[1:], ms / len(names[1:]))}) for ms in (device_ms, server_ms)
    )
    payloads = {(name, 0): Payload(size, exposes_input=name == INPUT) for name, size in sizes.items()}
    return Costs(graph, *machines, payloads, model="net")


def study(costs, scenarios=NAMED, cuts=(), run=None, **options):
    """`run` gives the factor by which each stage of a row is found to be longer than it was predicted."""
    predictor = Predictor(costs, ClientOptions.of(**options), build(WhatIf, **options))
    predicted, rows = predictor.rows(scenarios, cuts), []
    for row in predicted if run else ():
        times = Times(*(ms * run(row) for ms in row.times))
        rows.append(
            replace(row, times=times, **dict.fromkeys(["mean_ms", "p50_ms", "p95_ms"], times.total_ms))
        )
    return Answer(predictor, scenarios, [*predicted, *rows], Setup("plan", {}))


def at(mbps, rtt_ms=50):
    return Scenario(f"{mbps}", Link(bandwidth_mbps=mbps, rtt_ms=rtt_ms))


def page(found, folder):
    found.save(folder / "report.html")
    return (folder / "report.html").read_text(encoding="utf-8")


def charts(html):
    return [base64.b64decode(one).decode() for one in re.findall(r"svg\+xml;base64,([^\"]*)", html)]


def drawn(panel):
    from matplotlib.figure import Figure

    panel.draw(axes := Figure(layout="constrained").subplots())
    return axes


def test_the_verdict_gives_the_bandwidth_at_which_the_ends_are_level():
    """The device takes 200 ms. The server takes 50 ms and a round trip of 50, so 100 kB must go in 100 ms."""
    slow, fast, close = study(chain({INPUT: 1e5, "net": 0}), [at(2), at(80), at(7.98)]).verdicts
    assert (slow.cut, slow.below_mbps, slow.gain_on_remote) == ("output", None, 2.5)
    assert (fast.cut, fast.above_mbps, fast.time_ms, fast.local_ms) == ("input", None, 110, 200)
    assert [slow.above_mbps, fast.below_mbps] == pytest.approx([8, 8], rel=0.04)
    assert close.cut == "output" and close.above_mbps > 7.98 and "round trip of 50 ms" in close.text


def test_a_faster_server_moves_the_cut_and_every_output_says_so(tmp_path):
    costs = chain({INPUT: 1e5, "net": 0}, server_ms=200)
    own, faster = (study(costs, [at(80)], server_speedup=times, slowdown=1.25) for times in (1, 10))
    assert [found.verdicts[0].time_ms for found in (own, faster)] == [250, 10 + 50 + 20]
    said = "with a device 1.25 times slower and a server 10 times faster"
    assert said in faster.summary[0] and "server \u00f710" in faster.details[0].headers
    assert {row["server_speedup"] for row in faster} == {10}
    faster.save(tmp_path / "a.svg")
    assert said in (tmp_path / "a.svg").read_text() and said in page(faster, tmp_path)


@pytest.mark.parametrize("goal", GOALS, ids=["latency", "throughput", "energy"])
@pytest.mark.parametrize("level", [None, 0.99])
@pytest.mark.parametrize("run", [None, lambda row: 3 if row.chosen else 1.1], ids=["plan", "overturned"])
def test_the_verdict_the_table_the_csv_and_the_chart_agree(goal, level, run, tmp_path):
    found = study(DRAFTS, run=run, min_agreement=level, slowdown=2, **goal)
    field, heading, unit = {
        None: ("total_ms", "total", "ms"),
        "throughput": ("frames_per_s", "frames/s", "frames/s"),
        "energy": ("estimated_energy_j", "est. J", "J"),
    }[goal.get("objective")]
    found.save(tmp_path / "rows.csv")
    saved = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [float(row[field]) for row in saved] == [row[field] for row in found]
    for verdict, table in zip(found.verdicts, found.details, strict=True):
        rows = {row["cut"]: row for row in found if row["link"] == verdict.link}
        costs = {cut: 1000 / row[field] if unit == "frames/s" else row[field] for cut, row in rows.items()}
        assert [cut for cut, row in rows.items() if row["chosen"]] == [verdict.cut]
        assert costs[verdict.cut] == pytest.approx(min(costs.values())) or "passed over" in verdict.text
        assert verdict.gain_on_local == pytest.approx(costs["output"] / costs[verdict.cut])
        assert verdict.gain_on_remote == pytest.approx(costs["input"] / costs[verdict.cut])
        assert verdict.basis == rows[verdict.cut]["basis"] == ("scaled" if run else "predicted")
        assert ("answers may differ" in verdict.text) == (rows[verdict.cut]["agreement"] < 1)
        assert goal.get("objective", "") in verdict.text
        cells = {line[0]: f"{line[table.headers.index(heading)]} {unit}" for line in table.lines}
        assert re.search(r"[\d,.]+ " + unit, verdict.text)[0] == cells[f"{verdict.cut} *"]
        assert set(re.findall(rf"\(([\d,.]+ {unit}),", verdict.text)) <= set(cells.values())
        axes = drawn(link_panel("", found._rows[verdict.link]))
        assert [text.get_text().partition("kB, ")[2] for text in axes.texts[1::2]] == [
            f"{cell} {verdict.basis}" for cell in cells.values()
        ]
        bars = np.max([patch.get_data().values[::2] for patch in axes.patches], axis=0)
        assert bars == pytest.approx(list(costs.values()), rel=0.01)
        assert verdict.plan in link_panel("", found._rows[verdict.link]).title
    assert (level is None) == all(row["agreement"] == 1 for row in found)


@pytest.mark.parametrize("goal", GOALS, ids=["latency", "throughput", "energy"])
def test_each_link_lies_in_the_region_of_its_own_verdict(goal):
    found = study(DRAFTS, min_agreement=0.99, slowdown=2, server_speedup=3, **goal)
    regions = find_regions(found._predictor, NAMED, {})
    line = regions.best[list(regions.slowdowns).index(2)]
    places = [list(regions.rates_mbps).index(link.bandwidth_mbps) for link in LINKS.values()]
    assert list(line[places]) == [verdict.plan for verdict in found.verdicts]
    assert len(set(regions.best.flat)) > 1


def test_a_run_that_overturns_the_planner_names_its_row_and_contradicts_no_other_link():
    """The server's calls take a fifth longer than predicted, which changes the answer at 9 Mbit/s."""
    links = [at(2), at(9), at(80), at(81, rtt_ms=10)]
    found = study(chain({INPUT: 1e5, "net": 0}), links, run=lambda row: 1.2 if row.cut == INPUT else 1)
    assert [verdict.cut for verdict in found.verdicts] == ["output", "output", "input", "input"]
    assert "expected the best to be all on the server, sending raw (227 ms, measured)" in found.summary[1]
    assert ["expected" in text for text in found.summary] == [False, True, False, False]
    assert [bool(one.below_mbps or one.above_mbps) for one in found.verdicts] == [False, False, False, True]


def test_the_best_inner_cut_is_listed_and_the_report_has_every_cut(tmp_path):
    sizes = {INPUT: 1e6} | {f"b{at // 40}.x@{at}": 1e3 if at == 333 else 1e6 for at in range(432)}
    costs = chain(sizes, server_ms=200)
    usual, every = (study(costs, NAMED[:1], cuts) for cuts in ((), ["all"]))
    assert "b8.x@333" in [row["cut"] for row in usual] and len(usual) < 10
    assert [row["cut"] for row in every] == [*list(sizes)[:-1], OUTPUT] and len(every) == 433
    assert all(row["memory_mb"] > 0 for row in every)
    listed = page(usual, tmp_path).partition("<h2>Every cut")[2].partition("</details>")[0]
    assert "433 rows" in listed and all(f">{name}<" in listed for name in list(sizes)[:-1])
    axes = drawn(link_panel("", every._rows["3g"]))
    assert len(axes.texts) < 24 and len(axes.patches[0].get_data().values[::2]) == 433


def test_every_cut_includes_those_that_a_limit_rules_out():
    found = study(chain({INPUT: 1, "a": 1e6, "b": 1e6, "c": 0}), NAMED[2:3], ["all"], earliest_cut="b")
    assert [(row["cut"], row["breaks"]) for row in found] == [
        ("input", "earliest_cut"),
        ("a", "earliest_cut"),
        ("b", None),
        ("output", None),
    ]
    assert found.verdicts[0].remote_ms is None and found.details[0].lines[1][0] == "(a)"


def test_a_named_cut_that_shows_the_input_never_wins_under_keep_input():
    costs = replace(chain({INPUT: 1e5, "a": 1, "b": 1e6, "c": 0}), leaks={("a", 0): ["x"]})
    found = study(costs, NAMED[3:], ["a"], run=lambda row: 1, keep_input=True)
    assert {row["cut"]: row["breaks"] for row in found}["a"] == "keep_input" and found.verdicts[0].cut != "a"


def test_the_report_of_a_draft_has_its_level_its_warnings_and_a_key(tmp_path):
    found = study(replace(DRAFTS, warnings=["It was busy."]), NAMED[:1], min_agreement=0.99, slowdown=5)
    text = unescape(page(found, tmp_path))
    verdict, key = text.partition('id="verdict"')[2].partition("</section>")[0], text.partition('id="key"')[2]
    assert all(words in verdict for words in ("may differ", "at least 99%", "5 times slower", "redone"))
    assert "It was busy." in text and "It was busy." in found.notes and "min_agreement=0.99" in text
    assert all(term in key for term in (*COLUMNS, "input", "output", "q6", "p50", "*", "scaled", "int8"))
    assert found.details[0].headers[:3] == ["cut", "codec", "total"]


def test_a_cut_that_was_not_run_and_looks_better_than_the_winner_is_named():
    predictor = Predictor(chain({INPUT: 1e5, "net": 0}), ClientOptions.of(), WhatIf())
    remote, local = predictor.rows(links := [at(80)])
    found = Answer(predictor, links, [replace(remote, p50_ms=300), local], Setup("plan", {}))
    assert "worth running all on the device (200 ms, predicted)" in found.summary[0]


@pytest.mark.parametrize("width", [60, 80, 200])
def test_a_narrow_terminal_gets_a_wide_table_in_pieces_with_no_figure_broken(width, capsys, monkeypatch):
    (table,) = study(DRAFTS, NAMED[:1], run=lambda row: 1, min_agreement=0.99, slowdown=5).details
    monkeypatch.setattr(show.out, "width", width)
    show.blocks(table)
    printed = capsys.readouterr().out
    assert all(cell in printed for line in (table.headers, *table.lines) for cell in line)
    assert max(map(len, printed.splitlines())) <= width and (printed.count(" cut ") > 1) == (width < 200)


def test_a_users_names_stay_text(tmp_path):
    name, link = "=<b>$x$--&\x07", Scenario("@<i>-->\x07", LINKS["lan"])
    found = study(replace(chain({INPUT: 1e8, name: 1, "z": 0}), model="<script>\x07"), [link])
    html = page(found, tmp_path)
    assert found.verdicts[0].cut == name and not re.search("<(script|i>|b>\\$)", html)
    found.save(tmp_path / "a.svg")
    for svg in (*charts(html), (tmp_path / "a.svg").read_text()):
        assert not {"b", "i", "script"} & {
            one.tag.rpartition("}")[2] for one in ElementTree.fromstring(svg).iter()
        }
    found.save(tmp_path / "a.csv")
    assert not any(
        cell.startswith(("=", "@")) for line in csv.reader((tmp_path / "a.csv").open()) for cell in line
    )


def test_the_files_are_written_even_if_the_reader_of_the_output_has_gone(tmp_path, monkeypatch):
    def closed_pipe(found):
        raise BrokenPipeError

    monkeypatch.setattr("cutline.cli.show.verdict_first", closed_pipe)
    with pytest.raises(BrokenPipeError):
        _finish(study(DRAFTS), {"csv": tmp_path / "rows.csv"}, None)
    assert (tmp_path / "rows.csv").read_text().startswith("link,cut,")
