"""A bench's picture: measured against predicted time per cut, and the best plan across bandwidths."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.planner import Planner
from dag.planning.timing import Conditions, plan_times
from shared.errors import BadOption, require
from shared.options import Link

if TYPE_CHECKING:
    from cutline.measure.bench import Row, Scenario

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
    kind: str,
) -> bytes:
    columns = len(scenarios) if len(scenarios) <= 3 else 2
    lines = -(-len(scenarios) // columns)
    per_link = [[row for row in rows if row["link"] == scenario.name] for scenario in scenarios]
    bars_inches = lines * (1.0 + 0.25 * max(map(len, per_link))) + 0.4
    with require("matplotlib", "plot").rc_context(_STYLE):
        figure = require("matplotlib.figure", "plot").Figure((14, bars_inches + 3.9), layout="constrained")
        slowdown = conditions(scenarios[0].link).device_factor
        device = f", for an emulated device {slowdown:g} times slower than the one measured" * (slowdown != 1)
        figure.suptitle(
            f"{planner.costs.model}: latency by cut{device}", x=0.01, ha="left", size=15, weight="bold"
        )
        above, below = figure.subfigures(2, height_ratios=(bars_inches, 3.5), hspace=0.04)
        for number, (scenario, own) in enumerate(zip(scenarios, per_link, strict=True), 1):
            axes = above.add_subplot(lines, columns, number)
            _draw_cuts(axes, scenario, own)
        above.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(_STAGES) + 1)
        _draw_sweep(below.add_subplot(), scenarios, planner, conditions)
        picture = io.BytesIO()
        figure.savefig(picture, format=kind, dpi=100)
    return picture.getvalue()


def _short(name: str) -> str:
    return name if len(name) <= 26 else f"…{name[-25:]}"


def _draw_cuts(axes: Any, scenario: Scenario, rows: Sequence[Row]) -> None:
    places, left = np.arange(len(rows)), np.zeros(len(rows))
    for stage, colour in _STAGES.items():
        times = np.array([row[f"{stage}_ms"] for row in rows])
        axes.barh(places, times, 0.7, left, color=colour, label=stage.replace("_", " "))
        left = left + times
    predicted = np.array([row["predicted_ms"] for row in rows], dtype=float)  # NaN where there is none
    axes.plot(predicted, places, "D", color=_INK, mec="white", ms=6.5, label="predicted")
    ends = np.fmax(left, predicted)
    axes.set_yticks(places, [_short(row["cut"]) for row in rows])
    for place, row, label in zip(places, rows, axes.get_yticklabels(), strict=True):
        weight = "bold" if row["chosen"] else "normal"
        label.set_fontweight(weight)
        total_ms = row["p50_ms" if row["redo_share"] is None else "mean_ms"]
        text = f"{total_ms:,.{total_ms < 10:d}f}" + "  chosen" * row["chosen"]
        axes.annotate(
            text, (ends[place], place), (7, -0.5), textcoords="offset points", va="center", weight=weight
        )
    link, drafts = scenario.link, " (for a draft, mean)" * any(row["redo_share"] is not None for row in rows)
    axes.set_title(f"{scenario.name}: {link.bandwidth_mbps:.4g} Mbit/s, RTT {link.rtt_ms:g} ms")
    axes.set(xlim=(0, ends.max() * 1.22), ylim=(len(rows) - 0.4, -0.6), xlabel=f"measured median{drafts}, ms")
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
    ceiling = max(best) * 1.7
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
            cut if (cut, codec) == (OUTPUT, "raw") else f"{_short(cut)}, {codec}",
            np.sqrt(start * end),
        )
        if len(span) > len(label) + 4:  # a step of the sweep is about as wide as a character
            axes.text(middle, ceiling * 0.04, f"cut: {label}", ha="center", weight="bold")
        elif len(span) > 1:
            axes.text(middle, ceiling * 0.97, label, ha="center", va="top", weight="bold", rotation=90)
    axes.set_title(f"The best plan across bandwidths, predicted at RTT {rtt_ms:g} ms")
    axes.set(xscale="log", xlim=sweep[[0, -1]], ylim=(0, ceiling), xlabel="bandwidth, Mbit/s", ylabel="ms")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.grid(axis="y")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, ncols=3)
