"""Running layers that were fetched from the server."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from dag.bundle.manifest import ONNX
from dag.engines.select import Engine, Part
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, OUTPUT, Value
from dag.profiling.layers import profile_layers
from dag.pytorch.calls import autocast, current_autocast
from edge_client.heads.base import BundleRunner, Call, Head
from edge_client.network.cache import LocalBundle
from edge_client.routing.plan import Plan
from shared.messages import Profile

_KEPT_CUTS = 3  # ONNX sessions do not share weights, so each holds its own copy


class _Loaded(NamedTuple):
    cut: Cut
    head: Part
    tail: Part | None  # for finishing without the server


class LayerRunner(BundleRunner):
    """Any cut's head and tail together are the whole model, so running locally needs nothing more."""

    def __init__(self, cache: LocalBundle, engine: str, device: torch.device, frugal: bool = False) -> None:
        super().__init__(cache.bundle, device)
        self._cache, self.frugal = cache, frugal
        self._engine = Engine(self.bundle, engine, device)
        self.engine = self._engine.name
        self._loaded: dict[str, _Loaded] = {}  # replaced, never changed, so that calls need no lock
        self._loading = threading.Lock()

    def is_loaded(self, cut: str) -> bool:
        return self._find(cut) is not None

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
            self._cache.fetch([*files, ONNX] if self.engine == "onnx" else files)

    def load(self, cut: Cut, with_tail: bool) -> None:
        self._load(cut, with_tail)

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
        return self._engine.part(given, wanted) if has_layers else self._engine.walker(given, wanted)

    def _compute(self, part: Part, inputs: Sequence[Any], call: Call) -> list[Any]:
        """Outside any autocast, since the casts are in the layers already."""
        with autocast(None, self.device.type) if current_autocast(self.device.type) else nullcontext():
            return part(inputs, call.size.shapes)

    def run(self, plan: Plan, call: Call, with_tail: bool) -> AbstractContextManager[Head]:
        cut, head, tail = self._usable(plan.cut, with_tail) or self._load(plan.cut, with_tail)
        values = dict(zip(cut.head_values, self._compute(head, call.leaves, call), strict=True))

        def finish() -> Any:
            assert tail is not None, "a device without the tail is never told to finish"
            made = self._compute(tail, [values[value] for value in cut.crossing], call)
            return self._result(values | dict(zip(cut.returned, made, strict=True)), call)

        engine = (tail if tail and cut.key == INPUT else head).engine_for(call.size.shapes)
        return nullcontext(
            self.ended(engine, finish()) if plan.cut.local else self._head(engine, cut, call, values, finish)
        )

    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        loaded = self._load(head, with_tail=False)
        whole = loaded.tail if loaded.cut.crossing == self.bundle.inputs else None
        return profile_layers(self._engine, edge, head, whole if head.local else loaded.head, repeats)
