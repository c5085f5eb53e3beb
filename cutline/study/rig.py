"""Runs a study's plans through the emulated link, and times them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import Any

import numpy as np

from cutline.study.links import Scenario, through
from cutline.study.predictor import Predictor
from cutline.study.rows import AUTO, Row
from dag.bundle.calls import Arguments
from dag.planning.timing import STAGES, Times
from edge_client.api import patient_options, split_on
from edge_client.device import Device
from edge_client.result import Result
from edge_client.split import Split
from shared.calibration import Precisions
from shared.messages import PassSummary
from shared.options import LINKS, ClientOptions, WhatIf


class Bench(Predictor):
    """Predicts from a fresh profile of the device, and measures. Only the timed requests go through the proxy."""

    def __init__(
        self, device: Device, options: ClientOptions, inputs: Sequence[Arguments], what_if: WhatIf
    ) -> None:
        self._device, self._options, self.bundle = device, options, device.bundle
        self.calls = list(inputs) or [device.runner.example().arguments]
        if options.goal.min_agreement is not None:
            device.check_precisions()
        self.profile = device.measure()
        costs, size_factor = device.costs_for(self.profile, self.calls)
        device.share()
        rows = device.runner.bind(self.calls[0]).size.rows
        super().__init__(costs, options, what_if, size_factor=size_factor, rows=rows)

    def measure(self, rows: Sequence[Row], repeats: int) -> Iterator[Row]:
        """Runs each row, and yields it with its figures. A plan that stays on the device is run once, for all the links."""
        alone: dict[tuple[Precisions, ...], dict[str, Any]] = {}
        for row in rows:
            key = tuple(one.precisions for one in row.plan.passes)
            is_local = all(one.local for one in row.plan.passes)
            if not (figures := alone.get(key) if is_local else None):
                with self.caller(row) as run:
                    figures = self._figures(run, repeats, row.plan.redo is not None)
            if is_local:
                alone[key] = figures
            yield replace(row, **figures)

    @contextmanager
    def caller(self, row: Row) -> Iterator[Callable[[Arguments], Result]]:
        """Yields a function that runs a call by the row's plan and through its link, once both ends are warm."""
        with (
            through(self.bundle.remote.url, Scenario("lan", LINKS["lan"])) as (url, proxy),
            split_on(self._device, patient_options(cut=row.cut), url, row.plan) as split,
        ):
            self._timed(split, self.calls[0])
            proxy.reshape(row.scenario)
            yield partial(self._timed, split)

    def measure_adaptive(self, row: Row, repeats: int) -> Row:
        """Runs `cut="auto"` on the row's link as an application would, so that it replans and falls back."""
        with (
            through(self.bundle.remote.url, row.scenario) as (url, proxy),
            split_on(self._device, self._options, url) as split,
        ):
            proxy.reshape(row.scenario)  # restarts the trace
            figures = self._figures(partial(self._timed, split), repeats, self.goal.min_agreement is not None)
        figures |= dict.fromkeys(["predicted_ms", "memory_mb", "agreement"])
        first = PassSummary(**dict.fromkeys(PassSummary.model_fields, AUTO))
        return replace(row, cut=AUTO, first=first, planned=False, chosen=False, **figures)

    def _timed(self, split: Split, arguments: Arguments) -> Result:
        """Runs a call, and scales each machine's stages to stand for the machine that was asked about.

        A call counts its HTTP library's work as part of the round trip. That work is the device's, so it moves to `encode`.
        """
        started_s = time.thread_time()
        result, slowdown = split.run(*arguments[0], **arguments[1]), self.what_if.slowdown
        worked_ms, stages = (time.thread_time() - started_s) * 1000, dict(result.timings)
        http_ms = min(max(worked_ms - stages["device"] - stages["encode"], 0), stages["round_trip"])
        stages |= {"encode": stages["encode"] + http_ms, "round_trip": stages["round_trip"] - http_ms}
        factors = {"device": slowdown, "encode": slowdown, "server": 1 / self.what_if.server_speedup}
        scaled = {stage: stages[stage] * factor for stage, factor in factors.items()}
        total = stages["total"] + sum(ms - stages[stage] for stage, ms in scaled.items())
        return replace(result, output=None, timings=stages | scaled | {"total": total})

    def _figures(self, run: Callable[[Arguments], Result], repeats: int, drafts: bool) -> dict[str, Any]:
        """Runs the calls, and returns a row's measured fields. A median would hide redos, so `drafts` get means."""
        results = list(map(run, itertools.islice(itertools.cycle(self.calls), repeats)))
        totals, typical = [result.timings["total"] for result in results], fmean if drafts else median
        return {
            "bytes_sent": round(typical([result.bytes_sent for result in results])),
            "times": Times(*(typical([result.timings[stage] for result in results]) for stage in STAGES)),
            "mean_ms": fmean(totals),
            "p50_ms": median(totals),
            "p95_ms": float(np.percentile(totals, 95)),
            "redo_share": fmean(result.redone for result in results) if drafts else None,
        }
