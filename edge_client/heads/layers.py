"""Running layers that were fetched from the server."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from dag.bundle.manifest import ONNX
from dag.bundle.reader import Bundle
from dag.devices import as_captured, has_torch
from dag.engines.int8_check import checked_head
from dag.engines.select import Engine, Part, Passing, need_walker
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, OUTPUT, Value
from dag.profiling.layers import int8_times, profile_layers
from edge_client.heads.base import BundleRunner, Call, Head
from edge_client.routing.plan import Plan
from shared.calibration import INT8, Int8
from shared.messages import Profile

_KEPT_CUTS = 3  # ONNX sessions do not share weights, so each holds its own copy


class _Loaded(NamedTuple):
    cut: Cut
    head: Part
    tail: Part | None  # for finishing without the server


class LayerRunner(BundleRunner):
    """Any cut's head and tail together are the whole model, so running locally needs nothing more."""

    def __init__(self, bundle: Bundle, engine: str, device: str, frugal: bool = False) -> None:
        super().__init__(bundle, device)
        self.frugal = frugal
        self._engine = Engine(self.bundle, engine, device)
        self.engine = self._engine.name
        self.can_finish = self.engine == "onnx" or has_torch()
        self._loaded: dict[str, _Loaded] = {}  # replaced, never changed, so that calls need no lock
        self._int8: Int8 | None = None
        self._int8_heads: dict[str, Part] = {}  # likewise
        self._loading = threading.RLock()

    @property
    def cuts(self) -> list[str]:
        return super().cuts if self.can_finish else [INPUT]

    def check(self, cut: Cut) -> None:
        if not self.can_finish and cut.key != INPUT:
            obstacle = self.bundle.manifest.no_onnx
            need_walker(
                f"{self.bundle.name} has no ONNX graph ({obstacle})" if obstacle else "it was asked for"
            )

    def is_loaded(self, cut: str, precision: str) -> bool:
        if self.stays_on_caller:  # so the first call that needs it loads it
            return True
        return cut in self._int8_heads if precision == INT8 else self._find(cut) is not None

    def try_int8(self, int8: Int8, cut: Cut) -> None:
        if self.engine != "onnx" or (self._int8 is int8 and self.int8_head == cut):
            return
        with self._loading:
            self.fetch(cut, with_tail=False)
            if self.frugal:
                self._loaded = {}
            if head := checked_head(self._engine, int8, cut):
                self._int8, self.int8_head, self._int8_heads = int8, cut, {cut.key: head}

    def make_room(self) -> None:
        if self.frugal:
            with self._loading:
                self._loaded, self._int8_heads = {}, {}

    def _find(self, cut: str) -> _Loaded | None:
        loaded = self._loaded
        if cut == OUTPUT:
            return next(
                (loaded[key] for key in (INPUT, *reversed(loaded)) if key in loaded and loaded[key].tail),
                None,
            )
        return loaded.get(cut)

    def _usable(self, cut: Cut, with_tail: bool) -> _Loaded | None:
        """Under a memory limit, a tail that this call has no room for must go."""
        found = self._find(cut.key)
        if found is None or cut.local or bool(found.tail) == with_tail:
            return found
        return found if found.tail and not self.frugal else None

    def fetch(self, cut: Cut, with_tail: bool) -> None:
        bundle = self.bundle
        wanted = bundle.graph.outputs + cut.head_values if with_tail else cut.head_values
        if files := bundle.layer_files(bundle.graph.between(bundle.inputs, wanted)):
            bundle.fetch([*files, ONNX] if self.engine == "onnx" else files)

    def load(self, plan: Plan, with_tail: bool) -> None:
        int8 = [one.cut for one in plan.passes if one.precisions.device == INT8]
        exact = [one.cut for one in plan.passes if one.precisions.device != INT8]
        with self._loading:
            if self.frugal:
                self._int8_heads = {
                    cut.key: self._int8_heads[cut.key] for cut in int8 if cut.key in self._int8_heads
                }
                self._loaded = self._loaded if exact or with_tail else {}
            for cut in exact or [self.bundle.cut(OUTPUT)] * with_tail:
                self._load(cut, with_tail)
            for cut in int8:
                self._load_int8(cut)

    def _load_int8(self, cut: Cut) -> Part:
        """The whole model's is always kept, for when the server is away."""
        with self._loading:
            if not (head := self._int8_heads.get(cut.key)):
                self.fetch(cut, with_tail=False)
                head, example = (
                    self._engine.part(self.bundle.inputs, cut.head_values, self._int8),
                    self.example(),
                )
                self._compute(head, example.leaves, example)
                kept = [OUTPUT, *list(self._int8_heads)[1 - _KEPT_CUTS :]]
                self._int8_heads = {k: part for k, part in self._int8_heads.items() if k in kept} | {
                    cut.key: head
                }
            return head

    def _load(self, cut: Cut, with_tail: bool) -> _Loaded:
        with self._loading:
            if found := self._usable(cut, with_tail):
                return found
            if cut.local:
                cut, with_tail = self.bundle.cut(INPUT), True
            self.fetch(cut, with_tail)
            # Under a memory limit the old layers go first, even though calls must then wait for the new ones.
            kept = (
                []
                if self.frugal
                else [INPUT, *[key for key in self._loaded if key != INPUT][2 - _KEPT_CUTS :]]
            )
            self._loaded = {key: loaded for key, loaded in self._loaded.items() if key in kept}
            head = self._part(self.bundle.inputs, cut.head_values)
            loaded = _Loaded(cut, head, self._part(cut.crossing, cut.returned) if with_tail else None)
            example = self.example()
            values = self._compute(head, example.leaves, example)  # a first run is slow
            if loaded.tail:
                self._compute(loaded.tail, values[: len(cut.crossing)], example)
            self._loaded = {**self._loaded, cut.key: loaded}
            return loaded

    def _part(self, given: Sequence[Value], wanted: Sequence[Value]) -> Part:
        has_layers = self.bundle.layer_files(self.bundle.graph.between(given, wanted))
        return self._engine.part(given, wanted) if has_layers else Passing(given, wanted)

    def _compute(self, part: Part, inputs: Sequence[Any], call: Call) -> list[Any]:
        with as_captured(self.device):
            return part(inputs, call.size.shapes)

    def run(self, plan: Plan, call: Call, with_tail: bool) -> AbstractContextManager[Head]:
        is_int8 = plan.precisions.device == INT8
        if self.frugal and not plan.is_redo:  # another size's engines may have to go
            self.load(plan, with_tail)
        return nullcontext(
            self._run_int8(plan.cut, call) if is_int8 else self._run(plan.cut, call, with_tail)
        )

    def _run_int8(self, cut: Cut, call: Call) -> Head:
        """Its tensors are not exact, so a fallback starts again from the input."""
        head = self._int8_heads.get(cut.key) or self._load_int8(cut)
        values = dict(zip(cut.head_values, self._compute(head, call.leaves, call), strict=True))
        engine, everything = head.engine_for(call.size.shapes), self.bundle.cut(OUTPUT)
        if cut.local:
            return self.ended(engine, self._result(values, call))
        return self._head(
            engine, cut, call, values, lambda: self._run(everything, call, True).finish_locally()
        )

    def _run(self, wanted: Cut, call: Call, with_tail: bool) -> Head:
        cut, head, tail = self._usable(wanted, with_tail) or self._load(wanted, with_tail)
        values = dict(zip(cut.head_values, self._compute(head, call.leaves, call), strict=True))

        def finish() -> Any:
            assert tail is not None, "a device without the tail is never told to finish"
            made = self._compute(tail, [values[value] for value in cut.crossing], call)
            return self._result(values | dict(zip(cut.returned, made, strict=True)), call)

        engine = (tail if tail and cut.key == INPUT else head).engine_for(call.size.shapes)
        return self.ended(engine, finish()) if wanted.local else self._head(engine, cut, call, values, finish)

    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        times = {}
        if (cut := self.int8_head) and self._int8:
            times[INT8] = int8_times(self._engine, cut, self._load_int8(cut), self._int8, repeats)
        if self.frugal:
            self._int8_heads = {}
        loaded = self._load(head, with_tail=False)
        whole = loaded.tail if loaded.cut.crossing == self.bundle.inputs else None
        profile = profile_layers(self._engine, edge, head, whole if head.local else loaded.head, repeats)
        return profile.model_copy(update={"precisions": times})
