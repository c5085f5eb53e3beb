"""End-to-end latency per cut and link, measured through the shaping proxy and set beside the prediction."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from cutline.measure.proxy import PACKET_BYTES, ShapedLink, Shaping, shaped_link
from dag.bundle.calls import Arguments
from dag.graph.cuts import Cut, block_cuts
from dag.planning.plan import Plan
from dag.planning.planner import Planner
from dag.planning.timing import STAGES, Conditions, plan_times
from edge_client.api import patient_options, split_on
from edge_client.call import Result
from edge_client.device import Device
from edge_client.split import Split
from shared.codecs import codec_named
from shared.messages import PassSummary
from shared.options import LINKS, ClientOptions, Link

Row = dict[str, Any]


@dataclass(frozen=True)
class Scenario:
    name: str
    link: Link
    trace_ms: Sequence[int] = ()

    @classmethod
    def from_trace(
        cls, name: str, trace_ms: Sequence[int], rtt_ms: float, downlink_mbps: float | None
    ) -> Scenario:
        """Predictions use the trace's mean rate, and so does the downlink unless its rate is given."""
        mean_mbps = len(trace_ms) * PACKET_BYTES * 8e-3 / trace_ms[-1]
        return cls(name, Link(bandwidth_mbps=mean_mbps, rtt_ms=rtt_ms, downlink_mbps=downlink_mbps), trace_ms)

    @property
    def shaping(self) -> Shaping:
        link = self.link
        return Shaping(
            link.bandwidth_mbps, link.downlink_mbps or link.bandwidth_mbps, link.rtt_ms, self.trace_ms
        )


class Case(NamedTuple):
    """One row to measure."""

    cut: Cut
    scenario: Scenario
    plan: Plan
    chosen: bool = False


@contextmanager
def through(url: str, scenario: Scenario) -> Iterator[tuple[str, ShapedLink]]:
    """The address of the server at `url` by way of the scenario's link."""
    parts = urlsplit(url)
    with shaped_link(
        (parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)), scenario.shaping
    ) as proxy:
        yield parts._replace(netloc=f"127.0.0.1:{proxy.port}").geturl(), proxy


def _timed(split: Split, slowdown: float, arguments: Arguments) -> Result:
    """A slower device is emulated by stretching the stages that were measured on this one."""
    result = split.run(*arguments[0], **arguments[1])
    own = {stage: result.timings[stage] * slowdown for stage in ("device", "encode")}
    total = result.timings["total"] + sum(ms - result.timings[stage] for stage, ms in own.items())
    return replace(result, output=None, timings=result.timings | own | {"total": total})


def summarise(results: Sequence[Result], drafts: bool) -> Row:
    """A median would hide the redos of `drafts`, so their bytes and stages are means."""
    totals, typical = [result.timings["total"] for result in results], fmean if drafts else median
    return {
        "bytes_sent": round(typical([result.bytes_sent for result in results])),
        **{f"{stage}_ms": round(typical([r.timings[stage] for r in results]), 3) for stage in STAGES},
        "mean_ms": round(fmean(totals), 3),
        "p50_ms": round(median(totals), 3),
        "p95_ms": round(float(np.percentile(totals, 95)), 3),
        "redo_share": round(fmean(result.redone for result in results), 4) if drafts else None,
    }


def label_of(row: Row) -> str:
    return row["codec"] if row["codec"] == "auto" else PassSummary.model_validate(row).label


