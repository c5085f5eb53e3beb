"""A study's charts: how panels become a picture, and the panel that compares one link's cuts."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cutline.study.rows import Row
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.timing import STAGES, Times
from shared.errors import BadOption, require

INK, DIM = "#1c2330", "#5d6778"
_FORMATS = ("png", "svg", "pdf")
# The stages have the same colours on the server's page.
_COLOURS = ["#0072b2", "#56b4e9", "#e69f00", "#a3abb8", "#cc79a7", "#009e73", "#d55e00"]
_OVERLAPPING = (("device", "encode"), ("upload",), ("queue", "server"), ("download",))  # in a stream
_AXES = {
    "latency": "ms a call",
    "throughput": "ms in the slowest stage",
    "energy": "J a call, estimated",
}
_MOST_NAMED = 16  # of more cuts than this, only the best are named
_UNNAMED_LINES = 8  # the others share this many lines
_STYLE = {
    "font.size": 9.5,
    "text.parse_math": False,  # a layer's name may hold a dollar sign
    "text.color": INK,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#a3abb8",
    "axes.labelcolor": DIM,
    "legend.frameon": False,
}


class Panel(NamedTuple):
    """One chart, which can be drawn alone or beside others."""

    title: str
    height_inches: float
    draw: Callable[[Any], None]  # on matplotlib's axes


def plot_format(path: Path) -> str:
    """Returns the picture format that the path names. It raises if there is none, or if matplotlib is missing."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise BadOption(
            f"Cannot draw the charts in {path}. Name a file that ends in .{', .'.join(_FORMATS)}."
        )
    require("matplotlib", "plot")
    return kind


def picture(panels: Sequence[Panel], kind: str, title: str | None = None) -> bytes:
    """Draws panels two abreast below a title, or one alone at a width that a phone can show."""
    columns = min(len(panels), 2)
    heights = [max(one.height_inches for one in panels[at : at + 2]) for at in range(0, len(panels), 2)]
    with require("matplotlib", "plot").rc_context(_STYLE):
        size = (14, sum(heights) + 0.6) if title else (4.8, heights[0])
        figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
        figure.suptitle(
            textwrap.fill(short(title or "", 240), 120),
            x=0.01,
            ha="left",
            size=13,
            weight="bold",
            visible=bool(title),
        )
        cells = figure.subfigures(len(heights), columns, False, 0.04, 0.03, height_ratios=heights).flat
        for panel, cell in zip(panels, cells, strict=False):
            panel.draw(axes := cell.subplots())
            axes.set_title(
                "\n".join(
                    textwrap.fill(line, round(size[0] / columns * 9.4)) for line in panel.title.split("\n")
                )
            )
        figure.savefig(data := io.BytesIO(), format=kind, dpi=100)
    return data.getvalue()


def short(name: str, length: int) -> str:
    """Returns the end of a long name, without the characters that an SVG cannot hold."""
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= length else f"…{name[1 - length :]}"


def link_panel(title: str, rows: Sequence[Row]) -> Panel:
    """Returns a panel with a bar for each row, whose length is the objective's figure."""
    ranked = sorted(rows, key=lambda row: (not row.chosen, bool(row.breaks), not row.measured, row.cost))
    best = ranked if len(rows) <= _MOST_NAMED else ranked[: _MOST_NAMED // 2]
    named = np.array([row in best or row.first.cut in (INPUT, OUTPUT) for row in rows])
    lines = np.where(named, 1, _UNNAMED_LINES / max((~named).sum(), _UNNAMED_LINES * 4))
    title = f"{short(title, 80)}\nchosen: {short(ranked[0].words, 120)}"
    return Panel(title, 2 + 0.34 * lines.sum(), partial(_draw_bars, rows=rows, lines=lines))


def _parts(row: Row) -> np.ndarray:
    """Divides a row's cost among its stages. Measured medians need not add up, so they are stretched to it."""
    stages = dict(zip(STAGES, row.times, strict=True))
    if row.objective == "throughput":
        slowest = max(_OVERLAPPING, key=lambda together: sum(map(stages.__getitem__, together)))
        stages = {stage: ms * (stage in slowest) for stage, ms in stages.items()}
    elif row.objective == "energy" and row.power:
        stages = {stage: Times(**{f"{stage}_ms": ms}).energy_mj(row.power) for stage, ms in stages.items()}
    return np.array(list(stages.values())) * row.cost / (sum(stages.values()) or 1)


def _draw_bars(axes: Any, rows: Sequence[Row], lines: np.ndarray) -> None:
    """Draws each named row's text above its bar. Bars that are far behind run off the scale."""
    tops, is_run = lines.cumsum() - lines, np.array([row.measured for row in rows])
    edges = np.stack([tops + 0.58 * (lines == 1), tops + lines - 0.06 * (lines == 1)], 1).ravel()

    def bars(starts: np.ndarray, ends: np.ndarray, **style: Any) -> None:
        """Draws a bar for every row as one shape, which stays quick for hundreds of cuts."""
        starts, ends = (np.kron(side, [1, 0])[:-1] for side in (starts, ends))
        axes.stairs(ends, edges, baseline=starts, orientation="horizontal", fill=True, **style)

    ends = np.array(list(map(_parts, rows))).cumsum(1).T
    for stage, colour, start, end in zip(STAGES, _COLOURS, [0 * ends[0], *ends], ends, strict=False):
        if (end - start).max() > 1e-3 * ends[-1].min():
            bars(start, end, color=colour, label=stage.replace("_", " "))
    if is_run.any():
        bars(0 * ends[-1], ends[-1] * ~is_run, color="white", alpha=0.6)
    if is_run.any() and rows[0].objective == "latency":
        predicted = np.array([row.predicted_ms for row in rows], dtype=float)  # NaN where there is none
        axes.plot(
            predicted[is_run],
            (edges[::2] + edges[1::2])[is_run] / 2,
            "D",
            color=INK,
            mec="white",
            label="predicted",
        )
    for row, top in ((row, top) for row, top, line in zip(rows, tops, lines, strict=True) if line == 1):
        style = {"transform": axes.get_yaxis_transform(), "size": 8.5, "color": DIM if row.breaks else INK}
        style["weight"] = "bold" if row.chosen else "normal"
        label = f" {row.label}"[:22]
        axes.text(0.01, top + 0.48, short(row.cut, 32 - len(label)) + label, **style)
        ending = "ruled out" if row.breaks else f"{row.score} {row.basis}"
        axes.text(1, top + 0.48, f"{row.bytes_sent / 1e3:,.0f} kB, {ending}", ha="right", **style)
    shown = [row.cost * (4 if row.measured or row.chosen else row.first.cut == OUTPUT) for row in rows]
    widest = min(ends[-1].max(), max(shown))
    unit = _AXES[rows[0].objective] + "; long bars are cut off" * bool(ends[-1].max() > widest * 1.1)
    axes.set(xlim=(0, widest * 1.1), ylim=(lines.sum(), 0), yticks=[], xlabel=unit)
    axes.figure.legend(loc="outside lower center", ncols=4, columnspacing=1, handlelength=1)
