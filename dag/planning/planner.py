"""The best cut and codec for a graph, its costs, a goal and a link."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate

from dag.graph.cuts import Cut, make_cut, resolve_cut
from dag.graph.nodes import INPUT, OUTPUT, Value
from dag.planning.candidates import (
    Candidate,
    Transfer,
    candidate_for,
    download,
    prefix_candidates,
    upload,
    with_trial,
)
from dag.planning.costs import Costs
from dag.planning.energy import Power, power_on
from dag.planning.mincut import Region, branching_regions, minimum_cut
from shared.codecs import CODECS, PIXELS, RAW, ZSTD, Codec
from shared.errors import NoPlan
from shared.messages import Stages
from shared.options import Goal, Link

_TIME = Power(1, 1, 1, 1)  # latency is energy with every stage at one watt


@dataclass(frozen=True)
class Conditions:
    """The link, and how far the present differs from the profiles."""

    link: Link
    queue_ms: float = 0
    device_factor: float = 1  # 2 when the device runs at half its profiled speed
    server_factor: float = 1
    size_factor: float = 1  # the inputs' size over the example's


def stage_times(candidate: Candidate, now: Conditions) -> tuple[float, ...]:
    """Milliseconds in the order of `Stages`, without the total."""
    device, size = now.device_factor * now.size_factor, now.size_factor
    if candidate.local:
        return candidate.device_ms * device, 0, 0, 0, 0, 0, 0
    up, down = candidate.up, candidate.down
    return (
        candidate.device_ms * device,
        max(up.device_ms + down.device_ms, 0) * device,
        now.link.upload_ms(max(up.size_bytes, 0) * size),
        now.link.rtt_ms,
        now.queue_ms,
        max(candidate.server_ms + up.server_ms + down.server_ms, 0) * now.server_factor * size,
        now.link.download_ms(max(down.size_bytes, 0) * size),
    )


def predict(candidate: Candidate, now: Conditions) -> Stages:
    times = stage_times(candidate, now)
    return Stages(**dict(zip(Stages.model_fields, (*times, sum(times)), strict=True)))


def slowest_stage_ms(times: tuple[float, ...]) -> float:
    device, encode, up, _, queue, server, down = times
    return max(device + encode, up, server + queue, down)


def weighted(times: tuple[float, ...], power: Power) -> float:
    device, encode, up, round_trip, queue, server, down = times
    return (
        (device + encode) * power.compute
        + up * power.upload
        + (round_trip + queue + server) * power.wait
        + down * power.download
    )


class Planner:
    """Holds what does not depend on the link, so that planning again for another link is quick.

    `cut` and `codec` pin that half of the choice.
    """

    def __init__(self, costs: Costs, goal: Goal, cut: Cut | None = None, codec: Codec | None = None) -> None:
        self.costs, self.goal = costs, goal
        self._graph, self._pinned_cut, self._pinned_codec = costs.graph, cut, codec
        self._earliest = resolve_cut(self._graph, goal.earliest_cut or INPUT).device
        self._trials = {(t.cut, t.codec): t for t in (costs.calibration.trials if costs.calibration else ())}
        self._codecs = [codec] if codec else self._useful_lossless_codecs()
        self.candidates = list(self._enumerate())
        self.allowed = [candidate for candidate in self.candidates if not self.breaks(candidate)]

    def _useful_lossless_codecs(self) -> list[Codec]:
        measured = {name for payload in self.costs.payloads.values() for name in payload.packed_bytes}
        return [codec for name, codec in CODECS.items() if codec is RAW or name in measured]

    def candidate(self, cut: Cut, codec: Codec) -> Candidate:
        return self._calibrated(candidate_for(self.costs, cut, codec, self._earliest))

    def _calibrated(self, candidate: Candidate) -> Candidate:
        trial = self._trials.get((candidate.cut, candidate.codec.name))
        return with_trial(candidate, trial) if trial else candidate

    def _enumerate(self) -> Iterator[Candidate]:
        pinned, offered = self._pinned_cut, self.costs.offered
        offered = None if offered is None else set(offered)
        if pinned:
            yield from (self.candidate(pinned, codec) for codec in self._codecs)
        else:
            if offered is None or OUTPUT in offered:
                yield self.candidate(resolve_cut(self._graph, OUTPUT), RAW)
            for candidate in prefix_candidates(self.costs, self._codecs, self._earliest):
                if offered is None or candidate.cut in offered:
                    yield self._calibrated(candidate)
        if self.goal.min_agreement is not None and self._pinned_codec is None:
            cuts: dict[str, Cut] = {}
            for trial in self._trials.values():
                name, codec = trial.cut, CODECS.get(trial.codec)
                reachable = name == pinned.key if pinned else offered is None or name in offered
                if reachable and codec and not codec.exact and trial.low >= self.goal.min_agreement:
                    if name not in cuts:
                        cuts[name] = resolve_cut(self._graph, name)
                    yield self.candidate(cuts[name], codec)

    def breaks(self, candidate: Candidate) -> str | None:
        """The first limit that rules a candidate out."""
        goal = self.goal
        if goal.keep_input and candidate.exposes_input:
            return "keep_input"
        if not candidate.reaches_earliest:
            return "earliest_cut"
        if goal.max_memory_mb is not None and candidate.memory_bytes > goal.max_memory_mb * 1e6:
            return "max_memory_mb"
        if goal.min_agreement is not None and candidate.sure_agreement < goal.min_agreement:
            return "min_agreement"
        return "the device's profile" if candidate.device_ms == math.inf else None

    def score(self, candidate: Candidate, now: Conditions) -> float:
        """What the objective minimises: milliseconds per call or per frame, or millijoules."""
        times = stage_times(candidate, now)
        if self.goal.objective == "throughput":
            return slowest_stage_ms(times) + 1e-4 * sum(times)  # among equals, the one with less delay
        return sum(times) if self.goal.objective == "latency" else weighted(times, self._power(now.link))

    def _power(self, link: Link) -> Power:
        return (
            power_on(link, self.goal.power_w)
            if self.goal.objective == "energy" and self.goal.power_w
            else _TIME
        )

    def best(self, now: Conditions) -> Candidate:
        """Raises NoPlan, naming the limit that binds, if nothing is allowed."""
        return self.improve(min(self.allowed, key=lambda c: self.score(c, now), default=None), now)

    def improve(self, best: Candidate | None, now: Conditions) -> Candidate:
        """The best plan of all, given the best of `allowed`."""
        if self._pinned_cut is None and self.costs.offered is None and self._codecs[0].exact:
            # `pixels` differs from `zstd` only on images.
            for codec in (
                c for c in self._codecs if c is not ZSTD or PIXELS not in self._codecs or self._images_branch
            ):
                best = self._search_branches(codec, now, best)
        if best is None:
            raise self._nothing_fits()
        return best

    @cached_property
    def _regions(self) -> list[Region]:
        return branching_regions(self._graph)

    @cached_property
    def _images_branch(self) -> bool:
        return any(self.costs.payloads[value].is_image for region in self._regions for value in region.values)

    def _search_branches(self, codec: Codec, now: Conditions, best: Candidate | None) -> Candidate | None:
        """Improve on `best` with a cut that is not a prefix. A region that cannot beat it is not searched."""
        if not self._regions:
            return best
        graph, costs, power = self._graph, self.costs, self._power(now.link)
        device_rate = power.compute * now.device_factor * now.size_factor
        server_rate = power.wait * now.server_factor * now.size_factor

        def moving(transfer: Transfer, ms_per_byte: float) -> float:
            return (
                transfer.size_bytes * now.size_factor * ms_per_byte
                + transfer.device_ms * device_rate
                + transfer.server_ms * server_rate
            )

        @cache
        def sending(value: Value) -> float:
            if self.goal.keep_input and costs.payloads[value].exposes_input:
                return math.inf
            return moving(upload(costs, value, codec), now.link.upload_ms(power.upload))

        device = {layer: costs.device_ms.get(layer, math.inf) * device_rate for layer in graph.layers}
        server = {
            layer: math.inf if layer in self._earliest else costs.server_ms.get(layer, 0) * server_rate
            for layer in graph.layers
        }
        for value in set(graph.outputs):
            if value[0] in server:
                server[value[0]] += moving(
                    download(costs, value, codec), now.link.download_ms(power.download)
                )
        before = [0, *accumulate(device.values())]
        after = [0, *accumulate(reversed(server.values()))][::-1]
        fixed = (now.link.rtt_ms + now.queue_ms) * power.wait

        def outside(region: Region) -> float:
            return fixed + before[region.start] + after[region.start + len(region.layers)]

        def floor(region: Region) -> float:
            inside = sum(min(device[layer], server[layer]) for layer in region.layers)
            return outside(region) + inside + min(map(sending, region.values))

        def linear(candidate: Candidate | None) -> float:
            return weighted(stage_times(candidate, now), power) if candidate else math.inf

        for bound, region in sorted(
            ((floor(region), region) for region in self._regions), key=lambda pair: pair[0]
        ):
            if bound >= linear(best):
                break
            chosen = minimum_cut(graph, region, device, server, sending, linear(best) - outside(region))
            if chosen is not None and list(chosen) != region.layers[: len(chosen)]:
                candidate = self.candidate(make_cut(graph, [*graph.layers[: region.start], *chosen]), codec)
                if not self.breaks(candidate) and (
                    best is None or self.score(candidate, now) < self.score(best, now)
                ):
                    best = candidate
        return best

    def _nothing_fits(self) -> NoPlan:
        goal = self.goal
        order = ["keep_input", "earliest_cut", "max_memory_mb", "min_agreement", "the device's profile"]
        nearest = min(self.candidates, key=lambda c: (-order.index(self.breaks(c) or ""), c.memory_bytes))
        limit = self.breaks(nearest)
        detail = {
            "keep_input": "would send the input",
            "earliest_cut": f"lies before {goal.earliest_cut!r}",
            "max_memory_mb": f"needs {nearest.memory_bytes / 1e6:.2f} MB on the device",
            "min_agreement": f"was not calibrated to agree that well with the codec {nearest.codec}",
        }.get(limit or "", "has layers that the device did not measure; run cutline profile there")
        setting = f"{limit}={getattr(goal, limit)}" if limit in Goal.model_fields else limit
        return NoPlan(f"No plan fits within {setting}. The nearest, the cut {nearest.cut!r}, {detail}.")
