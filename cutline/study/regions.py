"""The map of the best plan over the link's bandwidth and the device's speed."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cutline.study.links import Scenario
from cutline.study.plot import INK, Panel, short
from cutline.study.predictor import Predictor
from cutline.study.rows import Row
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.report import in_words
from dag.planning.timing import Conditions
from shared.errors import require
from shared.options import Link

_MBPS, _SLOWDOWNS = (0.3, 1000), (0.3, 100)  # the least that the axes span
_CELLS = 64  # along each axis
_SEARCHED = 7  # every cut is searched only at every seventh cell, and at the links
_SHADES = {OUTPUT: "Blues", INPUT: "Greens"}


class Regions(NamedTuple):
    """The best plan in each cell of a grid."""

    rates_mbps: np.ndarray
    slowdowns: np.ndarray
    best: np.ndarray  # the best plan in words, by slowdown and rate
    cuts: dict[str, str]  # of each of those plans


def find_regions(predictor: Predictor, scenarios: Sequence[Scenario], names: Mapping[str, str]) -> Regions:
    """Predicts the best plan in each cell. The round trip follows the links', so that each lies on the map as it is."""
    planner = predictor.planner
    links = sorted((one.link for one in scenarios), key=lambda link: link.bandwidth_mbps)
    marked, asked = [link.bandwidth_mbps for link in links], predictor.what_if.slowdown
    rates, slowdowns = (
        np.union1d(np.geomspace(min(low, min(own) / 2), max(high, max(own) * 2), _CELLS), own)
        for (low, high), own in ((_MBPS, marked), (_SLOWDOWNS, [asked]))
    )

    def conditions(rate: float) -> Conditions:
        nearest = min(links, key=lambda link: abs(np.log(link.bandwidth_mbps / rate)))
        rtt_ms = np.interp(np.log(rate), np.log(marked), [link.rtt_ms for link in links])
        return predictor.conditions(
            Link(bandwidth_mbps=rate, rtt_ms=rtt_ms, downlink_mbps=nearest.downlink_mbps)
        )

    by_rate = list(map(conditions, rates))
    nows = [[replace(now, device_factor=slower) for now in by_rate] for slower in slowdowns]
    searched = [now for line in nows[::_SEARCHED] for now in line[::_SEARCHED]]
    winners = map(planner.best, [*map(predictor.conditions, links), *searched])
    plans = list({str([one.summary() for one in plan.passes]): plan for plan in winners}.values())
    words = [in_words(plan.first.summary(), names) for plan in plans]
    best = [[words[np.argmin([planner.score(plan, now) for plan in plans])] for now in line] for line in nows]
    cuts = {one: plan.first.cut for one, plan in zip(words, plans, strict=True)}
    return Regions(rates, slowdowns, np.array(best), cuts)


def map_panel(predictor: Predictor, chosen: Sequence[Row], names: Mapping[str, str]) -> Panel:
    """Returns the map as a panel. Each link's mark has the number of the plan in its `chosen` row."""
    rates, slowdowns, best, cuts = find_regions(predictor, [row.scenario for row in chosen], names)
    cuts = {words: cut for words, cut in cuts.items() if words in best} | {
        row.words: row.first.cut for row in chosen
    }
    plans = sorted(cuts, key=lambda words: (-len(predictor.cut(cuts[words]).device), words))
    families = [_SHADES.get(cuts[words], "Oranges") for words in plans]
    colours = [
        require("matplotlib", "plot").colormaps[name](
            0.12 + 0.55 * (families[:at].count(name) + 0.5) / families.count(name)
        )
        for at, name in enumerate(families)
    ]
    labels = [textwrap.fill(short(f"{at + 1}: {words}", 150), 58) for at, words in enumerate(plans)]
    faster = predictor.what_if.server_speedup

    def draw(axes: Any) -> None:
        numbers = np.vectorize(plans.index)(best)
        is_free = abs(np.log(slowdowns / predictor.what_if.slowdown)) > 1.25  # of the links' marks and names
        axes.pcolormesh(rates, slowdowns, np.array(colours)[numbers], rasterized=True)
        for at, label in enumerate(labels):
            axes.fill([], [], color=colours[at], label=label)
            axes.contour(rates, slowdowns, 1.0 * (numbers == at), [0.5], colors="white", linewidths=1)
            if len(cells := np.argwhere((numbers == at) & is_free[:, None])) > _CELLS // 4:
                y, x = cells[np.linalg.norm(cells - cells.mean(0), axis=1).argmin()].clip(1, _CELLS - 2)
                axes.text(rates[x], slowdowns[y], at + 1, ha="center", va="center", size=9)
        for place, row in enumerate(chosen):
            one = row.scenario
            point, at = (one.link.bandwidth_mbps, row.what_if.slowdown), plans.index(row.words)
            mark = {"boxstyle": "circle,pad=0.2", "fc": colours[at], "ec": INK}
            axes.text(*point, at + 1, bbox=mark, ha="center", va="center", weight="bold", zorder=4)
            name, side = f"{short(one.name, 16)}\n{one.link.rtt_ms:g} ms", (-1) ** place
            axes.annotate(
                name,
                point,
                (0, 22 * side),
                textcoords="offset points",
                ha="center",
                va="center",
                weight="bold",
            )
        axes.set(xscale="log", xlim=rates[[0, -1]], yscale="log", ylim=slowdowns[[0, -1]])
        axes.set_ylabel("the device is this many times slower")
        axes.set_xlabel(
            "bandwidth, Mbit/s\nCircles are the links' verdicts. The round trip is that of\n"
            "each link at its circle, and is interpolated between them."
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
        axes.figure.legend(loc="outside lower left", handlelength=1)

    server = f"{faster:g} times faster" if faster != 1 else "as measured"
    title = f"The best plan for {predictor.goal.objective}, as predicted\nwith the server {server}"
    return Panel(title, 4.6 + 0.2 * "\n".join(labels).count("\n"), draw)
