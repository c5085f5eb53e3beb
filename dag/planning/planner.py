"""The best plan for a graph, its costs, a goal and a link."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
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
from dag.planning.drafts import with_redo, worthwhile_redos
from dag.planning.energy import Power, power_on
from dag.planning.mincut import Region, branching_regions, minimum_cut
from dag.planning.timing import Conditions, slowest_stage_ms, stage_times, weighted
from shared.calibration import Precisions
from shared.codecs import CODECS, PIXELS, RAW, ZSTD, Codec
from shared.errors import NoPlan
from shared.options import LINKS, Goal, Link

_TIME = Power(1, 1, 1, 1)  # latency is energy with every stage at one watt


Test = Callable[[Candidate], bool]


class Planner:
    """Holds what does not depend on the link, so that planning again for another link is quick.

    `cut` and `codec` pin that half of the choice. A redo keeps to a pinned cut, but not to a lossy codec.
    """

    def __init__(self, costs: Costs, goal: Goal, cut: Cut | None = None, codec: Codec | None = None) -> None:
        if (
            goal.min_agreement is not None
        ):  # a server's lower precision is then used only where it was measured
            costs = costs.at(Precisions()) or costs
        self.costs, self.goal = costs, goal
        self._graph, self._pinned_cut, self._pinned_codec = costs.graph, cut, codec
        self._earliest = resolve_cut(self._graph, goal.earliest_cut or INPUT).device
        self._trials = {(t.cut, t.codec): t for t in (costs.calibration.trials if costs.calibration else ())}
        self._codecs = [codec] if codec else self._useful_lossless_codecs()
        self.candidates = [*self._enumerate(), *self._calibrated_passes()]
        limits = [(candidate, self.breaks(candidate)) for candidate in self.candidates]
        self.allowed = [candidate for candidate, limit in limits if not limit]
        self.drafts = [c for c, limit in limits if limit == "min_agreement" and c.trial and c.trial.checks]
        self._redos = self.allowed
        if self.drafts and codec and not codec.exact:
            self._redos = Planner(costs, goal, cut).allowed

    def _useful_lossless_codecs(self) -> list[Codec]:
        measured = {name for payload in self.costs.payloads.values() for name in payload.packed_bytes}
        return [codec for name, codec in CODECS.items() if codec is RAW or name in measured]

    def candidate(self, cut: Cut, codec: Codec) -> Candidate:
        return self._calibrated(candidate_for(self.costs, cut, codec, self._earliest))

    def _calibrated(self, candidate: Candidate) -> Candidate:
        trial = self._trials.get((candidate.cut, candidate.codec.name))
        return with_trial(candidate, trial)._replace(precisions=candidate.precisions) if trial else candidate

    def repriced(self, plan: Candidate) -> Candidate:
        """Another planner's plan for the same machines, at this one's costs."""
        costs, cut = self.costs.at(plan.precisions) or self.costs, resolve_cut(self._graph, plan.cut)
        fresh = candidate_for(costs, cut, plan.codec, self._earliest)
        fresh = with_trial(fresh, plan.trial) if plan.trial else fresh
        redo = plan.redo._replace(plan=self.repriced(plan.redo.plan)) if plan.redo else None
        return plan._replace(up=fresh.up, down=fresh.down, redo=redo)

    def _enumerate(self) -> Iterator[Candidate]:
        pinned, offered = self._pinned_cut, self.costs.offered
        offered = None if offered is None else set(offered)
        if pinned:
            yield from (self.candidate(pinned, codec) for codec in self._codecs)
            return
        if offered is None or OUTPUT in offered:
            yield self.candidate(resolve_cut(self._graph, OUTPUT), RAW)
        for candidate in prefix_candidates(self.costs, self._codecs, self._earliest):
            if offered is None or candidate.cut in offered:
                yield self._calibrated(candidate)

    def _calibrated_passes(self) -> Iterator[Candidate]:
        """The inexact ones that these two machines can run."""
        calibration, pinned, offered = self.costs.calibration, self._pinned_cut, self.costs.offered
        if self.goal.min_agreement is None or calibration is None:
            return
        cut_named = cache(partial(resolve_cut, self._graph))
        costs_at = cache(
            lambda precisions: self.costs.at(precisions) if precisions != Precisions() else self.costs
        )
        for trial in (*([] if self._pinned_codec else calibration.trials), *calibration.precision_trials):
            codec, costs = CODECS.get(trial.codec), costs_at(trial.precisions)
            reachable = trial.cut == pinned.key if pinned else offered is None or trial.cut in offered
            if not (reachable and codec and costs):
                continue
            if trial.cut == OUTPUT:
                codecs: list[Codec] = [RAW]
            elif codec.exact:
                codecs = [one for one in self._codecs if one.exact]
            else:
                codecs = [codec] if self._pinned_codec in (None, codec) else []
            for one in codecs:
                candidate = with_trial(candidate_for(costs, cut_named(trial.cut), one, self._earliest), trial)
                if candidate.device_ms < math.inf:
                    yield candidate

    def breaks(self, candidate: Candidate) -> str | None:
        """The first limit that rules a candidate out."""
        goal = self.goal
        if goal.keep_input and candidate.exposes_input:
            return "keep_input"
        if not candidate.reaches_earliest:
            return "earliest_cut"
        if goal.max_memory_mb is not None and candidate.memory_bytes > goal.max_memory_mb * 1e6:
            return "max_memory_mb"
        if candidate.device_ms == math.inf:
            return "the device's profile"
        return "min_agreement" if candidate.sure_agreement < (goal.min_agreement or 0) else None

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
        score = partial(self.score, now=now)
        best = min(self.allowed, key=score, default=None)
        if self._pinned_cut is None and self.costs.offered is None and self._codecs[0].exact:
            # `pixels` differs from `zstd` only on images.
            for codec in (
                c for c in self._codecs if c is not ZSTD or PIXELS not in self._codecs or self._images_branch
            ):
                best = self._search_branches(codec, now, best)
        best = min([*filter(None, [best]), *self._drafted(now, best)], key=score, default=None)
        if best is None:
            raise self._nothing_fits()
        return best

    def plans(self, now: Conditions, admits: Test = lambda candidate: True) -> list[Candidate]:
        """Those at prefixes and calibrated cuts, as far as `admits` lets them and each of their passes through."""
        return [*filter(admits, self.allowed), *self._drafted(now, None, admits)]

    def _drafted(
        self, now: Conditions, rival: Candidate | None, admits: Test = lambda candidate: True
    ) -> Iterator[Candidate]:
        """Each draft that could beat `rival`, with its best redo."""
        score, goal = partial(self.score, now=now), self.goal
        bound = score(rival) if rival else math.inf
        drafts = [draft for draft in self.drafts if admits(draft) and score(draft) < bound]
        if not drafts or goal.min_agreement is None:
            return
        passes = list(filter(admits, [*self._redos, *filter(None, [rival])]))

        @cache
        def redos_at(cut: str | None) -> list[Candidate]:
            return list(worthwhile_redos((one for one in passes if cut in (None, one.cut)), score))

        for draft in drafts:
            # Engines do not share weights, so under a memory limit both passes stop at one cut.
            surer = redos_at(draft.cut) + ([] if goal.max_memory_mb else redos_at(None) + redos_at(OUTPUT))
            plans = filter(None, (with_redo(self.costs, draft, one, goal.min_agreement) for one in surer))
            if found := min((p for p in plans if not self.breaks(p) and admits(p)), key=score, default=None):
                yield found

    @cached_property
    def alone(self) -> Candidate:
        """The best plan that needs no server, whatever the limits."""
        now = Conditions(LINKS["lan"])
        known = self.plans(now, lambda one: one.local) or [
            self.candidate(resolve_cut(self._graph, OUTPUT), RAW)
        ]
        return min(known, key=lambda one: sum(stage_times(one, now)))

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
        order = ["keep_input", "earliest_cut", "max_memory_mb", "the device's profile", "min_agreement"]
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
