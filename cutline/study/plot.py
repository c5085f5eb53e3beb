"""A bench's picture: measured against predicted time per cut, bytes per cut, and the best plan across bandwidths."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cutline.study.links import Scenario
from cutline.study.rig import Row, time_of
from dag.graph.cuts import block_names
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.planner import Planner
from dag.planning.timing import Conditions, plan_times
from shared.errors import BadOption, require
from shared.options import Link

_FORMATS = ("png", "svg", "pdf")
_INK, _DIM = "#1c2330", "#5d6778"
_STAGES = {  # the page's colours
    "device": "#0072b2",
    "encode": "#56b4e9",
    "upload": "#e69f00",
    "round_trip": "#a3abb8",
    "queue": "#cc79a7",
    "server": "#009e73",
    "download": "#d55e00",
}
_STYLE = {
    "font.size": 10.5,
    "text.parse_math": False,  # a layer's name may hold a dollar sign
    "text.color": _INK,
    "axes.titlelocation": "left",
    "axes.titlesize": 11.5,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#a3abb8",
    "axes.labelcolor": _DIM,
    "axes.axisbelow": True,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.14,
    "grid.color": "#e6e9ee",
    "xtick.color": _DIM,
    "legend.frameon": False,
}


def plot_format(path: Path) -> str:
    """Also checks for matplotlib, so that neither fault waits for the end of a long measurement."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in _FORMATS or path.is_dir():
        raise BadOption(f"--plot cannot write {path}. Name a file that ends in .{', .'.join(_FORMATS)}.")
    require("matplotlib", "plot")
    return kind


def draw(
    rows: Sequence[Row],
    scenarios: Sequence[Scenario],
    planner: Planner,
    conditions: Callable[[Link], Conditions],
    slowdown: float,
    kind: str,
) -> bytes:
    columns = len(scenarios) if len(scenarios) <= 3 else 2
    lines = -(-len(scenarios) // columns)
    per_link = [[row for row in rows if row["link"] == scenario.name] for scenario in scenarios]
    bars_inches = lines * (1.0 + 0.25 * max(map(len, per_link))) + 0.4
    lower_inches = max(3.5, 1.0 + 0.25 * len(per_link[0]))
    with require("matplotlib", "plot").rc_context(_STYLE):
        figure = require("matplotlib.figure", "plot").Figure(
            (14, bars_inches + lower_inches + 0.4), layout="constrained"
        )
        device = f", for an emulated device {slowdown:g} times slower than the one measured" * (slowdown != 1)
        figure.suptitle(
            f"{planner.costs.model}: latency by cut{device}", x=0.01, ha="left", size=15, weight="bold"
        )
        above, below = figure.subfigures(2, height_ratios=(bars_inches, lower_inches), hspace=0.04)
        for number, (scenario, own) in enumerate(zip(scenarios, per_link, strict=True), 1):
            axes = above.add_subplot(lines, columns, number)
            _draw_cuts(axes, scenario, own)
        above.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(_STAGES) + 1)
        sizes, sweep = below.subplots(1, 2, width_ratios=(1, 2.6))
        _draw_bytes(sizes, scenarios[0], per_link[0])
        _draw_sweep(sweep, scenarios, planner, conditions)
        picture = io.BytesIO()
        figure.savefig(picture, format=kind, dpi=100)
    return picture.getvalue()


def _short(name: str) -> str:
    return name if len(name) <= 26 else f"…{name[-25:]}"