class Bench:
    """Layers are fetched over the real link; only the timed requests go through the proxy."""

    def __init__(
        self, device: Device, options: ClientOptions, inputs: Sequence[Arguments], slowdown: float = 1
    ) -> None:
        self._slowdown = slowdown
        self._device, self._options, self.bundle = device, options, device.bundle
        self._goal, self._codec = options.goal, codec_named(options.placement.codec)
        self.calls = list(inputs) or [device.runner.example().arguments]
        device.check_precisions()
        # Afresh, since the prediction should be for the machine as it is now.
        self.costs, self._size_factor = device.costs_for(device.measure(), self.calls)
        self._rows = device.runner.bind(self.calls[0]).size.rows
        device.share()
        self.planner = Planner(self.costs, self._goal, None, self._codec)

    def conditions(self, link: Link) -> Conditions:
        return Conditions(link, 0, self._slowdown, 1, self._size_factor, self._rows)

    def default_cuts(self) -> list[str]:
        """Block boundaries and both end cuts, as far as this client can run them within the limits."""
        bundle, runnable = (
            self._device.bundle,
            {one.first.cut for one in self.planner.plans(self.conditions(LINKS["lan"]))},
        )
        return [name for name in block_cuts(bundle.graph) if bundle.cut(name).key in runnable]

    def cases(self, scenarios: Sequence[Scenario], names: Sequence[str]) -> list[Case]:
        """What to time, cut by cut: each with its best plan, and the plan that is chosen for each link."""
        cuts = {cut.key: cut for cut in map(self.bundle.cut, names)}
        for cut in cuts.values():
            self._device.runner.check(cut)
        pinned = {key: Planner(self.costs, self._goal, cut, self._codec) for key, cut in cuts.items()}
        cases = []
        for scenario in scenarios:
            now = self.conditions(scenario.link)
            best = self.planner.best(now)  # it may redo at another cut, which a pinned plan may not
            chosen = best.first.cut
            cases.append(Case(cuts.get(chosen) or self.bundle.cut(chosen), scenario, best, chosen=True))
            cases += [
                Case(cut, scenario, pinned[key].best(now)) for key, cut in cuts.items() if key != chosen
            ]
        return sorted(cases, key=lambda case: (len(case.cut.device), case.cut.key))

    def predicted_ms(self, case: Case) -> float:
        return plan_times(case.plan, self.conditions(case.scenario.link)).total_ms

    def measure(
        self, cases: Sequence[Case], repeats: int, tick: Callable[[], None] = lambda: None
    ) -> Iterator[Row]:
        for case in cases:
            results, first = [], case.plan.first
            with self.caller(case) as run:
                for call in itertools.islice(itertools.cycle(self.calls), repeats):
                    results.append(run(call))
                    tick()
            yield {
                "link": case.scenario.name,
                "cut": case.cut.name,
                "codec": first.codec.name,
                **summarise(results, case.plan.redo is not None),
                "predicted_ms": round(self.predicted_ms(case), 3),
                "chosen": case.chosen,
                "device_precision": first.precisions.device,
                "server_precision": first.precisions.server,
                "slowdown": self._slowdown,
            }

    @contextmanager
    def caller(self, case: Case) -> Iterator[Callable[[Arguments], Result]]:
        """Runs calls by the case's plan and through its link, once both ends are warm."""
        with (
            through(self.bundle.remote.url, Scenario("lan", LINKS["lan"])) as (url, proxy),
            split_on(self._device, patient_options(cut=case.cut.name), url, case.plan) as split,
        ):
            _timed(split, 1, self.calls[0])
            proxy.reshape(case.scenario.shaping)
            yield partial(_timed, split, self._slowdown)

    def measure_adaptive(self, scenario: Scenario, repeats: int, tick: Callable[[], None]) -> Row:
        """`cut="auto"` as an application would run it, replanning and falling back as the trace goes."""
        with (
            through(self.bundle.remote.url, scenario) as (url, proxy),
            split_on(self._device, self._options, url) as split,
        ):
            proxy.reshape(scenario.shaping)  # restarts the trace
            results = []
            for call in itertools.islice(itertools.cycle(self.calls), repeats):
                results.append(_timed(split, 1, call))
                tick()
        return {
            "link": scenario.name,
            "cut": "auto",
            "codec": "auto",
            **summarise(results, self._goal.min_agreement is not None),
            "predicted_ms": None,
            "chosen": False,
            "device_precision": "auto",
            "server_precision": "auto",
            "slowdown": 1,
        }
