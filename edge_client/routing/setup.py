"""What a router may choose from, and the plans that its choices stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from dag.graph.cuts import Cut
from dag.planning.candidates import Candidate
from dag.planning.costs import Costs
from edge_client.routing.limits import MemoryLimit
from edge_client.routing.plan import Plan, Redo
from shared.codecs import Codec
from shared.options import Goal


class Setup(NamedTuple):
    """`cut` and `codec` pin that half of the choice, and `fixed` all of it."""

    goal: Goal
    cut: Cut | None
    codec: Codec | None
    device_engine: str
    server_engine: str | None = None
    can_finish: bool = True  # whether the device may run the whole model, on an input like the example
    memory: MemoryLimit | None = None
    is_loaded: Callable[[str, str], bool] = lambda cut, precision: True
    fixed: Candidate | None = None

    @property
    def adaptive(self) -> bool:
        has_choice = self.cut is None or (self.codec is None and not self.cut.local)
        return self.fixed is None and (has_choice or self.goal.min_agreement is not None)

    def plan(self, candidate: Candidate, costs: Costs, cut_named: Callable[[str], Cut]) -> Plan:
        cut = self.cut if self.cut and self.cut.key == candidate.cut else cut_named(candidate.cut)
        engines = (
            self.device_engine if cut.local or len(cut.device) > 1 else None,
            None if cut.local else self.server_engine,
        )
        if candidate.redo is None:
            return Plan(cut, candidate.codec, *engines, candidate.precisions)
        assert costs.calibration and costs.calibration.scores is not None
        surer, margin = self.plan(candidate.redo.plan, costs, cut_named), candidate.redo.check.margin
        redo = Redo(surer, margin, costs.calibration.scores, candidate.redoes_on_server)
        return Plan(cut, candidate.codec, *engines, candidate.precisions, redo)