def _draw_cuts(axes: Any, scenario: Scenario, rows: Sequence[Row]) -> None:
    """A cut that was not run is pale, and may run off the scale."""
    places, left = np.arange(len(rows)), np.zeros(len(rows))
    is_run = np.array([row["measured"] for row in rows])
    for stage, colour in _STAGES.items():
        times = np.array([row[f"{stage}_ms"] for row in rows])
        axes.barh(
            places[is_run], times[is_run], 0.7, left[is_run], color=colour, label=stage.replace("_", " ")
        )
        axes.barh(places[~is_run], times[~is_run], 0.7, left[~is_run], color=colour, alpha=0.3)
        left = left + times
    predicted = np.array([row["predicted_ms"] for row in rows], dtype=float)  # NaN where there is none
    axes.plot(predicted[is_run], places[is_run], "D", color=_INK, mec="white", ms=6.5, label="predicted")
    ends = np.fmax(left, predicted)
    widest = min(ends.max(), 3 * ends[is_run].max())
    axes.set_yticks(places, [_short(row["cut"]) for row in rows])
    for place, row, label in zip(places, rows, axes.get_yticklabels(), strict=True):
        weight, total_ms = "bold" if row["chosen"] else "normal", time_of(row)
        label.set_fontweight(weight)
        text = f"{total_ms:,.{total_ms < 10:d}f}" + "  chosen" * row["chosen"]
        style = {"weight": weight, "color": _INK if row["measured"] else _DIM, "va": "center"}
        axes.annotate(text, (min(ends[place], widest), place), (7, -0.5), textcoords="offset points", **style)
    drafts = " (for a draft, mean)" * any(row["redo_share"] is not None for row in rows)
    legend = f"measured median{drafts}, ms" + "; pale is predicted" * (not is_run.all())
    axes.set_title(str(scenario))
    axes.set(xlim=(0, widest * 1.25), ylim=(len(rows) - 0.4, -0.6), xlabel=legend)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _draw_bytes(axes: Any, scenario: Scenario, rows: Sequence[Row]) -> None:
    sizes_kb = [row["bytes_sent"] / 1e3 for row in rows]
    bars = axes.barh(
        range(len(rows)),
        sizes_kb,
        0.7,
        color=_STAGES["upload"],
        tick_label=[_short(row["cut"]) for row in rows],
    )
    axes.bar_label(bars, [f"{kb:,.{0 < kb < 10:d}f}" for kb in sizes_kb], padding=4)
    axes.set_title(f"Bytes sent on {_short(scenario.name)}")
    axes.set(
        xlim=(0, max(*sizes_kb, 1) * 1.25),
        ylim=(len(rows) - 0.4, -0.6),
        xlabel="kB, with each cut's best codec",
    )
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _draw_sweep(
    axes: Any, scenarios: Sequence[Scenario], planner: Planner, conditions: Callable[[Link], Conditions]
) -> None:
    """The round trip is held at that of the middle link."""
    rates = [scenario.link.bandwidth_mbps for scenario in scenarios]
    rtt_ms = sorted(scenario.link.rtt_ms for scenario in scenarios)[(len(scenarios) - 1) // 2]
    sweep = np.geomspace(min(0.3, *rates), max(1000, *rates), 120)
    nows = [conditions(Link(bandwidth_mbps=rate, rtt_ms=rtt_ms)) for rate in sweep]
    plans = [planner.best(now) for now in nows]
    best = [plan_times(plan, now).total_ms for plan, now in zip(plans, nows, strict=True)]
    ceiling, names = max(best) * 1.7, block_names(planner.costs.graph)
    for cut, label, stage in (
        (OUTPUT, "all on the device", "device"),
        (INPUT, "all on the server", "server"),
    ):
        if ends := [end for end in planner.ends() if end.first.cut == cut]:
            times = [min(plan_times(end, now).total_ms for end in ends) for now in nows]
            label += ", exactly" * (planner.goal.min_agreement is not None)
            axes.plot(sweep, times, "--", color=_STAGES[stage], lw=1.8, label=label, zorder=3)
            ceiling = max(ceiling, min(times) * 1.3)
    axes.plot(sweep, best, color="#e69f00", lw=5, label="best plan", solid_capstyle="butt")
    runs = itertools.groupby(
        range(len(sweep)), lambda at: (plans[at].first.cut, plans[at].first.summary().label)
    )
    for number, ((cut, codec), run) in enumerate(runs):
        span = list(run)
        start, end = sweep[span[0]], sweep[min(span[-1] + 1, len(sweep) - 1)]
        axes.axvspan(start, end, color="#f1f3f6", alpha=number % 2, lw=0, zorder=0)
        label, middle = (
            cut if (cut, codec) == (OUTPUT, "raw") else f"{_short(names.get(cut, cut))}, {codec}",
            np.sqrt(start * end),
        )
        if len(span) > 1.4 * (len(label) + 4):  # a character is about this many steps of the sweep wide
            axes.text(middle, ceiling * 0.04, f"cut: {label}", ha="center", weight="bold")
        elif len(span) > 1:
            axes.text(middle, ceiling * 0.97, label, ha="center", va="top", weight="bold", rotation=90)
    axes.set_title(f"From these times, at RTT {rtt_ms:g} ms")
    axes.set(xscale="log", xlim=sweep[[0, -1]], ylim=(0, ceiling), xlabel="bandwidth, Mbit/s", ylabel="ms")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.grid(axis="y")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, ncols=3)
