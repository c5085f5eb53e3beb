"""Watching how well real inputs compress, which may be far better or worse than the bundle's example did."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from dag.bundle.reader import Bundle
from dag.graph.nodes import Value
from dag.planning.costs import Costs, Payload, input_payloads
from edge_client.adapt.estimates import Recent, is_like


class PackedSizes:
    """The recent sizes of each input under each lossless codec."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._sizes: dict[tuple[Value, str], Recent] = defaultdict(lambda: Recent(0))

    def add(self, costs: Costs, leaves: list[Any]) -> dict[Value, Payload]:
        """Measures one call's arrays, and returns the payloads that `costs` has clearly wrong."""
        changed = {}
        for value, seen in input_payloads(costs, self._bundle, [leaves]).items():
            for codec, size_bytes in seen.packed_bytes.items():
                self._sizes[value, codec].add(size_bytes)
            old = costs.payloads[value].packed_bytes
            new = {codec: self._sizes[value, codec].value for codec in seen.packed_bytes}
            if new.keys() != old.keys() or not is_like([old[codec] for codec in new], list(new.values())):
                changed[value] = replace(seen, packed_bytes=new)
        return changed
