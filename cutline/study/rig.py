"""End-to-end latency per cut and link, measured through the shaping proxy and set beside the prediction."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from cutline.study.links import Scenario, through
from dag.bundle.calls import Arguments
from dag.graph.cuts import Cut, block_cuts
from dag.planning.plan import Plan
from dag.planning.planner import Planner
from dag.planning.timing import STAGES, Conditions, plan_times, redo_shares, sent_bytes
from edge_client.api import patient_options, split_on
from edge_client.device import Device
from edge_client.result import Result
from edge_client.split import Split
from shared.calibration import Precisions
from shared.codecs import codec_named
from shared.messages import PassSummary
from shared.options import LINKS, ClientOptions, Link

Row = dict[str, Any]


class Case(NamedTuple):
    """One row to measure."""

    cut: Cut
    scenario: Scenario
    plan: Plan
    chosen: bool = False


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


def time_of(row: Row) -> float:
    """As it was measured, or else as it is predicted."""
    return row["p50_ms" if row["redo_share"] is None else "mean_ms"] or row["predicted_ms"]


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
        if options.goal.min_agreement is not None:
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

    def _row(self, case: Case, figures: Row) -> Row:
        first = case.plan.first
        return {
            "link": case.scenario.name,
            "cut": case.cut.name,
            "codec": first.codec.name,
            **figures,
            "predicted_ms": round(self.predicted_ms(case), 3),
            "chosen": case.chosen,
            "device_precision": first.precisions.device,
            "server_precision": first.precisions.server,
            "slowdown": self._slowdown,
        }

    def predict(self, case: Case) -> Row:
        """The row of a case that is not run."""
        plan, now = case.plan, self.conditions(case.scenario.link)
        figures = {
            "bytes_sent": round(sent_bytes(plan, now)),
            **{stage: round(ms, 3) for stage, ms in plan_times(plan, now)._asdict().items()},
            **dict.fromkeys(("mean_ms", "p50_ms", "p95_ms")),
            "redo_share": round(redo_shares(plan, now)[1], 4) if plan.redo else None,
        }
        return self._row(case, figures)

    def measure(
        self, cases: Sequence[Case], repeats: int, tick: Callable[[], None] = lambda: None
    ) -> Iterator[Row]:
        """A plan that stays on the device is run once, for all the links."""
        alone: dict[tuple[Precisions, ...], Row] = {}
        for case in cases:
            key = tuple(one.precisions for one in case.plan.passes)
            is_local = all(one.local for one in case.plan.passes)
            if not (figures := alone.get(key) if is_local else None):
                with self.caller(case) as run:
                    results = list(map(run, itertools.islice(itertools.cycle(self.calls), repeats)))
                figures = summarise(results, case.plan.redo is not None)
            if is_local:
                alone[key] = figures
            tick()
            yield self._row(case, figures)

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

    def measure_adaptive(self, scenario: Scenario, repeats: int) -> Row:
        """`cut="auto"` as an application would run it, replanning and falling back as the trace goes."""
        with (
            through(self.bundle.remote.url, scenario) as (url, proxy),
            split_on(self._device, self._options, url) as split,
        ):
            proxy.reshape(scenario.shaping)  # restarts the trace
            results = [
                _timed(split, 1, call) for call in itertools.islice(itertools.cycle(self.calls), repeats)
            ]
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
