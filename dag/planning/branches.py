"""Searching the cuts that are no prefix of the stored order, which exist only where the graph branches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import accumulate

from dag.graph.cuts import Cut, make_cut
from dag.graph.nodes import Value
from dag.planning.costs import Costs
from dag.planning.energy import Power
from dag.planning.mincut import Region, branching_regions, minimum_cut
from dag.planning.passes import download, upload
from dag.planning.plan import Plan, Transfer
from dag.planning.timing import Conditions, plan_times
from shared.codecs import Codec


class Branches:
    def __init__(self, costs: Costs, keep_input: bool, earliest: frozenset[str]) -> None:
        self._costs, self._keep_input, self._earliest = costs, keep_input, earliest

    @cached_property
    def _regions(self) -> list[Region]:
        return branching_regions(self._costs.graph)

    @cached_property
    def hold_images(self) -> bool:
        return any(
            self._costs.payloads[value].is_image for region in self._regions for value in region.values
        )

    def better_cuts(
        self, codec: Codec, now: Conditions, power: Power, best: Callable[[], Plan | None]
    ) -> Iterator[Cut]:
        """Yields the best cut of each branching region that could beat the `best` plan so far."""
        if not self._regions:
            return
        graph, costs = self._costs.graph, self._costs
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
            if self._keep_input and costs.exposes(value):
                return math.inf
            return moving(upload(costs, value, codec), now.link.upload_ms(power.upload))

        device = {layer: costs.device.layer_ms.get(layer, math.inf) * device_rate for layer in graph.layers}
        server = {
            layer: math.inf if layer in self._earliest else costs.server.layer_ms.get(layer, 0) * server_rate
            for layer in graph.layers
        }
        for value in set(graph.outputs):
            if value[0] in server:
                server[value[0]] += moving(
                    download(costs, value, codec), now.link.download_ms(power.download)
                )
        before = [0, *accumulate(device.values())]
        after = [0, *accumulate(reversed(server.values()))][::-1]
        fixed = (now.link.rtt_ms + now.queue_ms + costs.server.call_ms * now.call_share) * power.wait
        fixed += costs.device.call_ms * now.call_share * now.device_factor * power.compute

        def outside(region: Region) -> float:
            return fixed + before[region.start] + after[region.start + len(region.layers)]

        def floor(region: Region) -> float:
            inside = sum(min(device[layer], server[layer]) for layer in region.layers)
            return outside(region) + inside + min(map(sending, region.values))

        def linear(plan: Plan | None) -> float:
            return plan_times(plan, now).energy_mj(power) if plan else math.inf

        for bound, region in sorted(
            ((floor(region), region) for region in self._regions), key=lambda pair: pair[0]
        ):
            if bound >= linear(best()):
                break
            chosen = minimum_cut(graph, region, device, server, sending, linear(best()) - outside(region))
            if chosen is not None and list(chosen) != region.layers[: len(chosen)]:
                yield make_cut(graph, [*graph.layers[: region.start], *chosen])
