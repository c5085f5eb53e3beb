"""End-to-end latency per cut and link, measured through the shaping proxy and set beside the prediction."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import httpx
import numpy as np

from cutline.measure.proxy import PACKET_BYTES, ShapedLink, Shaping, shaped_link
from dag.bundle.calls import Arguments
from dag.graph.cuts import Cut, block_cuts
from dag.planning.candidates import Candidate
from dag.planning.costs import bundle_costs, input_payloads
from dag.planning.planner import Conditions, Planner, predict
from edge_client.client import Client
from edge_client.device import Device
from edge_client.exchange import Exchange, Result
from edge_client.network.remote import Remote
from edge_client.network.transport import Patience
from edge_client.runners.base import Call
from shared.messages import Stages
from shared.options import Connection, Goal, Link, Run

_PATIENCE_S = 600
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
    parts = httpx.URL(url)
    with shaped_link(
        (parts.host, parts.port or (443 if parts.scheme == "https" else 80)), scenario.shaping
    ) as proxy:
        yield str(parts.copy_with(host="127.0.0.1", port=proxy.port)), proxy


def summarise(results: Sequence[Result]) -> Row:
    totals = [result.timings["total"] for result in results]
    return {
        "bytes_sent": round(float(np.median([result.bytes_sent for result in results]))),
        **{
            f"{stage}_ms": round(float(np.median([r.timings[stage] for r in results])), 3)
            for stage in _STAGES
        },
        "mean_ms": round(float(np.mean(totals)), 3),
        "p50_ms": round(float(np.median(totals)), 3),
        "p95_ms": round(float(np.percentile(totals, 95)), 3),
    }


class Bench:
    """Layers are fetched over the real link; only the timed requests go through the proxy."""

    def __init__(
        self, device: Device, run: Run, goal: Goal, connection: Connection, inputs: Sequence[Arguments]
    ) -> None:
        self._device, self._run, self._goal, self._connection = device, run, goal, connection
        self.bundle, self.runner = bundle, runner = device.bundle, device.runner
        self.calls = [runner.bind(*arguments) for arguments in inputs] or [runner.example()]
        profile = device.measure()  # afresh, since the prediction should be for the machine as it is now
        device.share(profile)
        costs = bundle_costs(bundle, profile, device.info.profile, device.info.calibration)
        self.costs = costs.with_payloads(input_payloads(costs, bundle, [call.leaves for call in self.calls]))
        self._size_factor = float(np.mean([runner.size_factor(call) for call in self.calls]))
        self.planner = Planner(self.costs, goal, None, run.codec)

    def conditions(self, link: Link) -> Conditions:
        return Conditions(link, size_factor=self._size_factor)

    def default_cuts(self) -> list[str]:
        """Block boundaries and both end cuts, as far as this client can run them within the limits."""
        bundle, runnable = self._device.bundle, {candidate.cut for candidate in self.planner.allowed}
        return [name for name in block_cuts(bundle.graph) if bundle.cut(name).key in runnable]

    def jobs(
        self, scenarios: Sequence[Scenario], names: Sequence[str]
    ) -> list[tuple[Cut, Scenario, Candidate, bool]]:
        """What to time, cut by cut: each with its best codec, and the plan chosen for each link, which is flagged."""
        bundle = self._device.bundle
        cuts = {cut.key: cut for cut in map(bundle.cut, names)}
        for cut in cuts.values():
            self._device.runner.check(cut)
        pinned = {key: Planner(self.costs, self._goal, cut, self._run.codec) for key, cut in cuts.items()}
        jobs = []
        for scenario in scenarios:
            now = self.conditions(scenario.link)
            best = self.planner.best(now)
            jobs += [(cut, scenario, pinned[key].best(now), key == best.cut) for key, cut in cuts.items()]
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
                "codec": candidate.codec,
                **summarise(results),
                "predicted_ms": predicted_ms,
                "chosen": chosen,
            }

    @contextmanager
    def caller(
        self, cut: Cut, scenario: Scenario, candidate: Candidate
    ) -> Iterator[Callable[[Call], Result]]:
        """Runs calls at one cut through the scenario's link, once both ends are warm."""
        device = self._device
        device.runner.load(cut, with_tail=False)
        self._call(device.remote, cut, candidate, self.calls[0])  # makes the server's engine
        with (
            through(device.remote.url, scenario) as (url, proxy),
            closing(device.remote.by_way_of(url)) as remote,
        ):
            remote.probe(0, Patience(_PATIENCE_S))  # opens the connection
            proxy.reshape(scenario.shaping)
            yield partial(self._call, remote, cut, candidate)

    def _call(self, remote: Remote, cut: Cut, candidate: Candidate, call: Call) -> Result:
        exchange = Exchange(self._device.runner, remote, cut, candidate.codec, lambda _: _PATIENCE_S)
        return replace(exchange.run(call), output=None)

    def measure_adaptive(self, scenario: Scenario, model: Any, repeats: int, tick: Callable[[], None]) -> Row:
        """`cut="auto"` as an application would run it, replanning and falling back as the trace goes."""
        with through(self._device.remote.url, scenario) as (url, proxy):
            proxy.reshape(Shaping(1e4, 1e4, scenario.link.rtt_ms))  # for whatever is still to be downloaded
            connection = self._connection.model_copy(update={"edge": self._device.edge})
            with closing(
                Client(self._device.remote.by_way_of(url), model, self._run, self._goal, connection)
            ) as client:
                proxy.reshape(scenario.shaping)
                results = []
                for call in itertools.islice(itertools.cycle(self.calls), repeats):
                    results.append(replace(client.run(*call.arguments), output=None))
                    tick()
        return {
            "link": scenario.name,
            "cut": "auto",
            "codec": "auto",
            **summarise(results),
            "predicted_ms": None,
            "chosen": False,
        }
