"""End-to-end latency per cut and link, measured through the shaping proxy and set beside the prediction."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from cutline.measure.proxy import PACKET_BYTES, ShapedLink, Shaping, shaped_link
from dag.bundle.calls import Arguments
from dag.graph.cuts import Cut, block_cuts
from dag.planning.candidates import Candidate
from dag.planning.planner import Planner
from dag.planning.timing import Conditions, predict
from edge_client.api import client_on, patient_options
from edge_client.call import Result
from edge_client.client import Client
from edge_client.device import Device
from shared.codecs import codec_named
from shared.messages import Pass, Stages
from shared.options import LINKS, ClientOptions, Link

_STAGES = [stage for stage in Stages.model_fields if stage != "total"]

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


@contextmanager
def through(url: str, scenario: Scenario) -> Iterator[tuple[str, ShapedLink]]:
    """The address of the server at `url` by way of the scenario's link."""
    parts = urlsplit(url)
    with shaped_link(
        (parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)), scenario.shaping
    ) as proxy:
        yield parts._replace(netloc=f"127.0.0.1:{proxy.port}").geturl(), proxy


def _timed(client: Client, slowdown: float, arguments: Arguments) -> Result:
    """A slower device is emulated by stretching the stages that were measured on this one."""
    result = client.run(arguments)
    own = {stage: result.timings[stage] * slowdown for stage in ("device", "encode")}
    total = result.timings["total"] + sum(ms - result.timings[stage] for stage, ms in own.items())
    return replace(result, output=None, timings=result.timings | own | {"total": total})


def summarise(results: Sequence[Result], drafts: bool) -> Row:
    """A median would hide the redos of `drafts`, so their bytes and stages are means."""
    totals, typical = [result.timings["total"] for result in results], fmean if drafts else median
    return {
        "bytes_sent": round(typical([result.bytes_sent for result in results])),
        **{f"{stage}_ms": round(typical([r.timings[stage] for r in results]), 3) for stage in _STAGES},
        "mean_ms": round(fmean(totals), 3),
        "p50_ms": round(median(totals), 3),
        "p95_ms": round(float(np.percentile(totals, 95)), 3),
        "redo_share": round(fmean(result.redone for result in results), 4) if drafts else None,
    }


def label_of(row: Row) -> str:
    return row["codec"] if row["codec"] == "auto" else Pass.model_validate(row).label


class Bench:
    """Layers are fetched over the real link; only the timed requests go through the proxy."""

    def __init__(
        self, device: Device, options: ClientOptions, inputs: Sequence[Arguments], slowdown: float = 1
    ) -> None:
        self._slowdown = slowdown
        self._device, self._options, self.bundle = device, options, device.bundle
        self._goal, self._codec = options.goal, codec_named(options.placement.codec)
        self.calls = list(inputs) or [device.runner.example().arguments]
        device.try_int8()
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
            {one.cut for one in self.planner.plans(self.conditions(LINKS["lan"]))},
        )
        return [name for name in block_cuts(bundle.graph) if bundle.cut(name).key in runnable]

    def jobs(
        self, scenarios: Sequence[Scenario], names: Sequence[str]
    ) -> list[tuple[Cut, Scenario, Candidate, bool]]:
        """What to time, cut by cut: each with its best plan, and the plan chosen for each link, which is flagged."""
        bundle = self._device.bundle
        cuts = {cut.key: cut for cut in map(bundle.cut, names)}
        for cut in cuts.values():
            self._device.runner.check(cut)
        pinned = {key: Planner(self.costs, self._goal, cut, self._codec) for key, cut in cuts.items()}
        jobs = []
        for scenario in scenarios:
            now = self.conditions(scenario.link)
            best = self.planner.best(now)
            for (
                key,
                cut,
            ) in cuts.items():  # the chosen plan may redo at another cut, which a pinned one may not
                jobs.append(
                    (cut, scenario, best if key == best.cut else pinned[key].best(now), key == best.cut)
                )
            if best.cut not in cuts:
                jobs.append((bundle.cut(best.cut), scenario, best, True))
        return sorted(jobs, key=lambda job: (len(job[0].device), job[0].key))

    def measure(
        self,
        jobs: Sequence[tuple[Cut, Scenario, Candidate, bool]],
        repeats: int,
        tick: Callable[[], None] = lambda: None,
    ) -> Iterator[Row]:
        for cut, scenario, candidate, chosen in jobs:
            results = []
            with self.caller(cut, scenario, candidate) as run:
                for call in itertools.islice(itertools.cycle(self.calls), repeats):
                    results.append(run(call))
                    tick()
            predicted_ms = round(predict(candidate, self.conditions(scenario.link)).total, 3)
            yield {
                "link": scenario.name,
                "cut": cut.name,
                "codec": candidate.codec.name,
                **summarise(results, candidate.redo is not None),
                "predicted_ms": predicted_ms,
                "chosen": chosen,
                "device_precision": candidate.precisions.device,
                "server_precision": candidate.precisions.server,
                "slowdown": self._slowdown,
            }

    @contextmanager
    def caller(
        self, cut: Cut, scenario: Scenario, candidate: Candidate
    ) -> Iterator[Callable[[Arguments], Result]]:
        """Runs calls at one cut through the scenario's link, once both ends are warm."""
        with (
            through(self._device.remote.url, replace(scenario, link=LINKS["lan"], trace_ms=())) as (
                url,
                proxy,
            ),
            closing(client_on(self._device, patient_options(cut=cut.name), url, candidate)) as client,
        ):
            client.run(self.calls[0])
            proxy.reshape(scenario.shaping)
            yield partial(_timed, client, self._slowdown)

    def measure_adaptive(self, scenario: Scenario, repeats: int, tick: Callable[[], None]) -> Row:
        """`cut="auto"` as an application would run it, replanning and falling back as the trace goes."""
        with (
            through(self._device.remote.url, scenario) as (url, proxy),
            closing(client_on(self._device, self._options, url)) as client,
        ):
            proxy.reshape(scenario.shaping)  # restarts the trace
            results = []
            for call in itertools.islice(itertools.cycle(self.calls), repeats):
                results.append(_timed(client, 1, call))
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
