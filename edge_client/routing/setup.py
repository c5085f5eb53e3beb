"""What a router is given besides its costs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from dag.graph.cuts import Cut
from dag.planning.plan import Pass, Plan
from edge_client.routing.limits import MemoryLimit
from shared.codecs import Codec
from shared.options import Goal


class Setup(NamedTuple):
    """What a router may choose from. `cut` and `codec` pin that half of the choice, and `fixed` all of it."""

    goal: Goal
    cut: Cut | None = None
    codec: Codec | None = None
    can_finish: bool = True  # whether the device may run the whole model, on an input like the example
    memory: MemoryLimit | None = None
    is_loaded: Callable[[Pass], bool] = lambda one: True
    fixed: Plan | None = None
    has_peers: bool = False  # other servers that it is compared with

    @property
    def adaptive(self) -> bool:
        has_choice = self.cut is None or (self.codec is None and not self.cut.local)
        return self.fixed is None and (has_choice or self.goal.min_agreement is not None)

    @property
    def watches_link(self) -> bool:
        return self.adaptive or self.has_peers
