"""A plan on a link with its figures. The verdicts, the tables, the CSV and the charts are all made from these rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutline.study.links import Scenario
from cutline.study.result import Record, Table, figure
from dag.graph.nodes import OUTPUT
from dag.planning.energy import Power
from dag.planning.plan import Plan
from dag.planning.report import in_words
from dag.planning.timing import Times
from shared.messages import PassSummary
from shared.options import Objective, WhatIf

AUTO = "auto"  # the cut and the codec of the adaptive client's row
_PUBLIC = (
    "mean_ms p50_ms p95_ms redo_share predicted_ms chosen device_precision server_precision slowdown measured "
    "server_speedup basis total_ms frames_per_s estimated_energy_j memory_mb agreement breaks"
)


@dataclass(frozen=True, kw_only=True)
class Row:
    """One plan on one link. If it was not run, it has predicted stages, and no mean or percentiles."""

    scenario: Scenario
    plan: Plan
    cut: str  # as the user knows it; `first.cut` is its key
    first: PassSummary
    objective: Objective
    what_if: WhatIf
    power: Power | None
    times: Times
    bytes_sent: int
    redo_share: float | None  # None for a plan that redoes nothing
    predicted_ms: float | None
    memory_mb: float | None
    agreement: float | None
    breaks: str | None  # the limit that rules it out
    planned: bool  # whether it is the planner's choice, which a run may overturn
    chosen: bool
    mean_ms: float | None = None
    p50_ms: float | None = None
    p95_ms: float | None = None

    @property
    def measured(self) -> bool:
        return self.p50_ms is not None

    @property
    def basis(self) -> str:
        """Where its times come from. They are scaled if a measured stage was multiplied for another machine."""
        is_scaled = self.what_if.slowdown != 1 or (self.what_if.server_speedup != 1 and self.times.server_ms)
        return "predicted" if not self.measured else "scaled" if is_scaled else "measured"

    @property
    def total_ms(self) -> float:
        """A call's time. A draft's is a mean, since a median would hide its redos."""
        return (self.p50_ms if self.redo_share is None else self.mean_ms) or self.times.total_ms

    @property
    def frames_per_s(self) -> float:
        return 1000 / max(self.times.slowest_ms, 1e-6)

    @property
    def estimated_energy_j(self) -> float | None:
        return self.times.energy_mj(self.power) / 1000 if self.power else None

    @property
    def cost(self) -> float:
        """What the objective minimises: milliseconds for a call or for a frame, or joules."""
        costs = {"throughput": self.times.slowest_ms, "energy": self.estimated_energy_j}
        return max(costs.get(self.objective, self.total_ms) or 0, 1e-9)

    @property
    def score(self) -> str:
        """The objective's figure with its unit, such as `92.2 ms`."""
        if self.objective == "throughput":
            return f"{_digits(self.frames_per_s)} frames/s"
        return f"{_digits(self.cost)} J" if self.objective == "energy" else f"{figure(self.total_ms)} ms"

    @property
    def label(self) -> str:
        """The codec and the lower precisions. An exact plan that sends nothing has none."""
        if self.first.cut == AUTO or (self.first.cut, self.first.label) == (OUTPUT, "raw"):
            return AUTO * (self.first.cut == AUTO)
        return re.sub(r"(\w+) device, \1 server", r"\1 both", self.first.label)

    @property
    def words(self) -> str:
        return in_words(self.first, {self.first.cut: self.cut})

    def as_dict(self) -> Record:
        """Returns the row as pandas, the JSON and the CSV have it."""
        nested = dict(self.first) | dict(self.what_if)
        link, codec = self.scenario.name, self.first.codec
        head = {"link": link, "cut": self.cut, "codec": codec, "bytes_sent": self.bytes_sent}
        rest = {name: nested[name] if name in nested else getattr(self, name) for name in _PUBLIC.split()}
        return head | self.times._asdict() | rest


def _digits(number: float | None) -> str:
    return "" if number is None else f"{number:.3g}" if number < 100 else figure(number)


def _share(share: float | None, decimals: int) -> str:
    return "" if share is None else f"{share:.{decimals}%}"


class Column(NamedTuple):
    """How a column's cells are written, and what the report's key says of it."""

    cell: Callable[[Row], str]
    meaning: str


# The totals come first, so that a narrow screen shows them.
COLUMNS = {
    "cut": Column(
        lambda row: f"({row.cut})" if row.breaks else row.cut + " *" * row.chosen,
        "The last layer or block on the device. * marks the best plan, and brackets one that a limit rules out.",
    ),
    "codec": Column(lambda row: row.label, "How what crosses the cut is packed, and any lower precision."),
    "frames/s": Column(
        lambda row: _digits(row.frames_per_s) * (row.objective == "throughput"),
        "A stream's throughput. Its stages overlap, so this is worked out from the slowest stage of single calls.",
    ),
    "est. J": Column(
        lambda row: _digits(row.estimated_energy_j),
        "The device's joules for a call, estimated from the stages, its power and a model of a phone's radio.",
    ),
    "total": Column(
        lambda row: figure(row.total_ms),
        "A whole call in milliseconds. For calls that were run it is the median (p50), or for a draft the mean.",
    ),
    "basis": Column(lambda row: row.basis, "Whether the row's figures are measured, scaled or predicted."),
    "kB": Column(lambda row: f"{row.bytes_sent / 1e3:,.1f}", "What a call uploads. It is never scaled."),
    "est. MB": Column(lambda row: figure(row.memory_mb), "The device's weights and tensors, as predicted."),
    "device": Column(lambda row: figure(row.times.device_ms), "The device's layers."),
    "encode": Column(lambda row: figure(row.times.encode_ms), "Packing the request and reading the reply."),
    "upload": Column(lambda row: figure(row.times.upload_ms), "Sending the request."),
    "RTT": Column(lambda row: figure(row.times.round_trip_ms), "The link's round trip time."),
    "queue": Column(
        lambda row: figure(row.times.queue_ms) * (row.times.queue_ms >= 1), "Waiting for a turn."
    ),
    "server": Column(lambda row: figure(row.times.server_ms), "Unpacking, and the server's layers."),
    "down": Column(lambda row: figure(row.times.download_ms), "Receiving the reply."),
    "p95": Column(lambda row: figure(row.p95_ms), "The total that 95% of the calls stayed within."),
    "predicted": Column(
        lambda row: figure(row.predicted_ms) * row.measured, "The total that was expected before the run."
    ),
    "redone": Column(lambda row: _share(row.redo_share, 0), "The share of calls that a surer pass answers."),
    "est. agree": Column(
        lambda row: _share(row.agreement, 1) * (row.agreement != 1),
        "How often the answer is predicted to be the whole model's. An exact plan has no figure.",
    ),
    "ruled out by": Column(lambda row: row.breaks or "", "The first limit that the plan breaks."),
}


def table(title: str, rows: Sequence[Row]) -> Table:
    """Returns the rows as a table without its empty columns. A scaled stage has its factor in its heading."""
    cells = {heading: [column.cell(row) for row in rows] for heading, column in COLUMNS.items()}
    if not any(row.measured for row in rows):
        title, cells["basis"] = f"{title}, all predicted", []
    slower, faster = (f"{factor:g}" for _, factor in rows[0].what_if)
    factors = dict.fromkeys(["device", "encode"], f" \u00d7{slower}" * (slower != "1"))
    factors["server"] = f" \u00f7{faster}" * (faster != "1")
    shown = {name + factors.get(name, ""): one for name, one in cells.items() if any(one) or name == "codec"}
    return Table(list(shown), list(zip(*shown.values(), strict=True)), title, left=2)
